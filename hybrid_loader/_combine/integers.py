"""Large arrays of indices and lengths: their digests, their storage and searches in them."""

import hashlib
from typing import Any

import numpy as np


def digest(*values: Any) -> str:
    """A digest that is the same on every platform, and for integer arrays of any width."""
    found = hashlib.sha256()
    for value in values:
        if isinstance(value, np.ndarray):
            found.update(f"{len(value)}:".encode())
            for start in range(0, len(value), 2**20):
                found.update(value[start : start + 2**20].astype("<i8").data)
        else:
            found.update(f"{value};".encode())
    return found.hexdigest()[:32]


def compact(values: np.ndarray) -> np.ndarray:
    """A read-only copy of integers that are not negative, in 32 bits if they fit."""
    kept = values.astype(np.int32 if values.max(initial=0) < 2**31 else np.int64)
    kept.flags.writeable = False
    return kept


def search(ascending: np.ndarray, values: Any, side: Any = "left") -> np.ndarray:
    """Like `searchsorted`, but never copies the array to the dtype of wider values."""
    limit = np.iinfo(ascending.dtype).max
    found = ascending.searchsorted(np.minimum(values, limit).astype(ascending.dtype), side)
    return np.where(np.greater(values, limit), len(ascending), found)
