"""A fake pycuda."""
