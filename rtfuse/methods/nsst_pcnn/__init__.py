"""The published `nsst-pcnn` method."""
