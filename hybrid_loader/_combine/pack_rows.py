"""Writing segments of records into packed rows."""

from typing import Any

import numpy as np


class RowFiller:
    """Fills contiguous rows of one length, each with its segments and then its padding."""

    def __init__(self, place: np.ndarray, sizes: np.ndarray, length: int) -> None:
        """`place` is the row of each segment, and `sizes` its number of tokens, which may be 0."""
        ends = np.flatnonzero(np.diff(place, append=-1)) + 1
        gaps = length - np.diff(sizes.cumsum()[ends - 1], prepend=0)
        self._ends, self._gaps = ends[gaps > 0], gaps[gaps > 0]
        self._place, self._sizes = place, sizes

    def write(self, rows: np.ndarray, arrays: list[np.ndarray], pad_value: Any) -> None:
        """Fills the rows from the array of each segment."""
        flat = rows.reshape(len(rows) * rows.shape[1], *rows.shape[2:])
        padding = np.full_like(flat[: self._gaps.max(initial=0)], pad_value)
        runs, start = [], 0
        for end, gap in zip(self._ends.tolist(), self._gaps.tolist(), strict=True):
            runs += arrays[start:end]
            runs.append(padding[:gap])
            start = end
        np.concatenate(runs + arrays[start:], out=flat)

    def repeat(self, rows: np.ndarray, scalars: np.ndarray, pad_value: Any) -> None:
        """Fills the rows with the scalar of each segment, once for each of its tokens."""
        sizes = np.insert(self._sizes, self._ends, self._gaps)
        rows.reshape(-1)[:] = np.insert(scalars, self._ends, pad_value).repeat(sizes)

    def number(self, ids: np.ndarray, positions: np.ndarray) -> None:
        """Fills the rows of the segment ids and of the positions."""
        numbers = np.arange(1, len(self._place) + 1) - self._place.searchsorted(self._place)
        self.repeat(ids, numbers.astype(np.int32), 0)
        counting, sizes = np.arange(self._sizes.max(), dtype=np.int32), self._sizes.tolist()
        by_size = {size: counting[:size] for size in set(sizes)}
        self.write(positions, list(map(by_size.__getitem__, sizes)), 0)
