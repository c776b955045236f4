"""zarr, HDF5 and xarray's arrays, read through their chunks along the first axis."""

import contextlib
import math
import operator
import sys
import weakref
from typing import Any

import numpy as np

from hybrid_loader._core import buffers
from hybrid_loader._core.limits import CHUNK_LIMIT
from hybrid_loader._formats.encoded_arrays import refuse_encoded
from hybrid_loader._formats.xarrays import LazyVariable
from hybrid_loader._sources.arrays import LazyArray, as_array, by_rows, take_rows
from hybrid_loader._sources.chunk_cache import ChunkCache
from hybrid_loader._sources.chunk_context import current_context
from hybrid_loader._sources.chunks import Chunks
from hybrid_loader._sources.pickling import by_path

_WIDE_ROW = 2**12
"""For rows of this many bytes, a loop that copies each once beats two copies in bulk."""
_LONG_SLICE = 16
_GROUP_BYTES, _GROUP_CHUNKS = 2**22, 16


def open_array(array: Any, name: str) -> Any:
    """Makes an array ready for reading rows. If it has chunks, they go through the chunk cache."""
    if isinstance(array, np.ndarray):
        return array
    array = by_rows(array)
    refuse_encoded(array, name)
    if not (_chunk_sizes(array) and array.shape[0]):
        return array
    is_zarr = isinstance(array, getattr(sys.modules.get("zarr"), "Array", ()))
    return (_GroupedArray if is_zarr or isinstance(array, LazyVariable) else ChunkedArray)(array)


def _chunk_sizes(array: Any) -> Any:
    """The number of rows in every chunk, or a tuple with the number in each, or None."""
    if isinstance(array, LazyVariable):
        return array.chunk_sizes
    grid = getattr(array, "chunks", None)
    is_regular = isinstance(grid, tuple) and grid and isinstance(grid[0], int | np.integer)
    return grid[0] if is_regular else None  # type: ignore[index]


class ChunkedArray(LazyArray):
    """An array behind the chunk cache. Stored chunks that cover the same rows count as one."""

    def __init__(self, array: Any, chunk_rows: int | None = None) -> None:
        self._array, self.shape, self.dtype = array, tuple(array.shape), array.dtype
        sizes = np.atleast_1d(chunk_rows or _chunk_sizes(array)).astype(np.int64)
        self.chunk_rows = min(int(sizes.max()), self.shape[0])
        self.edges = None if (sizes[:-1] == sizes.max()).all() else np.unique([0, *sizes.cumsum()])
        """The first row of each chunk and then the number of rows, if the chunks differ in size."""
        self.stored_row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        self._chunk_bytes = self.chunk_rows * self.stored_row_bytes
        self._chunks = Chunks(self.chunk_rows if self.edges is None else self.edges)
        # HDF5 can read one row of an uncompressed chunk. A file open for writing may change.
        is_hdf5 = hasattr(array, "compression") and hasattr(array, "file")
        self._is_writable = is_hdf5 and array.file.mode != "r"
        self.decodes_chunks = not is_hdf5 or array.compression is not None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (by_path(self._array),)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, which: Any) -> Any:
        return self._array[which]

    def take(self, indices: np.ndarray) -> np.ndarray:
        if not self._uses_cache():
            return take_rows(self._array, indices)
        rows = flat = np.empty(0)
        for _, chunk, places, offsets in self._chunks.visit(indices.ravel(), self._decode):
            if not len(rows):
                rows = buffers.empty((*indices.shape, *chunk.shape[1:]), chunk.dtype)
                flat = rows.reshape(indices.size, *chunk.shape[1:])
            if self.stored_row_bytes < _WIDE_ROW:
                flat[places] = chunk.take(offsets, axis=0)
                continue
            for place, offset in zip(places.tolist(), offsets.tolist(), strict=True):
                flat[place] = chunk[offset]
        return rows

    def take_slices(self, starts: np.ndarray, length: int) -> np.ndarray:
        """`array[start : start + length]` for each start, stacked."""
        if not self._uses_cache():
            return take_slices(self._array, starts, length)
        if self.edges is not None or (length < _LONG_SLICE and self.stored_row_bytes < _WIDE_ROW):
            return ChunkedArray.take(self, starts[:, None] + np.arange(length))
        size, rows = self.chunk_rows, np.empty(0)
        # A piece is the part of one window that lies in one chunk.
        counts = (starts + length - 1) // size - starts // size + 1
        window = np.repeat(np.arange(len(starts)), counts)
        number = (
            starts[window] // size + np.arange(len(window)) - (counts.cumsum() - counts)[window]
        )
        firsts = np.maximum(number * size, starts[window])
        pieces = np.stack([window, firsts - starts[window]], axis=1)
        for _, chunk, places, offsets in self._chunks.visit(firsts, self._decode):
            if not len(rows):
                rows = buffers.empty((len(starts), length, *chunk.shape[1:]), chunk.dtype)
            for (row, first), offset in zip(pieces[places].tolist(), offsets.tolist(), strict=True):
                piece = chunk[offset : offset + length - first]
                rows[row, first : first + len(piece)] = piece
        return rows

    def _uses_cache(self) -> bool:
        context = current_context()
        if context is None or self._chunk_bytes > CHUNK_LIMIT:
            return False
        if context.pattern.lifetime is not None and not context.pattern.in_order:
            return True
        fits = self._chunk_bytes <= context.cache.memory
        return fits and self.decodes_chunks and not self._is_writable

    def _decode(self, number: int) -> tuple[np.ndarray, int]:
        first, stop = number * self.chunk_rows, (number + 1) * self.chunk_rows
        if self.edges is not None:
            first, stop = self.edges[number : number + 2].tolist()
        chunk = _slice(self._array, first, min(stop, self.shape[0]))
        objects = chunk.ravel().tolist() if chunk.dtype.hasobject else ()
        held = sum(getattr(x, "nbytes", None) or operator.length_hint(x) for x in objects)
        return chunk, chunk.nbytes + held


