"""Refusing an order whose chunks do not fit in memory, or would be decoded far too often.

The cost is estimated from the chunks' sizes and the order's first records, without reading any.
"""

import collections
import math
from typing import Any

import numpy as np

from hybrid_loader._combine.base import Combined, trace
from hybrid_loader._combine.subset import Subset
from hybrid_loader._formats.indexed_files import IndexedFiles
from hybrid_loader._loader import inspection
from hybrid_loader._loader.memory import most_memory
from hybrid_loader._loader.options import Options
from hybrid_loader._order import words
from hybrid_loader._order.base import Order
from hybrid_loader._order.chunks import ChunkOrder
from hybrid_loader._order.mixture import MixOrder
from hybrid_loader._sources.chunk_cache import in_mebibytes
from hybrid_loader._sources.source import Source, walk

_RECORDS = 2**13
"""How many of the order's first records to simulate."""
_MOST_CHUNKS = 2**22
"""A source with more chunks than this is not checked."""
_LARGE_BYTES, _LARGE_RECORDS = 2**20, 32
"""A chunk is large if it reaches both. A few huge records cost little more to decode than one."""
_BYTES_PER_RECORD, _REPEATS = 2**19, 64
"""An order is refused if it decodes this many bytes per record, with this many repeat decodes."""


def has_chunks(source: Source) -> bool:
    """True if the data is stored in chunks, even if a shuffled subset hides them."""
    return any(x.longest_chunk() for x in _base_sources(source))


def check(source: Source, order: Order, options: Options, fraction: float) -> None:
    """Raises if the order is too costly. `fraction` is this process's part of each batch."""
    sizes = {id(x): found for x in _base_sources(source) if (found := _chunk_bytes(x)) is not None}
    total = sum(int(x.sum()) for x in sizes.values())
    if (by_chunks := options.chunk_shuffle) and not _cuts_chunks(source, options):
        limit = most_memory(max(1, options.num_workers))
        if total > limit:
            parts = order.parts if isinstance(order, MixOrder) else [order]
            count = by_chunks.window * sum(isinstance(x, ChunkOrder) for x in parts)
            visits = _visits(source, _first_records(order, options), sizes)
            _check_window(visits, math.ceil(count * fraction), limit)
        return
    # With `chunk_memory=0`, the user has asked for every read to go to the storage.
    memory = options.chunk_memory * max(1, options.num_workers)
    if 0 < memory < total and (not order.in_order or _is_scattered(source)):
        large = {
            id(x): _only_large(x, sizes[id(x)]) for x in _base_sources(source) if id(x) in sizes
        }
        indices = _first_records(order, options)
        decoded, repeats = _replay(_visits(source, indices, large), memory, options.num_workers)
        if repeats >= _REPEATS and decoded >= _BYTES_PER_RECORD * len(indices):
            raise ValueError(
                f"this order would decode {in_mebibytes(decoded // len(indices))} for each record, "
                f"since the data's chunks take {in_mebibytes(total)} and chunk_memory is "
                f"{in_mebibytes(options.chunk_memory)}. {remedy(source, options)}, raise "
                "chunk_memory, or store the records in smaller chunks with hl.prepare."
            )


def remedy(source: Source, options: Options) -> str:
    """Advice on how to stop reading chunks at random, which suits these options."""
    use = "shuffle=hl.ChunkShuffle()"
    if options.sampler:
        return (
            "Have the sampler go through a few chunks of source.chunk_edges() at a time, or drop "
            f"it for {use}"
        )
    if options.weights is not None or options.replace:
        return (
            f"Instead of weights and replace, use {use}, and to weight groups of records, apply it "
            "to an hl.mix of sorted subsets"
        )
    if _is_scattered(source):
        return f"Sort the indices of hl.subset, and use {use}"
    return f"Use {use}" + (" with no size" if _cuts_chunks(source, options) else "")


def _is_scattered(source: Source) -> bool:
    return any(isinstance(x, Subset) and x.is_scattered for x in walk(source))


