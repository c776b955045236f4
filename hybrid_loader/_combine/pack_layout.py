"""The keys of a packed row, and what fills each."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._combine.documents import DocumentForm
from hybrid_loader._combine.pack_plans import Segments
from hybrid_loader._combine.pack_records import Keys
from hybrid_loader._combine.pack_rows import RowFiller
from hybrid_loader._core import buffers
from hybrid_loader._schema.padding import resolve_pad_values

_INT32 = np.dtype(np.int32)


class _Field(NamedTuple):
    """An array of a row that is filled from the records."""

    name: str
    column: int
    """The place of its key among a record's."""
    length_row: int
    is_scalar: bool


class RowLayout:
    """Makes rows from the values of their segments."""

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
        fillers = [RowFiller(segments.place, sizes, length) for sizes, length in pairs]
        rows = {}
        for name, column, length_row, is_scalar in self._fields:
            leaf, filler = self._leaves[column], fillers[length_row]
            shape = (count, self._capacities[length_row], *leaf.shape)
            rows[name] = buffers.empty(shape, leaf.dtype)
            fill = filler.repeat if is_scalar else filler.write
            fill(rows[name], columns[column], self._pad_values[column])
        for filler, (ids, positions, length) in zip(fillers, self._numberings(), strict=True):
            rows[ids], rows[positions] = (buffers.empty((count, length), _INT32) for _ in range(2))
            filler.number(rows[ids], rows[positions])
        return rows

    def padding_row(self) -> dict[str, np.ndarray]:
        row = {}
        for name, column, length_row, _ in self._fields:
            leaf = self._leaves[column]
            shape = (self._capacities[length_row], *leaf.shape)
            row[name] = np.full(shape, self._pad_values[column], leaf.dtype)
        for ids, positions, length in self._numberings():
            row[ids], row[positions] = np.zeros(length, _INT32), np.zeros(length, _INT32)
        return row

    def _numberings(self) -> Iterator[tuple[str, str, int]]:
        return zip(self.segment_keys, self._position_keys, self._capacities, strict=True)


def _fields(form: DocumentForm, keys: Keys, prefixes: list[str]) -> Iterator[_Field]:
    for column, key in enumerate(form.keys):
        if keys is None or key in keys:
            yield _Field(key, column, form.length_row(key), key in form.scalars)
        else:  # A scalar with no length of its own is repeated over the segments of every key.
            for length_row, prefix in enumerate(prefixes):
                yield _Field(prefix + key, column, length_row, True)
