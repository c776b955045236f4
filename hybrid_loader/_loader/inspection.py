"""Questions that the constructor asks about a source and the sources that it wraps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hybrid_loader._combine.base import is_in_memory as is_in_memory
from hybrid_loader._combine.base import is_listed
from hybrid_loader._combine.integers import digest
from hybrid_loader._combine.pack import Packed
from hybrid_loader._combine.subset import Subset
from hybrid_loader._combine.windowed import Windows
from hybrid_loader._formats.array_columns import Columns
from hybrid_loader._formats.datasets import RecordList, Records
from hybrid_loader._sources.chunked import ChunkedSource
from hybrid_loader._sources.source import Source, walk


def is_endless(source: Source) -> bool:
    return isinstance(source, Records) and source.is_endless


def needs_whole_batches(source: Source) -> bool:
    """True if each call of `read` should get the indices of exactly one batch."""
    return any(x.needs_whole_batches for x in _unpacked_datasets(source))


def may_filter(source: Source) -> bool:
    """True if the source is known to return `FILTERED` for some records."""
    return any(x.has_filter for x in _unpacked_datasets(source))


def decodes_chunks(source: Source) -> bool:
    """True if reading one record costs as much as reading its whole chunk."""
    return any(
        isinstance(x, ChunkedSource) or (isinstance(x, Columns) and x.decodes_chunks)
        for x in walk(source)
    )


def rereads(source: Source) -> bool:
    """True if an epoch may read one record of a chunk more than once."""
    return any(isinstance(x, Packed | Windows) for x in walk(source))


def listed_records(source: Source) -> Sequence[Any] | None:
    """All the records if they are held in Python lists, and otherwise None."""
    if isinstance(source, RecordList):
        return source.records
    return source.read(np.arange(len(source))) if is_listed(source) else None


def digests(source: Source) -> dict[str, str]:
    """The digests of a source's subsets and packings. Checkpoints depend on these values."""
    if isinstance(source, Windows):
        return {}  # Its fingerprint holds them.
    inner = list(map(digests, source.inner_sources()))
    if isinstance(source, Subset | Packed):
        name = "subset" if isinstance(source, Subset) else "packing"
        return inner[0] | {name: digest(inner[0].get(name), source.digest)}
    return {name: digest(*(x.get(name) for x in inner)) for name in sorted(set().union(*inner))}


def _unpacked_datasets(source: Source) -> list[Records]:
    """The datasets whose records become rows directly, which excludes those under a `pack`."""
    if isinstance(source, Records):
        return [source]
    inner = () if isinstance(source, Packed | Windows) else source.inner_sources()
    return [dataset for x in inner for dataset in _unpacked_datasets(x)]
