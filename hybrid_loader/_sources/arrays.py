"""Telling an array from other things, and taking rows from any kind of one."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


class LazyArray(abc.ABC):
    """An array of our own, which takes rows in bulk and may lie in chunks."""

    shape: tuple[int, ...]
    dtype: np.dtype
    chunk_rows = 0
    """0 if it has no chunks."""
    decodes_chunks = False

    @abc.abstractmethod
    def take(self, indices: np.ndarray, empty: Callable[..., np.ndarray]) -> np.ndarray: ...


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


def as_array(rows: Any) -> np.ndarray:
    """What an array-like gave, in NumPy, with its mask if it has one."""
    if isinstance(rows, np.ma.MaskedArray):
        return rows
    return rows.toarray() if hasattr(rows, "toarray") else np.asarray(rows)


def take(
    column: Any, indices: np.ndarray, empty: Callable[..., np.ndarray] = np.empty
) -> np.ndarray:
    """The rows at `indices`, in a new array."""
    if isinstance(column, np.ndarray):
        # `np.take` is the faster, but first copies the whole of any other array.
        column = as_array(column)
        if type(column) is np.ndarray and column.flags.c_contiguous and column.flags.aligned:
            rows = empty((len(indices), *column.shape[1:]), column.dtype)
            # The indices are in range, and in its default mode it would copy once more.
            return column.take(indices, axis=0, out=rows, mode="clip")
        return column[indices]
    if isinstance(column, LazyArray):
        return column.take(indices, empty)
    # h5py takes only increasing indices, and is much faster with a slice.
    unique, inverse = np.unique(indices, return_inverse=True)
    first, last = int(unique[0]), int(unique[-1])
    run = last - first + 1 == len(unique)
    return as_array(column[first : last + 1] if run else column[unique])[inverse]


def new_array(_: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An `Empty` for a gather whose result has no place of its own to go."""
    return np.empty(shape, dtype)


def mapped_file(array: Any) -> np.memmap | None:
    """The whole memmap of which `array` is a view, if it is one."""
    while array is not None:
        base = getattr(array, "base", None)
        if isinstance(array, np.memmap) and not isinstance(base, np.ndarray):
            return array if array.filename else None
        array = base
    return None


def rows_at_once(row_bytes: int) -> int:
    """How many rows to hold in a form that a transform may yet shrink."""
    return max(1, 2**23 // max(1, row_bytes))
