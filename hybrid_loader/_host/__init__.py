"""The host layer: sources, record transforms, blocks, read-ahead and workers."""
