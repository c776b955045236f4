"""Sliding windows over a long array."""

import functools
import operator
from typing import Any

import numpy as np

from hybrid_loader._formats.chunked_arrays import ChunkedArray, open_array
from hybrid_loader._formats.detection import is_group
from hybrid_loader._schema.tables import as_one_array
from hybrid_loader._sources.arrays import LazyArray, as_array, is_array, take_rows
from hybrid_loader._sources.pickling import by_path

_SMALL_CHUNK = 2**22
_SPILL_RATIO = 4
"""So many small chunks go together, for each further one that a window may reach."""


class Windows(LazyArray):
    """An array of shape [windows, length, ...] whose rows are cut out on demand."""

    def __init__(self, array: Any, length: int, stride: int) -> None:
        self._array = array = open_array(array, "the array of hl.windows")
        self._stride = stride
        self.dtype = array.dtype
        self.shape = ((array.shape[0] - length) // stride + 1, length, *array.shape[1:])
        if isinstance(array, ChunkedArray):
            # A window may reach into the next chunks, which a `ChunkShuffle` then decodes twice.
            rows = array.chunk_rows
            is_small = rows * array.stored_row_bytes <= _SMALL_CHUNK
            spilled = 0 if rows % stride == 0 and length <= stride else -(-(length - 1) // rows)
            count = max(1, spilled * (_SPILL_RATIO if is_small else 1))
            self.chunk_rows = max(1, count * rows // stride)
            self.stored_row_bytes = min(stride, rows) * array.stored_row_bytes
            self.decodes_chunks = array.decodes_chunks

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, (by_path(self._array), self.shape[1], self._stride)

    def __repr__(self) -> str:
        """The same in every process, as Grain's checkpoints need."""
        array = f"{self.dtype}{list(self._array.shape)}"
        return f"windows({array}, {self.shape[1]}, stride={self._stride})"

    def __len__(self) -> int:
        return self.shape[0]

    def overlap(self, distance: int) -> bool:
        """True if two windows this far apart share more than a row, as inputs and targets do."""
        shared = self.shape[1] - distance * self._stride
        inner = self._array
        return shared > 1 or (isinstance(inner, Windows) and inner.overlap(1 - shared))

    def take(self, indices: np.ndarray) -> np.ndarray:
        if isinstance(self._array, ChunkedArray):
            return self._array.windows(indices * self._stride, self.shape[1])
        return self[indices] if self._view is None else take_rows(self._view, indices)

    @functools.cached_property
    def _view(self) -> np.ndarray | None:
        """All the windows as one read-only array, if NumPy can give that."""
        if not isinstance(self._array, np.ndarray) or isinstance(self._array, np.ma.MaskedArray):
            return None
        view = np.lib.stride_tricks.sliding_window_view(self._array, self.shape[1], axis=0)
        return np.moveaxis(view[:: self._stride], -1, 1)

    def __getitem__(self, which: int | slice | np.ndarray) -> np.ndarray:
        if self._view is not None:
            taken = self._view[which]
            return taken if taken.flags.writeable else taken.copy()
        array, length = self._array, self.shape[1]
        starts = range(0, len(self) * self._stride, self._stride)
        if isinstance(which, int | np.integer):
            return as_array(array[starts[which] : starts[which] + length]).copy()
        numbers = range(len(self))[which] if isinstance(which, slice) else which
        rows = [self[number] for number in numbers]
        return (np.ma.stack if np.ma.isMaskedArray(rows[0]) else np.stack)(rows)


def windows(array: Any, length: int, stride: int = 1) -> Windows:
    """Sliding windows over the first axis of tokens or a time series, with no copy.

    Record i is `array[i * stride : i * stride + length]`, for each window that fits.
    The result is a source, and can also be one column of a dict or tuple.

    >>> windows(np.arange(7), 3, stride=2)[1]
    array([2, 3, 4])
    """
    if is_group(array):
        raise TypeError(
            f"hl.windows takes one array, but got a {type(array).__name__} of several. Call it on "
            "each, as in {name: hl.windows(group[name], length) for name in group}."
        )
    array = as_one_array(array)
    if not is_array(array) or hasattr(array, "__dlpack__") or hasattr(array, "to_numpy"):
        array = np.asanyarray(array)
    if not array.shape:
        raise TypeError(f"hl.windows needs an array with a first axis, but got {array!r}.")
    length, stride = operator.index(length), operator.index(stride)
    if stride < 1:
        raise ValueError(f"stride must be at least 1, but is {stride}.")
    if not 1 <= length <= array.shape[0]:
        raise ValueError(
            f"length must be from 1 to the array's {array.shape[0]} rows, but is {length}."
        )
    return Windows(array, length, stride)
