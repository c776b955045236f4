"""The records that go into packed rows: their form and their arrays."""

import itertools
import operator
import re
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from hybrid_loader._combine.base import is_in_memory, parts_of
from hybrid_loader._core.errors import (
    FILTERED,
    Failure,
    MismatchError,
    Raised,
    RecordError,
    inner_error,
    pass_on_interrupt,
)
from hybrid_loader._schema.schema import Schema
from hybrid_loader._schema.values import is_python_number
from hybrid_loader._sources.chunk_cache import ChunkCache
from hybrid_loader._sources.chunks import Reading
from hybrid_loader._sources.reading import read_record, read_records
from hybrid_loader._sources.results import as_records
from hybrid_loader._sources.source import Source
from hybrid_loader._transforms.host import jax_on_cpu

ADDED_KEYS = "segment_ids", "positions"
_TRIES = 64
"""How many records are looked at for one that shows the form of all."""
_dtype, _shape = operator.attrgetter("dtype"), operator.attrgetter("shape")


def as_dict(record: Any) -> Mapping[Any, Any]:
    if type(record) is Raised:
        raise record.error
    if type(record) is dict or (type(record) is not np.ndarray and isinstance(record, Mapping)):
        return record
    if isinstance(record, tuple) and record and np.ndim(record[0]):
        raise MismatchError(
            "hl.pack needs an array or a dict of arrays, but it is a tuple of arrays. Give each a "
            "key with hl.mapped."
        )
    return {"tokens": () if record is FILTERED else record}


def length_of(record: Any) -> int:
    """Of the first axis, which all its arrays must share."""
    found = -1
    for key, value in as_dict(record).items():
        if value is None:
            raise MismatchError(
                f"hl.pack needs arrays, but its {key!r} is None. Give a null an empty list, as "
                "with hl.parquet's fill, and check that hl.mapped's function returns its result."
            )
        if not (isinstance(value, list | tuple) or len(getattr(value, "shape", ()))):
            raise MismatchError(
                f"hl.pack needs an array or a dict of arrays, but its {key!r} has the type "
                f"{type(value).__name__}. Tokenise, convert or drop it with hl.mapped, or read "
                "fewer columns."
            )
        if found not in (-1, len(value)):
            raise MismatchError(
                f"hl.pack needs arrays of one length, but its {key!r} has {len(value)} and another "
                f"has {found}. Mend it with hl.mapped."
            )
        found = len(value)
    return max(0, found)


def arrays_by_key(records: list[Any]) -> dict[Any, list[Any]]:
    """Each key's arrays, if the records are NumPy's arrays or like dicts of them. Else empty."""
    kinds = set(map(type, records))
    if kinds == {np.ndarray}:
        return {"tokens": records}
    if kinds != {dict} or len(set(map(len, records))) > 1:
        return {}
    columns = {key: [record.get(key) for record in records] for key in records[0]}
    return columns if all(set(map(type, x)) == {np.ndarray} for x in columns.values()) else {}


def read_until_failure(source: Source, indices: list[int]) -> list[Any]:
    """The records, up to and with the first `Raised`. After an outage, each read may be slow."""
    records = []
    for record in read_records(source, np.array(indices, np.int64)):
        records.append(record)
        if type(record) is Raised:
            break
    return records


def one_pass(source: Source) -> Reading:
    """For reads in order outside a loader, which so hold only a few chunks."""
    return Reading.in_order(ChunkCache(), source.longest_chunk() or None)


