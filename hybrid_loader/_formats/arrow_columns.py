"""Taking rows from a column that lies in many Arrow arrays, without joining those first."""

import threading
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib.stride_tricks import as_strided

from hybrid_loader._core import buffers
from hybrid_loader._schema import arrow_types, arrow_values

_FEW_ROWS = 8
"""For up to this many rows, slicing each is quicker than Arrow's `take`."""
_MOST_ROW_BYTES = 2**15
"""For larger rows, the array in `_take_by_address` could exceed the size that NumPy allows."""
_UNSEEN, _NO_VIEW = 0, -1


class ArrowColumn:
    """One column of a table. Arrow's own `take` would first copy all its arrays into one."""

    def __init__(self, arrays: list[Any]) -> None:
        self._arrays = arrays
        self._lock = threading.Lock()
        self._views: dict[int, np.ndarray] = {}
        self._addresses = np.zeros(len(arrays), np.int64)
        self._shape_ids: dict[tuple[int, ...], int] = {}
        self._shapes = np.full(len(arrays), _UNSEEN)
        """For each array, the id of the shape of its rows."""
        self._lists: dict[int, tuple[np.ndarray, np.ndarray] | None] = {}

    def take(self, numbers: np.ndarray, rows: np.ndarray) -> Any:
        """Row `rows[i]` of array `numbers[i]` for each i, as `to_columns` gives them."""
        if not self._have_views(numbers):
            ragged = self._take_ragged(numbers, rows)
            return self._take_with_arrow(numbers, rows) if ragged is None else ragged
        first = self._views[int(numbers[0])]
        is_one_array = (numbers == numbers[0]).all()
        if first[0].nbytes <= _MOST_ROW_BYTES and not is_one_array:
            return buffers.mark_new(self._take_by_address(numbers, rows))
        taken = buffers.empty((len(rows), *first.shape[1:]), first.dtype)
        if is_one_array:
            # The rows are in range, and in its default mode `take` would copy them twice.
            return first.take(rows, axis=0, out=taken, mode="clip")
        for place, (number, row) in enumerate(zip(numbers.tolist(), rows.tolist(), strict=True)):
            taken[place] = self._views[number][row]
        return taken

    def _have_views(self, numbers: np.ndarray) -> bool:
        """True if NumPy can view these arrays, and their rows have one shape."""
        if len(self._views) == len(self._arrays) and len(self._shape_ids) == 1:
            return True
        with self._lock:
            for number in set(numbers[self._shapes[numbers] == _UNSEEN].tolist()):
                self._make_view(number)
        shapes = self._shapes[numbers]
        return bool(shapes[0] != _NO_VIEW and (shapes == shapes[0]).all())

    def _make_view(self, number: int) -> None:
        view = arrow_values.view(self._arrays[number])
        if view is None or not view.size:
            self._shapes[number] = _NO_VIEW
            return
        self._addresses[number] = view.ctypes.data
        self._shapes[number] = self._shape_ids.setdefault(view.shape[1:], len(self._shape_ids) + 1)
        self._views[number] = view  # This comes last, since `_have_views` looks without the lock.

    def _take_by_address(self, numbers: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Takes from all the views in one call, since Hugging Face writes only 1,000 rows to each.

        It indexes an array that has a row at every byte from the lowest view on. Only the rows
        that are asked for are read, so the memory between the views is never touched.
        """
        starts = self._addresses[numbers]
        lowest = self._views[int(numbers[at := starts.argmin()])]
        first = lowest[:1].reshape(-1).view(f"V{lowest[0].nbytes}")
        places = starts - starts[at] + rows * first.itemsize
        # That array has no name, or a debugger that shows the locals would read between the views.
        taken = as_strided(first, (int(places.max()) + 1,), (1,), writeable=False)[places]
        return taken.view(lowest.dtype).reshape(len(rows), *lowest.shape[1:])

    def _take_ragged(self, numbers: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
        """A view of each row, if they are lists of numbers that differ in length."""
        taken = []
        for number, row in zip(numbers.tolist(), rows.tolist(), strict=True):
            if number not in self._lists:
                self._lists[number] = _items_and_offsets(self._arrays[number])
            if (lists := self._lists[number]) is None:
                return None
            items, offsets = lists
            taken.append(items[offsets[row] : offsets[row + 1]])
        return arrow_values.objects(taken) if len(set(map(len, taken))) > 1 else None

    def _take_with_arrow(self, numbers: np.ndarray, rows: np.ndarray) -> Any:
        order = numbers.argsort(kind="stable")
        numbers, rows = numbers[order], rows[order].tolist()
        starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
        taken = []
        for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
            taken += _take(self._arrays[numbers[start]], rows[start:stop])
        columns = arrow_values.to_columns(arrow_values.joined(taken))
        return _reordered(columns, order.argsort())


def _items_and_offsets(array: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """Views of what lists of numbers hold, and of where each starts. None if there is a null."""
    if not isinstance(array, pa.ListArray | pa.LargeListArray) or array.null_count:
        return None
    if not arrow_types.is_number(array.values.type) or array.values.null_count:
        return None
    return array.values.to_numpy(), array.offsets.to_numpy()


def _take(array: Any, rows: list[int]) -> list[Any]:
    """Arrays that together hold these rows."""
    if len(rows) > _FEW_ROWS:
        try:
            return [array.take(np.array(rows))]
        except pa.ArrowNotImplementedError:
            pass  # Arrow cannot `take` from string views.
    return [array.slice(row, 1) for row in rows]


def _reordered(columns: Any, order: np.ndarray) -> Any:
    if isinstance(columns, dict):
        return {name: _reordered(column, order) for name, column in columns.items()}
    return columns[order]
