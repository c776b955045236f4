"""Building packed rows from the values of their segments."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._combine.pack_form import DocumentForm
from hybrid_loader._combine.pack_plans import Segments
from hybrid_loader._combine.pack_records import Keys
from hybrid_loader._core import buffers
from hybrid_loader._schema.padding import resolve_pad_values


class _Field(NamedTuple):
    """An array of a row that is filled from the records."""

    name: str
    column: int
    """The position of its key in `DocumentForm.keys`."""
    length_row: int
    """Which of the packing's lengths it has."""
    is_scalar: bool


class RowLayout:
    """The keys of a packed row, and the padding of each."""

    def __init__(
        self, form: DocumentForm, keys: Keys, capacities: list[int], pad_value: Any
    ) -> None:
        self._leaves, self._capacities = form.schema.leaves, capacities
        self._pad_values = resolve_pad_values(pad_value, form.schema)
        prefixes = [f"{key}_" for key in keys] if keys else [""]
        self._fields = list(_fields(form, keys, prefixes))
        self.segment_keys = [f"{prefix}segment_ids" for prefix in prefixes]
        self._position_keys = [f"{prefix}positions" for prefix in prefixes]
        names = [x.name for x in self._fields] + self.segment_keys + self._position_keys
        if taken := [name for name in names if names.count(name) > 1]:
            raise ValueError(
                f"a row would have the key {taken[0]!r} twice: the records give one, beside that "
                "which hl.pack adds. Rename or drop it with hl.mapped."
            )

    def rows(self, count: int, segments: Segments, columns: list[Any]) -> dict[str, np.ndarray]:
        """`columns` has, for each key of a record, the array or the scalar of each segment."""
        pairs = zip(segments.size, self._capacities, strict=True)
        fillers = [_Filler(count, length, segments.place, sizes) for sizes, length in pairs]
        rows = {}
        for name, column, length_row, is_scalar in self._fields:
            leaf, filler = self._leaves[column], fillers[length_row]
            rows[name] = buffers.empty((*filler.shape, *leaf.shape), leaf.dtype)
            if is_scalar:
                rows[name][...] = filler.repeat(columns[column], self._pad_values[column])
            else:
                filler.write(rows[name], columns[column], self._pad_values[column])
        for filler, *names in zip(fillers, self.segment_keys, self._position_keys, strict=True):
            for name, values in zip(names, filler.ids_and_positions(), strict=True):
                rows[name] = buffers.empty(filler.shape, np.dtype(np.int32))
                rows[name][...] = values
        return rows


class _Filler:
    """Fills rows of one length. Each row has its segments, and then one run of padding."""

    def __init__(self, count: int, length: int, place: np.ndarray, sizes: np.ndarray) -> None:
        """`place` is the row of each segment, and `sizes` its number of tokens, which may be 0."""
        self.shape, self._place = (count, length), place
        self._ends = place.searchsorted(np.arange(count), side="right")
        """For each row, the number of segments in it and in the rows before it."""
        self._gaps = length - np.bincount(place, sizes, count).astype(np.int64)
        self._segment_runs = np.arange(len(place)) + place
        self._run_sizes = np.empty(len(place) + count, np.int64)
        self._run_sizes[self._segment_runs] = sizes
        self._run_sizes[self._ends + np.arange(count)] = self._gaps

    def write(self, rows: np.ndarray, arrays: list[np.ndarray], pad_value: Any) -> None:
        """Fills contiguous rows from the array of each segment."""
        flat = rows.reshape(len(rows) * rows.shape[1], *rows.shape[2:])
        padding = np.full_like(flat[: self._gaps.max(initial=0)], pad_value)
        runs, start, padded = [], 0, self._gaps > 0
        for end, gap in zip(self._ends[padded].tolist(), self._gaps[padded].tolist(), strict=True):
            runs += arrays[start:end]
            runs.append(padding[:gap])
            start = end
        np.concatenate(runs + arrays[start:], out=flat)

    def repeat(self, scalars: np.ndarray, pad_value: Any) -> np.ndarray:
        """Rows that hold the scalar of each segment, once for each of its tokens."""
        values = np.full(len(self._run_sizes), pad_value, scalars.dtype)
        values[self._segment_runs] = scalars
        return values.repeat(self._run_sizes).reshape(self.shape)

    def ids_and_positions(self) -> tuple[np.ndarray, np.ndarray]:
        """Both come in the narrowest dtype that holds them, which is the fastest to fill."""
        length = self.shape[1]
        ids = np.arange(1, len(self._place) + 1) - np.append(0, self._ends)[self._place]
        columns = np.arange(length, dtype=np.min_scalar_type(length))
        starts = (self._run_sizes.cumsum() - self._run_sizes)[self._segment_runs] % length
        # A position is its column minus the start of its segment. Padding gets its own column as
        # its start, and so the position 0.
        positions = self.repeat(starts.astype(columns.dtype), length)
        np.minimum(positions, columns, out=positions)
        np.subtract(columns, positions, out=positions)
        return self.repeat(ids.astype(np.min_scalar_type(ids.max(initial=0))), 0), positions


def _fields(form: DocumentForm, keys: Keys, prefixes: list[str]) -> Iterator[_Field]:
    for column, key in enumerate(form.keys):
        if keys is None or key in keys:
            yield _Field(key, column, form.length_row(key), key in form.scalars)
        else:  # A scalar with no length of its own is repeated over the segments of every key.
            for length_row, prefix in enumerate(prefixes):
                yield _Field(prefix + key, column, length_row, True)
