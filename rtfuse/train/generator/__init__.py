"""Training of the generator: augmentation, losses, optimiser and task."""