class _GroupedArray(ChunkedArray):
    """Decodes small chunks a group at a time, if random reads are going to cache them all anyway.

    Each call of zarr or xarray takes a millisecond or two, which is more than a small chunk does.
    If a group fails, the chunks are read one by one, so that only a damaged one is lost.
    """

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        count = min(_GROUP_CHUNKS, _GROUP_BYTES // max(1, self._chunk_bytes))
        is_small = count > 1 and self.edges is None and self.chunk_rows < len(self)
        self._groups = _Groups(array, count * self.chunk_rows) if is_small else None

    def take(self, indices: np.ndarray) -> np.ndarray:
        if self._groups is not None and self._groups.are_useful():
            with contextlib.suppress(Exception):
                return self._groups.take(indices)
        return super().take(indices)

    def take_slices(self, starts: np.ndarray, length: int) -> np.ndarray:
        if self._groups is not None and self._groups.are_useful():
            with contextlib.suppress(Exception):
                return self._groups.take_slices(starts, length)
        return super().take_slices(starts, length)


class _Groups(ChunkedArray):
    def __init__(self, array: Any, chunk_rows: int) -> None:
        super().__init__(array, chunk_rows)
        self._decodes: weakref.WeakKeyDictionary[ChunkCache, int] = weakref.WeakKeyDictionary()

    def are_useful(self) -> bool:
        """False once a cache has had to decode a group again, as when other arrays fill it too."""
        context = current_context()
        if context is None or not context.pattern.is_random:
            return False
        fits = len(self) * self.stored_row_bytes <= context.cache.memory
        return fits and self._decodes.get(context.cache, 0) <= -(-len(self) // self.chunk_rows)

    def _decode(self, number: int) -> tuple[np.ndarray, int]:
        if context := current_context():
            self._decodes[context.cache] = self._decodes.get(context.cache, 0) + 1
        return super()._decode(number)


def take_slices(array: Any, starts: np.ndarray, length: int) -> np.ndarray:
    """`array[start : start + length]` for each start, stacked, from any kind of array."""
    if isinstance(array, ChunkedArray):
        return array.take_slices(starts, length)
    if isinstance(array, np.ma.MaskedArray | LazyArray):
        return take_rows(array, starts[:, None] + np.arange(length))
    if isinstance(array, np.ndarray):
        view = np.lib.stride_tricks.sliding_window_view(array, length, axis=0)
        return take_rows(np.moveaxis(view, -1, 1), starts)
    slices = [_slice(array, start, start + length) for start in starts.tolist()]
    return (np.ma.stack if any(map(np.ma.isMaskedArray, slices)) else np.stack)(slices)


def _slice(array: Any, start: int, stop: int) -> np.ndarray:
    """Copies the rows, unless `attrs` shows that zarr, HDF5 or xarray has allocated them anew."""
    rows = as_array(array[start:stop])
    return rows if hasattr(array, "attrs") else rows.copy()


def common_chunk_edges(columns: list[Any], rows: int) -> np.ndarray:
    """Edges every `rows` rows. If the widest column's chunks vary in size, they follow those."""
    chunked = [x for x in columns if isinstance(x, ChunkedArray)]
    widest = max(chunked, key=lambda x: (x.stored_row_bytes, x.chunk_rows), default=None)
    count = columns[0].shape[0]
    if widest is None or widest.edges is None:
        return np.append(np.arange(0, count, rows), count)
    return np.append(widest.edges[: -1 : max(1, rows // widest.chunk_rows)], count)


def common_chunk_rows(columns: list[Any]) -> int | None:
    """The records in a chunk of these columns together, if any has chunks.

    It is a multiple of the chunk of the column with the largest rows. The multiple is large
    enough that other columns, whose chunks may not line up, add at most 50% to the decoding.
    """
    widths = [
        (math.prod(x.shape[1:]) * x.dtype.itemsize, x.chunk_rows)
        for x in columns
        if isinstance(x, LazyArray) and x.chunk_rows
    ]
    if not widths:
        return None
    width, rows = max(widths)
    others = sum(w * r for w, r in widths if rows % r)
    aligned = math.lcm(*(r for _, r in widths))
    return min(aligned, rows * max(1, -(-2 * others // max(1, width * rows))))
