"""Some of the records of a source."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from hybrid_loader._combine.base import Drawn, Selection, finite, parts_of
from hybrid_loader._combine.integers import compact, digest, search
from hybrid_loader._sources.source import Source


class Subset(Selection):
    """Record i is record `which[i]` of the source."""

    def __init__(self, source: Source, which: range | np.ndarray, is_random: bool = False) -> None:
        """`is_random` is true if `hl.split` has left out records at random."""
        super().__init__([source], len(which))
        self._which, self.is_random = which, is_random

    def __repr__(self) -> str:
        return f"subset({self._source!r}, {self.digest})"

    @property
    def _source(self) -> Source:
        return self.sources[0]

    @property
    def slice_start(self) -> int | None:
        """Where the subset starts in its source, if it is a slice with a step of 1. Else None."""
        which = self._which
        return which.start if isinstance(which, range) and which.step == 1 else None

    @property
    def indices(self) -> np.ndarray:
        """The indices of its records in the source that it was taken from."""
        return self._own(np.arange(len(self)))

    def read(self, indices: np.ndarray) -> Any:
        return self._source.read(self._own(indices))

    def lengths_of(self, indices: np.ndarray) -> np.ndarray | None:
        return self._source.lengths_of(self._own(indices))

    def drawn_from(self, indices: np.ndarray) -> Iterator[Drawn]:
        yield Drawn(self._source, np.arange(len(indices)), self._own(indices))

    def parts(self) -> list[tuple[str, range]]:
        parts = parts_of(self._source) if self._is_ascending else []
        return [(name, range(*self._before(np.array([x.start, x.stop])))) for name, x in parts]

    def file_of(self, index: int) -> str | None:
        return self._source.file_of(int(self._which[index]))

    def place_of(self, index: int) -> str:
        own = int(self._which[index])
        return self._source.place_of(own) or f"record {own} of the whole source"

    def chunk_edges(self) -> np.ndarray | None:
        """None if its indices keep returning to the same chunks of the source."""
        edges = self._source.chunk_edges()
        if edges is None or self._is_ascending:
            return None if edges is None else self._before(edges)
        if isinstance(which := self._which, range):
            return np.unique(((which.start - edges) // -which.step + 1).clip(0, len(which)))
        numbers = edges.searchsorted(self.indices, side="right")
        firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
        is_local = len(firsts) <= 2 * len(np.unique(numbers[firsts]))
        return np.append(firsts, len(self)) if is_local else None

    @property
    def is_scattered(self) -> bool:
        """True if its indices are neither sorted nor a range."""
        return not (isinstance(self._which, range) or self._is_ascending)

    @functools.cached_property
    def _is_ascending(self) -> bool:
        which = self._which
        return which.step > 0 if isinstance(which, range) else bool((which[1:] >= which[:-1]).all())

    @functools.cached_property
    def digest(self) -> str:
        which = self._which
        if isinstance(which, range):
            return digest(len(self._source), which.start, len(which), which.step)
        return digest(len(self._source), which)

    def _own(self, indices: np.ndarray) -> np.ndarray:
        """Converts indices into the subset to indices into its source."""
        if isinstance(which := self._which, range):
            return which.start + which.step * indices
        return which[indices].astype(np.int64, copy=False)

    def _before(self, bounds: np.ndarray) -> np.ndarray:
        """How many of the subset's indices, which must be ascending, are below each bound."""
        if isinstance(which := self._which, range):
            return (-((which.start - bounds) // which.step)).clip(0, len(which))
        return search(which, bounds)


def subset(source: Any, which: Any) -> Subset:
    """The records of a finite source at a slice, an array of indices or a boolean mask.

    >>> list(subset(["a", "b", "c"], [2, 0]))
    ['c', 'a']
    """
    opened = finite(source, "the source of hl.subset")
    count = len(opened)
    if isinstance(which, slice):
        return Subset(opened, range(count)[which])
    if isinstance(which, range):
        _check_range(np.array([which[0], which[-1]] if which else [], object), count)
        return Subset(opened, which)
    indices = np.asarray(which)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "biu"):
        raise TypeError(
            "hl.subset takes a slice, or one axis of integers or booleans, but got "
            f"{indices.dtype} of shape {indices.shape}."
        )
    if indices.dtype == bool:
        if len(indices) != count:
            raise ValueError(
                f"the mask of hl.subset has {len(indices)} values, but the source has {count} "
                "records."
            )
        indices = np.flatnonzero(indices)
    _check_range(indices, count)
    return Subset(opened, compact(indices))


def _check_range(indices: np.ndarray, count: int) -> None:
    if len(bad := indices[(indices < 0) | (indices >= count)]):
        raise IndexError(
            f"the index {bad[0]} of hl.subset is out of range: the source's records are 0 to "
            f"{count - 1}."
        )
