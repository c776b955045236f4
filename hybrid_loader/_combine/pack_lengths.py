"""The lengths of the records that are to be packed, and what `too_long` does to them.

An array of lengths has a column for each record. It has one row if the arrays of a record share
their length, and a row for each key if `length` is a dict.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._combine.base import one_pass
from hybrid_loader._combine.empty_packs import NothingToPackError
from hybrid_loader._combine.integers import compact
from hybrid_loader._combine.pack_options import PackOptions
from hybrid_loader._combine.pack_records import Keys, by_key, lengths_in, read_until_failure
from hybrid_loader._core.arguments import checked_lengths
from hybrid_loader._core.errors import MismatchError
from hybrid_loader._core.failures import Failure
from hybrid_loader._sources.source import Source
from hybrid_loader._transforms.host import jax_on_cpu

_AT_ONCE = 2**14
_RECORDS_HELD, _TOKENS_HELD = 256, 2**20
"""About the most records and tokens that are in memory at once while they are measured."""
_NUMBERS = frozenset({bool, int, float, np.bool_, np.int32, np.int64, np.float32, np.float64})


def given_lengths(given: Any, keys: Keys, count: int) -> np.ndarray:
    """The user's `lengths`, checked."""
    found = sorted(given, key=str) if isinstance(given, Mapping) else None
    if found != keys:
        wanted, got = ("one array" if x is None else f"a dict of {x}" for x in (keys, found))
        raise ValueError(f"lengths must be {wanted}, to match length, but is {got}.")
    if keys is None:
        return checked_lengths(given, count)[None]
    rows = []
    for key in keys:
        try:
            rows.append(checked_lengths(given[key], count).astype(np.int64))
        except (TypeError, ValueError) as error:
            raise type(error)(f"for the key {key!r}, {error}") from None
    return np.stack(rows)


def measure(source: Source, keys: Keys) -> tuple[np.ndarray, bool]:
    """Asks the source for the lengths, or else reads every record.

    It also returns whether the source told any length, for a record that was therefore not read.
    """
    is_told = False
    lengths = np.empty((len(keys) if keys else 1, len(source)), np.int64)
    size, reading = min(_AT_ONCE, source.longest_chunk() or _AT_ONCE), one_pass(source)
    with _progress(len(source)) as advance, jax_on_cpu():
        for start in range(0, len(source), size):
            indices = np.arange(start, min(start + size, len(source)))
            with reading.of(len(indices)):
                known = None if keys else source.lengths_of(indices)
                if known is None:
                    known = np.hstack([*_read_lengths(source, indices, keys, advance)])
                else:
                    known, is_told = checked_lengths(known, len(indices)), True
                    advance(len(indices))
            lengths[:, start : start + size] = known
    return compact(lengths), is_told


class Kept(NamedTuple):
    lengths: np.ndarray
    """How many tokens of each record go into the rows."""
    truncated: np.ndarray
    dropped: np.ndarray


def apply_too_long(
    source: Source, lengths: np.ndarray, options: PackOptions, has_one_array: bool
) -> Kept:
    capacities, none = np.array(options.capacities)[:, None], compact(np.zeros(0))
    choice = options.too_long or ("split" if has_one_array else "error")
    if choice == "split" or not len(long := compact(np.flatnonzero((lengths > capacities).any(0)))):
        return Kept(lengths, none, none)
    if choice == "truncate":
        return Kept(compact(np.minimum(lengths, capacities)), long, none)
    if choice == "drop":
        kept = lengths.copy()
        kept[:, long] = 0
        if kept.any():
            return Kept(compact(kept), none, long)
    row = int((lengths[:, long[0]] > capacities[:, 0]).argmax())
    finding = (
        f"{f'its {options.keys[row]!r}' if options.keys else 'it'} has {lengths[row, long[0]]} "
        f"tokens, but a row has room for {capacities[row, 0]}. Of the {len(source):,} records, "
        f"{len(long):,} {'is' if len(long) == 1 else 'are'} too long"
    )
    remedy = (
        ", so too_long='drop' leaves nothing to pack. Raise length."
        if choice == "drop"
        else ". Raise length, or pass too_long='truncate' or 'drop'. With too_long='split', each "
        "piece of such a record is a segment of its own, which may be an answer with no prompt."
    )
    message = Failure.of_record(MismatchError(finding + remedy), int(long[0]), source).message
    raise NothingToPackError(message) if choice == "drop" else MismatchError(message)


def _read_lengths(
    source: Source, indices: np.ndarray, keys: Keys, advance: Any
) -> Iterator[np.ndarray]:
    """Yields the lengths of runs of records. The first runs are short, in case they are huge."""
    start, size = 0, 1
    while len(run := indices[start : (start := start + size)]):
        records = read_until_failure(source, run)
        lengths = np.array(_in_bulk(records, keys) or _one_by_one(source, run, records, keys))
        size = min(_RECORDS_HELD, 2 * size, max(1, _TOKENS_HELD // int(lengths.max(initial=1))))
        advance(len(run))
        yield lengths


def _in_bulk(records: list[Any], keys: Keys) -> list[list[int]] | None:
    """The lengths of records that hold only plain arrays, lists and numbers. Otherwise None."""
    found = {}
    for key, values in by_key(records).items():
        kinds = set(map(type, values))
        if kinds <= {np.ndarray, list}:
            try:
                found[key] = list(map(len, values))
            except TypeError:  # An array with no axis.
                return None
        elif not kinds <= _NUMBERS:
            return None
    if keys:
        return [found[key] for key in keys] if found.keys() == set(keys) else None
    rows = list(found.values())
    return rows[:1] if rows and rows.count(rows[0]) == len(rows) else None


def _one_by_one(source: Source, indices: np.ndarray, records: list[Any], keys: Keys) -> list[Any]:
    lengths = []
    for index, record in zip(indices.tolist(), records, strict=False):
        try:
            lengths.append(lengths_in(record, keys))
        except Exception as error:
            failure = Failure.of_record(error, index, source)
            raise failure.to_error() from failure.cause
    return list(zip(*lengths, strict=True))


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Any]:
    """Yields a function that advances a progress bar, if tqdm is installed."""
    try:
        from tqdm.auto import tqdm
    except ImportError:
        yield lambda count: None
        return
    with tqdm(total=total, desc="hl.pack: lengths", unit="record", leave=False, delay=1) as bar:
        yield bar.update
