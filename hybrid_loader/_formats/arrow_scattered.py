"""Taking a row or two from each of many pieces, with no Arrow call for each piece.

Hugging Face writes a thousand rows to a piece, so this is how its datasets are shuffled.
"""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import as_strided

from hybrid_loader._formats.arrow_rows import Piece

MOST_ROW_BYTES = 2**15
"""Times the span of all addresses, this is still a size that NumPy takes."""
_UNSEEN, _NO_VIEW = 0, -1


class ScatteredColumn:
    """One column of a table."""

    def __init__(self, name: str, piece: Callable[[int], Piece], count: int) -> None:
        self._name, self._piece = name, piece
        self._lock = threading.Lock()
        self._views: dict[int, np.ndarray] = {}
        self._addresses = np.zeros(count, np.int64)
        self._forms = np.full(count, _UNSEEN)
        """Equal for pieces whose rows have one shape."""
        self._shapes: dict[tuple[int, ...], int] = {}

    def has_views(self, numbers: np.ndarray) -> bool:
        """True if these pieces hold numbers in rows of one shape."""
        with self._lock:
            for number in set(numbers[self._forms[numbers] == _UNSEEN].tolist()):
                self._look_at(number)
        forms = self._forms[numbers]
        return bool(forms[0] != _NO_VIEW and (forms == forms[0]).all())

    def take(self, numbers: np.ndarray, rows: np.ndarray) -> Any:
        """For each piece's number a row, which must be in it, as a NumPy or an Arrow array."""
        if self.has_views(numbers):
            return self._copy(numbers, rows)
        pairs = zip(map(self._piece, numbers.tolist()), rows.tolist(), strict=True)
        return pa.concat_arrays([piece.arrays[self._name].slice(row, 1) for piece, row in pairs])

    def _look_at(self, number: int) -> None:
        view = self._piece(number).views[self._name]
        if view is None or not 0 < view[0].nbytes <= MOST_ROW_BYTES:
            self._forms[number] = _NO_VIEW
        else:
            self._views[number], self._addresses[number] = view, view.ctypes.data
            self._forms[number] = self._shapes.setdefault(view.shape[1:], len(self._shapes) + 1)

    def _copy(self, numbers: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Indexes an array that has a row at every byte from the lowest piece on. Only the rows
        that are asked for are read, so what lies between the pieces is never touched."""
        starts = self._addresses[numbers]
        lowest = self._views[int(numbers[starts.argmin()])]
        first = lowest[:1].reshape(-1).view(f"V{lowest[0].nbytes}")
        places = starts - starts.min() + rows * first.itemsize
        # It has no name, or a debugger that shows the locals would read between the pieces.
        taken = as_strided(first, (int(places.max()) + 1,), (1,), writeable=False)[places]
        return taken.view(lowest.dtype).reshape(len(rows), *lowest.shape[1:])
