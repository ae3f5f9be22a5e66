"""Code shared by several fusion methods."""
