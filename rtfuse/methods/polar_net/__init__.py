"""The published `polar-net` method."""
