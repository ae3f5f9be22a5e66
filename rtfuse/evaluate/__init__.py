"""Fusion metrics and comparisons between methods."""
