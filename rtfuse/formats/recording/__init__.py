"""Recordings on disk: segment file names, and the lossless raw frame format."""
