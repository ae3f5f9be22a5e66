"""Files that rtfuse reads and writes."""
