"""The `generator` method, the default."""
