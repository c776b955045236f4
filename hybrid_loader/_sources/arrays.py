"""Recognising the arrays of any library, and taking rows from them."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybrid_loader._sources.gather import gather


class LazyArray(abc.ABC):
    """A wrapper for an array whose rows are read on demand, many at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows = 0
    """The most rows in a chunk, or 0 if the array has no chunks."""
    stored_row_bytes = 0
    """How many bytes each row takes in a decoded chunk."""
    decodes_chunks = False
    """True if reading one row costs as much as reading its whole chunk."""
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
    """Converts rows from any kind of array to NumPy. A masked array keeps its mask."""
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
    is_consecutive = last - first + 1 == len(unique)
    return as_array(column[first : last + 1] if is_consecutive else column[unique])[inverse]


def rows_at_once(row_bytes: int) -> int:
    """How many rows to read at once. They are held at full size until a transform shrinks them."""
    return max(1, 2**23 // max(1, row_bytes))
