"""One file for each format that the loader reads itself."""
