"""Stacking a stream's small records without copying each of them first.

The checksum needs the bytes of every array. Those bytes are already a copy, so the batch is made
from them.
"""

import itertools
import marshal
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from hybrid_loader._schema.schema import Schema
from hybrid_loader._streams import checksums

_SMALL = 2**12
"""The most bytes in an array, or characters in a string.

For a larger one, the calls that this saves hardly matter, and joining the bytes would waste memory.
"""
_NUMBERS = frozenset("?efdFD" + np.typecodes["AllInteger"])
"""The dtypes' characters, without long doubles, whose bytes include arbitrary padding."""

_Field = tuple[Any, type[Any], np.dtype | None, tuple[int, ...]]
"""A key, and the type, dtype and shape of its value. A Python scalar's dtype is None.

It is a plain tuple, because unpacking a named one for each record is slower.
"""


class Cancellable(Protocol):
    cancelled: bool


class FlatRecords(Sequence[Any]):
    """Dicts or tuples of scalars and small arrays, which all have the same types and shapes.

    Indexing or iterating makes the records again. That is slow, and is needed only to find a bad
    record, or if a later record of the batch has another form.
    """

    def __init__(self) -> None:
        self._kind: type[Any] = tuple
        self._fields: list[_Field] = []
        self._values: list[Any] = []
        """The values of each record in turn. Those that have a dtype are stored as bytes."""
        self._count = 0

    def fill(self, records: Iterator[Any], job: Cancellable | None) -> Iterable[Any]:
        """Takes records as long as they have the first one's form, and returns the rest."""
        for record in records:
            if not self._count:
                self._kind, self._fields = type(record), _fields_of(record)
            if not self._add(record):
                del self._values[self._count * len(self._fields) :]
                return itertools.chain([record], records)
            self._count += 1
            if job and job.cancelled:
                break
        return ()

    def extend(self, checksum: int) -> int:
        """The same result as `checksums.extend` on each record in turn."""
        pieces, width = self._values.copy(), len(self._fields)
        for place, (_, _, dtype, _) in enumerate(self._fields):
            if dtype is None:
                pieces[place::width] = map(marshal.dumps, pieces[place::width], itertools.repeat(2))
        return zlib.crc32(b"".join(pieces), checksum)

    def stack(self, schema: Schema) -> list[np.ndarray]:
        """The same result as `schema.stack` on the records."""
        if jax.tree.structure(self._record([0] * len(self._fields))) != schema.treedef:
            return schema.stack(list(self))
        return [
            leaf.stack(column) if isinstance(column, list) else leaf.conform(column)
            for leaf, column in zip(schema.leaves, self._columns(), strict=True)
        ]

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Any]:
        columns = [
            # Iterating would turn an array with no axes into a scalar.
            [column[row, ...] for row in range(self._count)] if kind is np.ndarray else column
            for column, (_, kind, _, _) in zip(self._columns(), self._fields, strict=True)
        ]
        return map(self._record, zip(*columns, strict=True))

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]

    def _add(self, record: Any) -> bool:
        """Appends the record's values, or only some of them if it returns False."""
        fields, values = self._fields, self._values
        if not fields or type(record) is not self._kind or len(record) != len(fields):
            return False
        for key, kind, dtype, shape in fields:
            try:
                value = record[key]
            except KeyError:
                return False
            if type(value) is not kind or (kind is str and len(value) > _SMALL):
                return False
            if dtype is None:
                values.append(value)
            elif value.dtype == dtype and value.shape == shape:
                values.append(value.tobytes())
            else:
                return False
        return True

    def _columns(self) -> Iterator[Any]:
        """For each field, a list of its Python scalars, or a new array with one row per record."""
        for place, (_, _, dtype, shape) in enumerate(self._fields):
            values = self._values[place :: len(self._fields)]
            if dtype is None:
                yield values
            else:
                yield np.ndarray((self._count, *shape), dtype, bytearray().join(values))

    def _record(self, values: Iterable[Any]) -> Any:
        if self._kind is tuple:
            return tuple(values)
        return {field[0]: value for field, value in zip(self._fields, values, strict=True)}


def _fields_of(record: Any) -> list[_Field]:
    """The fields in the order of both the checksum and JAX, or none if the record is not flat."""
    keys: Sequence[Any] = ()
    if type(record) is tuple:
        keys = range(len(record))
    elif type(record) is dict and set(map(type, record)) == {str}:
        keys = checksums.counted_keys(tuple(record))
    fields: list[_Field] = []
    for key in keys:
        kind = type(value := record[key])
        is_numpy = kind is np.ndarray or isinstance(value, np.generic)
        if kind in checksums.SCALARS:
            fields.append((key, kind, None, ()))
        elif is_numpy and value.dtype.char in _NUMBERS and value.nbytes <= _SMALL:
            fields.append((key, kind, value.dtype, value.shape))
        else:
            return []
    return fields
