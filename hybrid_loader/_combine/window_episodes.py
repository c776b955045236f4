"""Where the episodes of a series begin, and which of their rows are the anchors of windows."""

import numbers
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._combine.base import finite, one_pass
from hybrid_loader._combine.window_reads import only_key, read_columns
from hybrid_loader._schema.tables import is_column
from hybrid_loader._schema.values import is_null
from hybrid_loader._sources.arrays import is_array, is_sequence
from hybrid_loader._sources.source import Source
from hybrid_loader._transforms.host import jax_on_cpu

_IDS_AT_ONCE = 2**17
_RECORDS_AT_ONCE = 2**8


def is_key(episodes: Any) -> bool:
    return isinstance(episodes, str | numbers.Integral) and not isinstance(episodes, bool)


def episode_edges(source: Source, episodes: Any) -> np.ndarray:
    """The first row of each run of equal ids, and then the number of rows."""
    if episodes is None:
        return np.array([0, len(source)])
    if is_key(episodes):
        narrowed = only_key(source, episodes, from_chunks=True)
        size = _RECORDS_AT_ONCE if narrowed is None else _IDS_AT_ONCE
        return _edges_of_runs(source if narrowed is None else narrowed, episodes, size)
    ids = list(episodes) if isinstance(episodes, tuple) else episodes
    if not (is_array(ids) or is_sequence(ids) or is_column(ids)):
        raise TypeError(
            "episodes must be an array with an id for each row, or the key of such a column, but "
            f"is a {type(episodes).__name__}."
        )
    column = finite({"episodes": ids}, "episodes")
    if len(column) != len(source):
        raise ValueError(
            f"episodes has {len(column)} ids, but the source has {len(source)} rows. Give one id "
            "for each row. From the episodes' lengths, np.repeat(range(len(lengths)), lengths) "
            "makes them."
        )
    return _edges_of_runs(column, "episodes", _IDS_AT_ONCE)


def _edges_of_runs(source: Source, key: Any, size: int) -> np.ndarray:
    """Finds the edges from `size` ids at a time, so that memory does not grow with the rows."""
    reading, last = one_pass(source), None
    found: list[Any] = [[0]]
    for start in range(0, len(source), size):
        rows = np.arange(start, min(start + size, len(source)))
        with reading.of(len(rows)), jax_on_cpu():
            ids = _checked(read_columns(source, rows, [key], "episodes")[key], start)
        if start and ids[0] != last:
            found.append([start])
        found.append(start + 1 + np.flatnonzero(ids[1:] != ids[:-1]))
        last = ids[-1]
    return np.concatenate([*found, [len(source)]])


def _checked(ids: Any, start: int) -> np.ndarray:
    if not isinstance(ids, np.ndarray) or ids.ndim != 1:
        raise ValueError(
            "episodes must have one number or text for each row, but each row has "
            + (f"the shape {ids.shape[1:]}." if isinstance(ids, np.ndarray) else "several.")
        )
    if ids.dtype == object:
        nulls = np.array([is_null(x) or x is np.ma.masked for x in ids.tolist()])
    else:
        nulls = np.ma.filled(ids != ids, True)
    if nulls.any():
        raise ValueError(
            f"episodes has a null in row {start + nulls.argmax()}. Give every row an id, or leave "
            "such rows out with hl.subset."
        )
    return np.asarray(ids)


class Placed(NamedTuple):
    """For each of some windows: its anchor, and the first and the last row of its episode."""

    anchors: np.ndarray
    firsts: Any
    lasts: Any


class Anchors:
    """Maps a window to its anchor. It keeps two integers an episode, and none for a window."""

    def __init__(self, edges: np.ndarray, stride: int, before: int, after: int) -> None:
        """An anchor needs `before` rows of its episode before it, and `after` rows after it."""
        self.edges, self.stride, self._before = edges, stride, before
        counts = ((np.diff(edges) - before - after - 1) // stride + 1).clip(0)
        self._first_windows = np.append(0, counts.cumsum())

    def __len__(self) -> int:
        return int(self._first_windows[-1])

    def place(self, windows: np.ndarray) -> Placed:
        episodes: Any = 0
        if len(self.edges) > 2:
            episodes = self._first_windows.searchsorted(windows, side="right") - 1
        firsts = self.edges[episodes]
        anchors = (windows - self._first_windows[episodes]) * self.stride + (firsts + self._before)
        return Placed(anchors, firsts, self.edges[episodes + 1] - 1)

    def count_before(self, rows: np.ndarray) -> np.ndarray:
        """How many anchors lie before each of these rows."""
        episodes = self.edges[:-1].searchsorted(rows, side="right") - 1
        within = -((self.edges[episodes] + self._before - rows) // self.stride)
        first, stop = self._first_windows[episodes], self._first_windows[episodes + 1]
        return (first + within).clip(first, stop)
