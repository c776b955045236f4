"""Learning the keys and dtypes of the records to pack, and checking each record against them."""

import itertools
import operator
import re
from typing import Any

import jax
import numpy as np

from hybrid_loader._combine.base import is_in_memory, one_pass, parts_of
from hybrid_loader._combine.empty_packs import NothingToPackError
from hybrid_loader._combine.pack_records import (
    Keys,
    as_dict,
    by_key,
    is_scalar,
    lengths_in,
    read_until_failure,
)
from hybrid_loader._core.errors import MismatchError, Raised, RecordError, pass_on_interrupt
from hybrid_loader._core.failures import Failure, inner_error
from hybrid_loader._schema.leaf import Leaf
from hybrid_loader._schema.schema import Schema
from hybrid_loader._schema.values import is_python_number
from hybrid_loader._sources.reading import read_record
from hybrid_loader._sources.results import as_records
from hybrid_loader._sources.source import Source
from hybrid_loader._transforms.host import jax_on_cpu

_TRIES = 64
"""How many records are tried, to find one that can be read and so shows the form of all."""
_dtype, _ndim = operator.attrgetter("dtype"), operator.attrgetter("ndim")


class DocumentForm:
    """The keys, dtypes and shapes after the first axis that all the records share.

    Attributes:
        keys: The keys of a record, in the order of `schema.leaves`.
        scalars: The keys under which a record has a scalar, and no array.
    """

    def __init__(self, source: Source, lengths: np.ndarray, length_keys: Keys) -> None:
        """Learns the form from the first record that has tokens and can be read."""
        self._source, self._lengths, self._length_keys = source, lengths, length_keys
        has_tokens: Any = lengths.any(0)
        with one_pass(source).of(0), jax_on_cpu():
            index, record = self._first(range(len(source)), has_tokens)
            try:
                lengths_in(record, length_keys)
                self._learn(index, record)
            except MismatchError as error:
                raise Failure.of_record(_reworded(error), index, source).to_error() from None
            for name, indices in parts_of(source):
                try:
                    index, record = self._first(indices, has_tokens)
                except (RecordError, ValueError):
                    continue  # The error is raised when a row that holds such a record is read.
                try:
                    self.arrays(index, record)
                except MismatchError as error:
                    raise ValueError(f"{name} differs in form from the first: {error}") from None

    def length_row(self, key: str) -> int:
        """The row of the array of lengths that applies to this key."""
        return self._length_keys.index(key) if self._length_keys else 0

    def columns(self, indices: np.ndarray) -> list[Any]:
        """For each key, the arrays or the scalars of these records."""
        if not len(indices):
            return [()] * len(self.keys)
        records = read_until_failure(self._source, indices)
        found = by_key(records)
        if found.keys() == set(self.keys):
            lengths = self._lengths[:, indices].tolist()
            pairs = zip(self.keys, self.schema.leaves, strict=True)
            columns = [self._in_bulk(key, leaf, found[key], lengths) for key, leaf in pairs]
            if all(column is not None for column in columns):
                return columns
        return list(zip(*map(self.arrays, indices.tolist(), records), strict=True))

    def arrays(self, index: int, record: Any) -> list[Any]:
        """The record's array or scalar for each key, or an error that names the record."""
        try:
            return self._conform(record, self._lengths[:, index].tolist())
        except BaseException as error:
            pass_on_interrupt(error)
            found = inner_error(error, index, self._source)
            raise found from found.__cause__

    def _in_bulk(self, key: str, leaf: Leaf, values: list[Any], lengths: list[list[int]]) -> Any:
        """Checks one key's values in many records. None if any is bad or has to be converted."""
        if key in self.scalars:
            if key in (self._length_keys or ()) and set(lengths[self.length_row(key)]) != {1}:
                return None
            try:
                return leaf.stack(values)
            except MismatchError:
                return None
        is_ready = (
            set(map(type, values)) == {np.ndarray}
            and list(map(_dtype, values)).count(leaf.dtype) == len(values)
            and set(map(_ndim, values)) == {1 + len(leaf.shape)}
            and list(map(len, values)) == lengths[self.length_row(key)]
            and (not leaf.shape or {x.shape[1:] for x in values} == {leaf.shape})
        )
        return values if is_ready else None

    def _conform(self, record: Any, lengths: list[int]) -> list[Any]:
        if (found := lengths_in(record, self._length_keys)) != lengths:
            raise MismatchError(
                f"it has the length {self._shown(found)}, but hl.pack's lengths say "
                f"{self._shown(lengths)}. Pass the lengths of this very source, and keep "
                "randomness out of hl.mapped."
            )
        if not any(lengths):
            return [None] * len(self.keys)  # No row holds it.
        values, arrays = as_dict(record), []
        try:
            flat = self.schema.flatten(_as_rows(values))
            for key, leaf, rows in zip(self.keys, self.schema.leaves, flat, strict=True):
                if is_scalar(values[key]) != (key in self.scalars):
                    raise MismatchError(
                        f"its {key!r} is {'an array' if key in self.scalars else 'a scalar'}, "
                        f"unlike that of record {leaf.learnt_from}. Give it one form with "
                        "hl.mapped."
                    ).against(leaf.learnt_from)
                array = leaf.conform(rows) if len(rows) else np.empty((0, *leaf.shape), leaf.dtype)
                arrays.append(array[0] if key in self.scalars else array)
        except MismatchError as error:
            raise _reworded(error) from None
        return arrays

    def _shown(self, lengths: list[int]) -> Any:
        keys = self._length_keys
        return dict(zip(keys, lengths, strict=True)) if keys else lengths[0]

    def _learn(self, index: int, record: Any) -> None:
        self.scalars = {key for key, value in as_dict(record).items() if is_scalar(value)}
        values = _as_rows(record)
        if others := [key for key in values if not isinstance(key, str)]:
            raise MismatchError(
                f"hl.pack needs strings as keys, not {others[0]!r}. Rename it with hl.mapped."
            )
        for key, lengths in zip(self._length_keys or (), self._lengths, strict=False):
            if not lengths[index] and lengths.any():  # An empty list shows no dtype.
                _, other = self._first(range(len(lengths)), lengths)
                values[key] = _as_rows(other).get(key, values[key])
        self.schema = Schema.learn(
            values, batched=True, learnt_from=index, x64=jax.config.read("jax_enable_x64")
        )
        if any(len(leaf.path) > 1 or leaf.host_only for leaf in self.schema.leaves):
            raise MismatchError(
                "hl.pack needs arrays of numbers, but it holds text, nulls or a list of arrays or "
                "dicts. Convert them with hl.mapped."
            )
        self.keys = [leaf.path[0].key for leaf in self.schema.leaves]
        if is_in_memory(self._source) and any(map(is_python_number, values.values())):
            count = len(self._source)
            records = list(map(_as_rows, as_records(self._source.read(np.arange(count)), count)))
            records[index] = values
            self.schema = self.schema.promoted(records)

    def _first(self, indices: range, has_tokens: np.ndarray) -> tuple[int, Any]:
        """The first of these records that has tokens and can be read, after its index."""
        failure = None
        for index in itertools.islice((x for x in indices if has_tokens[x]), _TRIES):
            if type(record := read_record(self._source, index)) is not Raised:
                return index, record
            failure = failure or Failure.of_record(record.error, index, self._source)
        if failure:
            raise failure.to_error()
        raise NothingToPackError(
            "hl.pack has nothing to pack: the source, or every record, is empty."
        )


def _reworded(error: MismatchError) -> MismatchError:
    """Makes an error advise `hl.mapped`, since a transform would run only after the packing."""
    return MismatchError(re.sub("in a (record )?transform", "with hl.mapped", str(error)))


def _as_rows(record: Any) -> dict[Any, Any]:
    """The record as `Schema` takes a batch: each value is one leaf, and has a first axis."""
    return {key: _with_axis(value) for key, value in as_dict(record).items()}


def _with_axis(value: Any) -> Any:
    if type(value) is tuple:  # JAX would take each of its items for a leaf.
        return list(value)
    if not is_scalar(value):
        return value
    return value[None] if hasattr(value, "shape") else [value]
