"""Training of the learned methods. Needs the `train` extra."""
