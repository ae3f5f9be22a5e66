"""Numba and OpenCV kernels that several packages use."""
