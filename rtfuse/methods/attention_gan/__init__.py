"""The published `attention-gan` method."""
