"""Readers for well-known data sets that are already on disk."""

from hybrid_loader._formats.idx import mnist

__all__ = ["mnist"]
