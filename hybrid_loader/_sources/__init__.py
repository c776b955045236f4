"""`Source` and `ChunkedSource`, and what the loader does once for every source."""
