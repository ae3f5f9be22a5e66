"""The monitor: a page and a JSON API, served by rtfuse itself."""
