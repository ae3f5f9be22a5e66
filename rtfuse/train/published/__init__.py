"""Training tasks of the published methods."""
