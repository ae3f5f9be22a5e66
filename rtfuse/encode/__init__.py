"""H.264 encoding, in software or on a hardware encoder that passes a probe, and muxing."""
