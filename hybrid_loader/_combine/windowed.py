"""The source that `hl.windows` returns."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._combine import window_chunks, window_offsets
from hybrid_loader._combine.base import Combined, Drawn, is_in_memory, trace
from hybrid_loader._combine.fingerprints import fingerprint_of
from hybrid_loader._combine.integers import digest
from hybrid_loader._combine.window_episodes import Anchors, Placed
from hybrid_loader._combine.window_offsets import Offsets
from hybrid_loader._combine.window_reads import (
    only_key,
    read_rows,
    read_rows_by_key,
    read_slices,
    row_bytes,
)
from hybrid_loader._core import buffers
from hybrid_loader._formats.array_columns import Columns
from hybrid_loader._sources import results
from hybrid_loader._sources.arrays import LazyArray
from hybrid_loader._sources.source import Source, walk

_MOST_BYTES, _BYTES_AT_ONCE = 2**28, 2**24
"""A read of more than `_MOST_BYTES` is done in pieces of `_BYTES_AT_ONCE`."""


class Windows(Source, LazyArray):
    """See `hl.windows`. If each window is one array, this is a lazy array, and can be a column."""

    def __init__(
        self,
        source: Source,
        length: Offsets | dict[Any, Offsets],
        stride: int,
        edges: np.ndarray,
        pad: bool,
    ) -> None:
        """`edges` are the first row of each episode, and then the number of rows."""
        self._source, self._length, self._stride, self._pad = source, length, stride, pad
        self._offsets = window_offsets.union(length)
        self._reach = before, after = max(0, -int(self._offsets[0])), max(0, int(self._offsets[-1]))
        self._anchors = Anchors(edges, stride, *((0, 0) if pad else (before, after)))
        self._nbytes: int | None = None
        self.is_in_memory = is_in_memory(source)
        is_count = isinstance(length, range) and length.start == 0
        self._is_sliding = is_count and len(edges) == 2 and not pad
        if self._is_sliding and (array := self._array) is not None:
            grid = window_chunks.over_one_array(array, len(self._offsets), stride)
            self.chunk_rows, self.stored_row_bytes = grid

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_by_key"}

    def __repr__(self) -> str:
        """The same in every process, as Grain's checkpoints need."""
        if self._is_sliding and (array := self._array) is not None:
            described = f"{array.dtype}{list(array.shape)}, {len(self._offsets)}"
            return f"windows({described}, stride={self._stride})"
        return f"windows({self._source!r}, {self._digest})"

    def __len__(self) -> int:
        return len(self._anchors)

    def __getitem__(self, which: Any) -> Any:
        """One window, or for a slice or an array of indices, several of them stacked."""
        if isinstance(which, tuple):
            raise IndexError("windows take one index. Write windows[i][j], not windows[i, j].")
        if isinstance(which, slice):
            return self.take(np.arange(*which.indices(len(self))))
        if not np.ndim(which):
            return super().__getitem__(which)
        indices = np.asarray(which)
        if indices.dtype == bool and indices.shape == (len(self),):
            indices = np.flatnonzero(indices)
        if indices.size and indices.dtype.kind not in "iu":
            raise IndexError(
                f"the indices must be integers, or one boolean for each of the {len(self)} "
                f"windows, but are {indices.dtype} of shape {indices.shape}."
            )
        if ((indices < -len(self)) | (indices >= len(self))).any():
            raise IndexError(f"an index is outside the {len(self)} windows.")
        return self.take(indices.astype(np.int64) % len(self))

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (len(self), *self._form[0])

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return self._form[1]

    def read(self, indices: np.ndarray) -> Any:
        if len(indices) > 1 and self._window_bytes(indices) * len(indices) > _MOST_BYTES:
            return self._read_few_at_a_time(indices)
        return self._read(indices)

    def take(self, indices: np.ndarray) -> Any:
        count = max(1, indices.size)
        found = self._read(indices.ravel() if indices.size else np.zeros(1, np.int64))
        if isinstance(found, list):
            return np.fromiter(found, object, count)[: indices.size].reshape(indices.shape)
        if indices.shape == (count,):
            return found
        return jax.tree.map(lambda x: x[: indices.size].reshape(indices.shape + x.shape[1:]), found)

    def inner_sources(self) -> Sequence[Source]:
        return (self._source,)

    def close(self) -> None:
        self._source.close()

    def fingerprint(self) -> str:
        """Never None, even if the series has none, since the offsets and the episodes count."""
        inner = [x.digest for x in walk(self._source) if isinstance(x, Combined)]
        return fingerprint_of([self._digest, self._source.fingerprint(), inner])

    def file_of(self, index: int) -> str | None:
        return self._source.file_of(self._anchor(index))

    def place_of(self, index: int) -> str:
        anchor = self._anchor(index)
        return f"the window at {self._source.place_of(anchor) or f'row {anchor}'}"

    def chunk_edges(self) -> np.ndarray | None:
        if self.chunk_rows:
            return np.append(np.arange(0, len(self), self.chunk_rows), len(self))
        return self._chunks and self._chunks.edges

    def chunk_bytes(self) -> np.ndarray | None:
        if self.chunk_rows:
            return np.diff(np.asarray(self.chunk_edges())) * self.stored_row_bytes
        if window_chunks.are_too_many(self._source) or not self._chunks:
            return None
        return window_chunks.chunk_bytes(self._source, self._chunks.first_rows)

    def longest_chunk(self) -> int:
        if self.chunk_rows or not (rows := self._source.longest_chunk()):
            return self.chunk_rows
        if window_chunks.are_too_many(self._source):
            return -(-rows * window_chunks.together(self._source, self._reach) // self._stride)
        return super().longest_chunk()

    def overlap(self, indices: np.ndarray) -> bool:
        """True if any of these ascending windows shares more than one row with the later ones."""
        anchors, firsts, _ = np.broadcast_arrays(*self._anchors.place(indices))
        distances = np.diff(anchors)
        in_one_episode = distances[(distances > 0) & (np.diff(firsts) == 0)]
        if len(in_one_episode) and self._share_rows(int(in_one_episode.min())):
            return True
        if not distances.any():
            return False
        # The rows may themselves be windows, which overlap although these do not.
        gap = max(0, distances[distances > 0].min() - (self._offsets[-1] - self._offsets[0]))
        inner = [x for x in walk(self._source) if isinstance(x, Windows)]
        return any(x._share_rows(int(gap) * x._stride) for x in inner)

    def end_rows(self, indices: np.ndarray) -> np.ndarray:
        """The first and the last row of each of these windows, in turn."""
        anchors, firsts, lasts = np.broadcast_arrays(*self._anchors.place(indices))
        rows = anchors[:, None] + [self._offsets[0], self._offsets[-1]]
        return rows.clip(firsts[:, None], lasts[:, None]).ravel()

    def _share_rows(self, distance: int) -> bool:
        """True if windows whose anchors are at least this far apart may share over one row."""
        return window_offsets.shared_rows(self._offsets, self._stride, distance) > 1

    def _read(self, indices: np.ndarray) -> Any:
        placed, length = self._anchors.place(indices), self._length
        if not isinstance(length, dict):
            window, valid = self._read_from(self._source, placed, length)
        elif self._by_key is not None:
            window, valid = {}, {}
            for key, (source, own) in self._by_key.items():
                found, valid[key] = self._read_from(source, placed, own)
                window[key] = [x[key] for x in found] if isinstance(found, list) else found[key]
        else:
            pairs = {key: self._rows(placed, own) for key, own in length.items()}
            window = read_rows_by_key(self._source, {key: x[0] for key, x in pairs.items()})
            valid = {key: x[1] for key, x in pairs.items()}
        return (window, valid) if self._pad else window

    def _read_from(self, source: Source, placed: Placed, own: Offsets) -> tuple[Any, Any]:
        if isinstance(own, range) and not self._pad:
            return read_slices(source, placed.anchors + own.start, len(own)), None
        rows, valid = self._rows(placed, own)
        return read_rows(source, rows), valid

    def _rows(self, placed: Placed, own: Offsets) -> tuple[np.ndarray, np.ndarray | None]:
        """The rows of each window, and with `pad`, which of them lie in its episode."""
        own = window_offsets.as_array(own)
        anchors, firsts, lasts = np.broadcast_arrays(*placed)
        rows = anchors[:, None] + own
        if not self._pad:
            return rows, None
        valid = buffers.empty(rows.shape, np.dtype(bool))
        valid.fill(True)
        outside = np.flatnonzero((anchors + own.min() < firsts) | (anchors + own.max() > lasts))
        wanted = rows[outside]
        rows[outside] = clipped = wanted.clip(firsts[outside, None], lasts[outside, None])
        valid[outside] = clipped == wanted
        return rows, valid

    def _window_bytes(self, indices: np.ndarray) -> int:
        """About how many bytes are read for one window, including keys that it leaves out."""
        if self._nbytes is None:
            row = self._anchors.place(indices[:1]).anchors + (0 if self._pad else self._offsets[0])
            reads = self._by_key or {None: (self._source, self._offsets)}
            self._nbytes = sum(row_bytes(x, row) * len(own) for x, own in reads.values())
        return self._nbytes

    def _read_few_at_a_time(self, indices: np.ndarray) -> Iterator[Any]:
        size = max(1, _BYTES_AT_ONCE // self._window_bytes(indices))
        for some in np.array_split(indices, math.ceil(len(indices) / size)):
            yield from results.as_records(self._read(some), len(some))

    def _anchor(self, index: int) -> int:
        return int(self._anchors.place(np.array([index])).anchors[0])

    @property
    def _array(self) -> Any:
        """The array that the windows are cut from, if the source is nothing else."""
        return self._source.only_array if isinstance(self._source, Columns) else None

    @functools.cached_property
    def _form(self) -> tuple[tuple[int, ...], np.dtype]:
        """The shape and the dtype of a window. Unless the source is an array, this reads one."""
        if not self._pad and not isinstance(self._length, dict):
            if (array := self._array) is not None:
                return (len(self._length), *array.shape[1:]), array.dtype
            if isinstance(window := self[0], np.ndarray):
                return window.shape, window.dtype
        raise AttributeError("these windows hold several arrays, so they have no shape or dtype.")

    @functools.cached_property
    def _by_key(self) -> dict[Any, tuple[Any, Offsets]] | None:
        """A source and the offsets for each key, if each key can be read without the others."""
        if not isinstance(self._length, dict):
            return None
        found = {key: (only_key(self._source, key), own) for key, own in self._length.items()}
        return None if any(x is None for x, _ in found.values()) else found

    @functools.cached_property
    def _chunks(self) -> Any:
        return window_chunks.over_a_source(self._source, self._anchors, self._reach)

    @functools.cached_property
    def _digest(self) -> str:
        length = window_offsets.digest_of(self._length)
        return digest(length, self._stride, self._pad, self._anchors.edges)


def trace_to_rows(source: Source, indices: np.ndarray) -> Iterator[Drawn]:
    """Like `trace`, but it also follows each window to its first and its last row."""
    for drawn in trace(source, indices):
        if not isinstance(drawn.source, Windows):
            yield drawn
            continue
        (series,) = drawn.source.inner_sources()
        for inner in trace_to_rows(series, drawn.source.end_rows(drawn.indices)):
            yield inner._replace(places=drawn.places[inner.places // 2])
