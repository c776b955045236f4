"""The records that go into packed rows: their form, their lengths and their arrays."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hybrid_loader._host.errors import (
    Failure,
    MismatchError,
    Raised,
    RecordError,
    inner_error,
    pass_on_interrupt,
)
from hybrid_loader._host.reading.transforms import jax_on_cpu
from hybrid_loader._host.schema.schema import Schema
from hybrid_loader._host.sources.base import FILTERED, Source
from hybrid_loader._host.sources.chunk_cache import Access, ChunkCache, Run
from hybrid_loader._host.sources.chunks import Reading

ADDED_KEYS = "segment_ids", "positions"
_AT_ONCE = 2**14
_TRIES = 64


def as_dict(record: Any) -> Mapping[Any, Any]:
    if type(record) is Raised:
        raise record.error
    if type(record) is dict or (type(record) is not np.ndarray and isinstance(record, Mapping)):
        return record
    return {"tokens": () if record is FILTERED else record}


def length_of(record: Any) -> int:
    """Of the first axis, which all its arrays must share."""
    found = -1
    for key, value in as_dict(record).items():
        if not (isinstance(value, list | tuple) or len(getattr(value, "shape", ()))):
            raise MismatchError(
                f"hl.pack needs an array or a dict of arrays, but its {key!r} is a "
                f"{type(value).__name__}. Tokenise, convert or drop it with hl.mapped."
            )
        if found not in (-1, len(value)):
            raise MismatchError(
                f"hl.pack needs arrays of one length, but its {key!r} has {len(value)} and another "
                f"has {found}. Mend it with hl.mapped."
            )
        found = len(value)
    return max(0, found)


def one_pass(source: Source) -> Reading:
    """For reads in order outside a loader, which so hold only a few chunks."""
    return Reading(ChunkCache(), Run(Access(source.longest_chunk() or None, in_order=True)))


def measure(source: Source) -> np.ndarray:
    """The length of each record."""
    lengths, reading = np.empty(len(source), np.int64), one_pass(source)
    size = min(_AT_ONCE, source.longest_chunk() or _AT_ONCE)
    with _progress(source) as advance, jax_on_cpu():
        for start in range(0, len(source), size):
            indices = np.arange(start, min(start + size, len(source)))
            with reading.of(len(indices)):
                known = source.lengths_of(indices)
                if known is None:
                    known = np.fromiter(_read_lengths(source, indices.tolist(), advance), np.int64)
                else:
                    advance(len(indices))
            lengths[indices] = known
    return lengths


def _read_lengths(source: Source, indices: list[int], advance: Any) -> Iterator[int]:
    for start in range(0, len(indices), 256):
        run = indices[start : start + 256]
        for index, record in zip(run, source.read(run), strict=True):
            try:
                yield length_of(record)
            except Exception as error:
                failure = Failure.of_record(error, index, source)
                raise failure.to_error() from failure.cause
        advance(len(run))


@contextlib.contextmanager
def _progress(source: Source) -> Iterator[Any]:
    try:
        from tqdm.auto import tqdm
    except ImportError:
        yield lambda count: None
        return
    options = {"desc": "hl.pack: lengths", "unit": "record", "delay": float(source.in_memory)}
    with tqdm(total=len(source), leave=False, **options) as bar:
        yield bar.update


class Form:
    """The keys, dtypes and later axes that all the records share."""

    def __init__(self, source: Source, lengths: np.ndarray) -> None:
        """Learns them from the first record that has tokens and can be read."""
        self._source, self._lengths = source, lengths
        with one_pass(source).of(0), jax_on_cpu():
            index, record = self._first(range(len(source)))
            try:
                length_of(record)
                self._learn(index, {k: _listed(x) for k, x in as_dict(record).items()})
            except MismatchError as error:
                raise Failure.of_record(error, index, source).to_error() from None
            for name, indices in source.parts():
                try:
                    index, record = self._first(indices)
                except (RecordError, ValueError):
                    continue  # Its own rows report that.
                try:
                    self.arrays(index, record)
                except MismatchError as error:
                    raise ValueError(f"{name} differs in form from the first: {error}") from None

    def arrays(self, index: int, record: Any) -> list[np.ndarray]:
        """The record's leaves, or an error that names it."""
        try:
            length, values = self._lengths[index], as_dict(record)
            arrays = list(map(values.get, self.keys))
            is_plain = len(values) == len(arrays)
            for array, leaf in zip(arrays, self.schema.leaves, strict=True):
                is_plain = is_plain and type(array) is np.ndarray and array.dtype == leaf.dtype
                is_plain = is_plain and array.shape == (length, *leaf.shape)  # type: ignore[union-attr]
            return arrays if is_plain else self._conform(record, length)  # type: ignore[return-value]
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
            values = {key: _listed(value) for key, value in as_dict(record).items()}
            return self.schema.conform(values, length) if length else []
        except MismatchError as error:
            message = str(error).replace("in a record transform", "with hl.mapped")
            raise MismatchError(message) from None

    def _learn(self, index: int, values: dict[Any, Any]) -> None:
        if taken := [key for key in ADDED_KEYS if key in values]:
            raise MismatchError(
                f"it has the key {taken[0]!r}, which hl.pack adds. Rename it with hl.mapped."
            )
        self.schema = Schema.learn(values, batched=True, origin=index, x64=False)
        if any(len(leaf.path) > 1 or leaf.host_only for leaf in self.schema.leaves):
            raise MismatchError(
                "hl.pack needs arrays of numbers, but it holds text, nulls or a list of arrays or "
                "dicts. Convert them with hl.mapped."
            )
        self.keys = [leaf.path[0].key for leaf in self.schema.leaves]

    def _first(self, indices: range) -> tuple[int, Any]:
        failure = None
        for index in itertools.islice((x for x in indices if self._lengths[x]), _TRIES):
            if type(record := next(self._source.read([index]))) is not Raised:
                return index, record
            failure = failure or Failure.of_record(record.error, index, self._source)
        if failure:
            raise failure.to_error()
        raise ValueError("hl.pack has nothing to pack: the source, or every record, is empty.")


def _listed(value: Any) -> Any:
    """JAX would take each item of a tuple for a leaf."""
    return list(value) if type(value) is tuple else value
