"""Sources made of sources. They nest, and keep their parts' bulk reads, chunks and files."""
