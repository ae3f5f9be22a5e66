"""The published `latlrr-gan` method."""
