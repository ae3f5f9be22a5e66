"""The published `rpca-latlrr` method."""
