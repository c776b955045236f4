"""Finding and reading files, here or at a URL, whatever their format."""
