"""The transforms that run on the host, and the decoding of images."""
