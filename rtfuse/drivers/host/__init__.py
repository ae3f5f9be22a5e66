"""Host set-up: lists the attached cameras, writes a rig file for them, and diagnoses the machine."""
