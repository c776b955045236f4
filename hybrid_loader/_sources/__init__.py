"""`Source`, `ChunkedSource`, and the reading, caching and pickling that all sources share."""
