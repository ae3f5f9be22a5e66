"""Solvers that make a stored calibration from a board, point pairs, a scene or polarization frames."""