def _cuts_chunks(source: Source, options: Options) -> bool:
    """True if a `ChunkShuffle`'s own `size` makes it read the stored chunks in random pieces."""
    size = options.chunk_shuffle and options.chunk_shuffle.size
    return bool(size and (size < source.longest_chunk() or _is_scattered(source)))


def _base_sources(source: Source) -> list[Source]:
    """The sources underneath any `concat`, `subset`, `pack` or other combination."""
    if not isinstance(source, Combined):
        return [source]
    return [base for inner in source.sources for base in _base_sources(inner)]


def _chunk_bytes(source: Source) -> np.ndarray | None:
    longest = source.longest_chunk()
    if not longest or len(source) // longest > _MOST_CHUNKS:
        return None
    if (sizes := source.chunk_bytes()) is None:
        return None
    sizes, count = np.asarray(sizes), len(_edges(source)) - 1
    if sizes.shape != (count,):
        raise ValueError(
            f"{type(source).__name__}.chunk_bytes() must give one size for each of its {count} "
            f"chunks, but gave the shape {sizes.shape}."
        )
    return sizes


def _edges(source: Source) -> np.ndarray:
    return np.asarray(source.chunk_edges())


def _only_large(source: Source, sizes: np.ndarray) -> np.ndarray:
    """The sizes, with 0 for each chunk that is small or whose records can be read singly."""
    decodes: Any = inspection.decodes_chunks(source)
    if decodes and isinstance(source, IndexedFiles):
        whole_chunks: Any = source.inner_sources()[0]
        decodes = np.array([index.is_compressed for index, _ in whole_chunks.owners])
    return sizes * (decodes & (sizes >= _LARGE_BYTES) & (np.diff(_edges(source)) >= _LARGE_RECORDS))


def _first_records(order: Order, options: Options) -> np.ndarray:
    count = min(-(-_RECORDS // order.batch_size), order.steps_per_epoch or _RECORDS, order.end)
    steps, rows = np.arange(count, dtype=np.uint32), np.arange(order.batch_size, dtype=np.uint32)
    located = order.locate(words.split_seed(options.seed), steps, rows)
    indices, mask = np.broadcast_arrays(located.indices, located.mask)
    return indices[mask].astype(np.int64)


def _visits(
    source: Source, indices: np.ndarray, sizes: dict[int, np.ndarray]
) -> list[tuple[Any, int]]:
    """The key and the size of the chunk that each of these records needs, in their order."""
    found: list[tuple[int, Any, int]] = []
    for base, places, own in trace(source, indices):
        if id(base) in sizes:
            numbers = _edges(base).searchsorted(own, side="right") - 1
            keys = [(id(base), number) for number in numbers.tolist()]
            found += zip(places.tolist(), keys, sizes[id(base)][numbers].tolist(), strict=True)
    return [(key, nbytes) for _, key, nbytes in sorted(found) if nbytes]


def _replay(visits: list[tuple[Any, int]], memory: int, workers: int) -> tuple[int, int]:
    """Simulates an LRU cache. Returns the bytes decoded, and the number of repeat decodes."""
    held: collections.OrderedDict[Any, int] = collections.OrderedDict()
    decoded = decodes = used = 0
    for key, nbytes in visits:
        if key not in held:
            held[key] = nbytes
            decoded, decodes, used = decoded + nbytes, decodes + 1, used + nbytes
        held.move_to_end(key)
        while used > memory and len(held) > max(1, workers):
            used -= held.popitem(last=False)[1]
    return decoded, decodes - len(dict(visits))


def _check_window(visits: list[tuple[Any, int]], count: int, limit: float) -> None:
    window = list(dict(visits).values())[:count]
    if sum(window) > limit:
        raise ValueError(
            f"ChunkShuffle would hold {len(window)} chunks at once, which take about "
            f"{in_mebibytes(sum(window))} decoded, but this process can get only "
            f"{in_mebibytes(int(limit))}. Lower its window, read fewer columns, or write smaller "
            "chunks."
        )
