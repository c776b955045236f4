"""The length of each record of a source, for a packing's plan."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from hybrid_loader._combine.documents import arrays_by_key, length_of, one_pass, read_until_failure
from hybrid_loader._core.errors import Failure
from hybrid_loader._sources.source import Source
from hybrid_loader._transforms.host import jax_on_cpu

_AT_ONCE = 2**14
_RECORDS_HELD, _TOKENS_HELD = 256, 2**20


def measure(source: Source) -> np.ndarray:
    """The length of each record."""
    lengths, reading = np.empty(len(source), np.int64), one_pass(source)
    size = min(_AT_ONCE, source.longest_chunk() or _AT_ONCE)
    with _progress(len(source)) as advance, jax_on_cpu():
        for start in range(0, len(source), size):
            indices = np.arange(start, min(start + size, len(source)))
            with reading.of(len(indices)):
                known = source.lengths_of(indices)
                if known is None:
                    known = np.concatenate([*_read_lengths(source, indices.tolist(), advance)])
                else:
                    advance(len(indices))
            lengths[indices] = known
    return lengths


def _read_lengths(source: Source, indices: list[int], advance: Any) -> Iterator[list[int]]:
    start, size = 0, 1
    while run := indices[start : (start := start + size)]:
        lengths = _lengths(source, run, read_until_failure(source, run))
        size = min(_RECORDS_HELD, 2 * size, max(1, _TOKENS_HELD // max(1, *lengths)))
        advance(len(run))
        yield lengths


def _lengths(source: Source, indices: list[int], records: list[Any]) -> list[int]:
    with contextlib.suppress(TypeError):  # An array with no axis.
        found = [list(map(len, column)) for column in arrays_by_key(records).values()]
        if found and found.count(found[0]) == len(found):
            return found[0]
    lengths = []
    for index, record in zip(indices, records, strict=False):
        try:
            lengths.append(length_of(record))
        except Exception as error:
            failure = Failure.of_record(error, index, source)
            raise failure.to_error() from failure.cause
    return lengths


@contextlib.contextmanager
def _progress(total: int) -> Iterator[Any]:
    try:
        from tqdm.auto import tqdm
    except ImportError:
        yield lambda count: None
        return
    with tqdm(total=total, desc="hl.pack: lengths", unit="record", leave=False, delay=1) as bar:
        yield bar.update
