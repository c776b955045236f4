"""Cutting a source into units of work.

The cuts depend on the source alone, so the result is the same however many processes share it.
"""

import bisect
import itertools
from collections.abc import Iterator

import numpy as np

from hybrid_loader._combine.base import TooManyChunksError
from hybrid_loader._combine.subset import Subset
from hybrid_loader._sources.source import Source, walk

BATCH_RECORDS = 1000
"""The most records in one call of a batched function."""
_WANTED_UNITS, _MOST_UNITS = 64, 2**20
_LEAST_RECORDS, _MOST_RECORDS = 100, 100_000
_MOST_BYTES = 2**26
_MOST_CUTS = 16
"""The most units that one chunk is cut into, since each may have to decode the whole chunk."""


def unit_edges(source: Source, batched: bool) -> list[int]:
    """The first record of each unit, and then the number of records."""
    total = len(source)
    least = BATCH_RECORDS if batched else _LEAST_RECORDS
    size = min(max(total // _WANTED_UNITS, least), _MOST_RECORDS)
    try:
        chunks, nbytes = source.chunk_edges(), source.chunk_bytes()
    except TooManyChunksError:
        chunks = nbytes = None
    if nbytes is not None:
        size = min(size, _MOST_BYTES * total // max(1, int(np.sum(nbytes))))
    size = max(size, total // _MOST_UNITS, 1)
    edges = _even(0, total, size) if chunks is None else _along_chunks(np.unique(chunks), size)
    if any(isinstance(x, Subset) and x.is_scattered for x in walk(source)):
        return edges  # Its records alternate among the files, so units cannot follow them.
    pairs = itertools.pairwise(edges)
    return [*(x for start, stop in pairs for x in _file_starts(source, start, stop)), total]


def _even(start: int, stop: int, size: int) -> list[int]:
    count = -(-(stop - start) // size)
    return [start + (stop - start) * number // count for number in range(count + 1)]


def _along_chunks(chunks: np.ndarray, size: int) -> list[int]:
    """Groups small chunks into one unit, and cuts a large chunk into several."""
    edges = [0]
    while (start := edges[-1]) < chunks[-1]:
        if (stop := int(chunks[chunks.searchsorted(start + size, side="right") - 1])) > start:
            edges.append(stop)
        else:
            stop = int(chunks[chunks.searchsorted(start, side="right")])
            edges += _even(start, stop, max(size, -(-(stop - start) // _MOST_CUTS)))[1:]
    return edges


def _file_starts(source: Source, start: int, stop: int) -> Iterator[int]:
    """`start`, and each later record before `stop` that is the first of a file."""
    while start < stop:
        yield start
        first, *others = (source.file_of(x) for x in range(start, min(start + 3, stop)))
        # In an image folder each record is a file, and a unit must hold many.
        if len({first, *others}) == 3 or source.file_of(stop - 1) == first:
            return
        start = bisect.bisect(range(stop), False, start, key=lambda x: source.file_of(x) != first)
