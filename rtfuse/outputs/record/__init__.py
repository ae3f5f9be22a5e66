"""Recording to disk: the output as fragmented MP4, and the raw camera frames losslessly."""
