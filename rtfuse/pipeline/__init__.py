"""Capture threads, frame synchronization, the fusion loop and health."""
