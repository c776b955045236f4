"""Writing segments of records into packed rows."""

from typing import Any

import numpy as np

from hybrid_loader._combine.pack_plans import Segments


class RowFiller:
    """Fills some rows, which lie end to end, with their segments and then their padding."""

    def __init__(self, segments: Segments, length: int) -> None:
        place, size = segments.place, segments.size
        ends = np.flatnonzero(np.diff(place, append=-1)) + 1
        gaps = length - np.diff(size.cumsum()[ends - 1], prepend=0)
        self._ends, self._gaps = ends[gaps > 0], gaps[gaps > 0]
        self._ids = (np.arange(1, len(place) + 1) - place.searchsorted(place)).astype(np.int32)
        self._sizes = size

    def write(self, rows: np.ndarray, arrays: list[np.ndarray], pad_value: Any) -> None:
        """Fills contiguous rows, from the array of each segment."""
        flat = rows.reshape(len(rows) * rows.shape[1], *rows.shape[2:])
        padding = np.full_like(flat[: self._gaps.max(initial=0)], pad_value)
        runs, start = [], 0
        for end, gap in zip(self._ends.tolist(), self._gaps.tolist(), strict=True):
            runs += arrays[start:end]
            runs.append(padding[:gap])
            start = end
        np.concatenate(runs + arrays[start:], out=flat)

    def number(self, ids: np.ndarray, positions: np.ndarray) -> None:
        """Fills contiguous rows with "segment_ids" and "positions"."""
        sizes = np.insert(self._sizes, self._ends, self._gaps)
        ids.reshape(-1)[:] = np.insert(self._ids, self._ends, 0).repeat(sizes)
        counting = np.arange(self._sizes.max(), dtype=np.int32)
        self.write(positions, [counting[:size] for size in self._sizes.tolist()], 0)
