"""The `pyramid` and `blend` methods, which need no weights."""