class DocumentForm:
    """The keys, dtypes and later axes that all the records share."""

    def __init__(self, source: Source, lengths: np.ndarray) -> None:
        """Learns them from the first record that has tokens and can be read."""
        self._source, self._lengths = source, lengths
        with one_pass(source).of(0), jax_on_cpu():
            index, record = self._first(range(len(source)))
            try:
                length_of(record)
                self._learn(index, _lists_by_key(record))
            except MismatchError as error:
                raise Failure.of_record(_reworded(error), index, source).to_error() from None
            for name, indices in parts_of(source):
                try:
                    index, record = self._first(indices)
                except (RecordError, ValueError):
                    continue  # Its own rows report that.
                try:
                    self.arrays(index, record)
                except MismatchError as error:
                    raise ValueError(f"{name} differs in form from the first: {error}") from None

    def columns(self, indices: list[int]) -> list[Any]:
        """For each key, the arrays of these records."""
        if not indices:
            return [()] * len(self.keys)
        records = read_until_failure(self._source, indices)
        lengths = self._lengths[indices].tolist()
        found = arrays_by_key(records)
        if found.keys() == set(self.keys) and all(
            list(map(_dtype, found[key])).count(leaf.dtype) == len(records)
            and list(map(_shape, found[key])) == [(x,) + leaf.shape for x in lengths]  # noqa: RUF005
            for key, leaf in zip(self.keys, self.schema.leaves, strict=True)
        ):
            return [found[key] for key in self.keys]
        return list(zip(*map(self.arrays, indices, records), strict=True))

    def arrays(self, index: int, record: Any) -> list[np.ndarray]:
        """The record's leaves, or an error that names it."""
        try:
            return self._conform(record, self._lengths[index])
        except BaseException as error:
            pass_on_interrupt(error)
            found = inner_error(error, index, self._source)
            raise found from found.__cause__

    def _conform(self, record: Any, length: int) -> list[np.ndarray]:
        if (found := length_of(record)) != length:
            raise MismatchError(
                f"it has the length {found}, but hl.pack's lengths say {length}. Pass the lengths "
                "of this very source, and keep randomness out of hl.mapped."
            )
        try:
            values = _lists_by_key(record)
            return self.schema.conform(values, length) if length else [np.empty(0)] * len(self.keys)
        except MismatchError as error:
            raise _reworded(error) from None

    def _learn(self, index: int, values: dict[Any, Any]) -> None:
        if taken := [key for key in ADDED_KEYS if key in values]:
            raise MismatchError(
                f"it has the key {taken[0]!r}, which hl.pack adds. Rename it with hl.mapped."
            )
        if others := [key for key in values if not isinstance(key, str)]:
            raise MismatchError(
                f"hl.pack needs strings as keys, not {others[0]!r}. Rename it with hl.mapped."
            )
        self.schema = Schema.learn(
            values, batched=True, origin=index, x64=jax.config.read("jax_enable_x64")
        )
        if any(len(leaf.path) > 1 or leaf.host_only for leaf in self.schema.leaves):
            raise MismatchError(
                "hl.pack needs arrays of numbers, but it holds text, nulls or a list of arrays or "
                "dicts. Convert them with hl.mapped."
            )
        self.keys = [leaf.path[0].key for leaf in self.schema.leaves]
        if is_in_memory(self._source) and any(map(is_python_number, values.values())):
            count = len(self._source)
            records = as_records(self._source.read(np.arange(count)), count)
            self.schema = self.schema.promoted([_lists_by_key(x) for x in records])

    def _first(self, indices: range) -> tuple[int, Any]:
        failure = None
        for index in itertools.islice((x for x in indices if self._lengths[x]), _TRIES):
            if type(record := read_record(self._source, index)) is not Raised:
                return index, record
            failure = failure or Failure.of_record(record.error, index, self._source)
        if failure:
            raise failure.to_error()
        raise ValueError("hl.pack has nothing to pack: the source, or every record, is empty.")


def _reworded(error: MismatchError) -> MismatchError:
    """A transform would come too late, after the packing."""
    return MismatchError(re.sub("in a (record )?transform", "with hl.mapped", str(error)))


def _lists_by_key(record: Any) -> dict[Any, Any]:
    """With lists in the place of tuples, each of whose items JAX would take for a leaf."""
    return {key: list(x) if type(x) is tuple else x for key, x in as_dict(record).items()}
