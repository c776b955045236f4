"""Telling an array from other things, and taking rows from any kind of one."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybrid_loader._sources.gather import gather


class LazyArray(abc.ABC):
    """An array of our own, which takes rows in bulk and may lie in chunks."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows = 0
    """0 if it has no chunks."""
    stored_row_bytes = 0
    """What each row adds to a decoded chunk."""
    decodes_chunks = False
    """True if to read one row costs as much as to read its whole chunk."""
    is_in_memory = False

    @abc.abstractmethod
    def take(self, indices: np.ndarray) -> np.ndarray: ...


def is_array(value: Any) -> bool:
    """True for anything with a first axis to index: NumPy, JAX, PyTorch, h5py, Zarr."""
    typed = isinstance(getattr(value, "dtype", None), np.dtype) or hasattr(value, "detach")
    if not (typed or hasattr(value, "to_numpy")) or not getattr(value, "shape", ()):
        return False
    # A dataset may have a `shape` that describes one record. A sparse matrix has no `len`.
    sized = hasattr(value, "__len__") and not hasattr(value, "toarray")
    return not sized or len(value) == value.shape[0]


def is_sequence(value: Any) -> bool:
    """True for a list, a range or a Hugging Face column."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple)


def by_rows(value: Any) -> Any:
    """A sparse matrix as CSR, since SciPy's other formats give rows slowly or not at all."""
    return value.tocsr() if hasattr(type(value), "tocsr") and hasattr(value, "toarray") else value


def as_array(rows: Any) -> np.ndarray:
    """What an array-like gave, in NumPy, with its mask if it has one."""
    if isinstance(rows, np.ma.MaskedArray):
        return rows
    return rows.toarray() if hasattr(rows, "toarray") else np.asarray(rows)


def take_rows(column: Any, indices: np.ndarray) -> np.ndarray:
    """The rows at `indices` of any kind of array, in a new NumPy array."""
    if isinstance(column, np.ma.MaskedArray):
        return column[indices]
    if isinstance(column, np.ndarray):
        return gather(np.asarray(column), indices)
    if isinstance(column, LazyArray):
        return column.take(indices)
    # h5py takes only increasing indices, and is much faster with a slice.
    unique, inverse = np.unique(indices, return_inverse=True)
    first, last = int(unique[0]), int(unique[-1])
    run = last - first + 1 == len(unique)
    return as_array(column[first : last + 1] if run else column[unique])[inverse]


def rows_at_once(row_bytes: int) -> int:
    """How many rows to hold in a form that a transform may yet shrink."""
    return max(1, 2**23 // max(1, row_bytes))
