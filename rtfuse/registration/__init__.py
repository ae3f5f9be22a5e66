"""Mappings between cameras: estimating, monitoring and applying them."""
