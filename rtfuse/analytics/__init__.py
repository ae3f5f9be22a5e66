"""Measurements on raw camera values."""
