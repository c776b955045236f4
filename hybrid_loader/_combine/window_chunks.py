"""The chunks of windows, which follow those of their source.

A window near the end of a chunk reaches into the next, so a `ChunkShuffle` of single chunks would
decode each of them twice. Several neighbours therefore go together as one chunk of windows.
Checkpoints depend on these edges, so they must never change.
"""

from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._combine.base import trace
from hybrid_loader._combine.window_episodes import Anchors
from hybrid_loader._formats.array_columns import Columns
from hybrid_loader._formats.chunked_arrays import ChunkedArray
from hybrid_loader._sources.source import Source, walk

_MOST_LISTED = 2**22
_SMALL_CHUNK = 2**22
"""In bytes. An array's chunks that are larger are not grouped by `_TOGETHER`, to save memory."""
_TOGETHER = 4
"""How many chunks go together, for each further chunk that a window may reach."""


class WindowChunks(NamedTuple):
    edges: np.ndarray
    """The first window of each chunk, and then the number of windows."""
    first_rows: np.ndarray
    """The row of the source at which each chunk starts."""


def over_one_array(array: Any, length: int, stride: int) -> tuple[int, int]:
    """For sliding windows over one array: the windows in a chunk, and the bytes for each window.

    Both are 0 unless the array has chunks of one size.
    """
    if not isinstance(array, ChunkedArray) or array.edges is not None:
        return 0, 0
    rows = array.chunk_rows
    is_small = rows * array.stored_row_bytes <= _SMALL_CHUNK
    reached = 0 if rows % stride == 0 and length <= stride else -(-(length - 1) // rows)
    count = max(1, reached * (_TOGETHER if is_small else 1))
    return max(1, count * rows // stride), min(stride, rows) * array.stored_row_bytes


def are_too_many(source: Source) -> bool:
    """True if the source has so many chunks that only a `ChunkShuffle` should list their edges."""
    return any(len(x) > _MOST_LISTED * (x.longest_chunk() or len(x)) for x in walk(source))


def together(source: Source, reach: tuple[int, int]) -> int:
    """How many of the source's chunks make one chunk of windows.

    `reach` is how many rows a window reaches before its anchor, and how many after it.
    """
    rows = source.longest_chunk()
    is_large = isinstance(source, Columns) and rows * source.row_bytes > _SMALL_CHUNK
    return max(1, sum(-(-x // rows) for x in reach) * (1 if is_large else _TOGETHER))


def over_a_source(source: Source, anchors: Anchors, reach: tuple[int, int]) -> WindowChunks | None:
    """The chunks of windows over any source, or None if the source has no chunks.

    An edge of the source's chunks is kept if no window crosses it. In a run of edges that are
    crossed, every n-th is kept, where n comes from `together`.
    """
    if (edges := source.chunk_edges()) is None:
        return None
    rows = np.unique(edges)[:-1]
    windows = anchors.count_before(rows)
    before, after = (anchors.place(x.clip(0, len(anchors) - 1)) for x in (windows - 1, windows))
    is_crossed = (windows > 0) & (np.minimum(before.anchors + reach[1], before.lasts) >= rows)
    is_crossed |= np.maximum(after.anchors - reach[0], after.firsts) < rows
    numbers = np.arange(len(rows))
    since_uncrossed = numbers - np.maximum.accumulate(np.where(is_crossed, 0, numbers))
    kept = since_uncrossed % together(source, reach) == 0
    rows, windows = rows[kept], np.append(windows[kept], len(anchors))
    has_windows = np.diff(windows) > 0
    return WindowChunks(np.append(windows[:-1][has_windows], len(anchors)), rows[has_windows])


def chunk_bytes(source: Source, first_rows: np.ndarray) -> np.ndarray | None:
    """The decoded size of the source's chunks from each of these rows to the next."""
    rows = np.unique(np.asarray(source.chunk_edges()))[:-1]
    sizes = np.zeros(len(rows), np.int64)
    for base, places, own in trace(source, rows):
        if base.longest_chunk() and (known := base.chunk_bytes()) is not None:
            numbers = np.asarray(base.chunk_edges()).searchsorted(own, side="right") - 1
            sizes[places] = np.asarray(known)[numbers]
    return np.add.reduceat(sizes, rows.searchsorted(first_rows)) if sizes.any() else None
