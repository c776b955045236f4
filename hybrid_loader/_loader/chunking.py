"""Working out from a loader's order how long its source's decoded chunks should be cached."""

import math

from hybrid_loader._combine.concat import Concat
from hybrid_loader._loader import chunk_costs, inspection
from hybrid_loader._loader.options import Options
from hybrid_loader._order.base import Order
from hybrid_loader._order.chunks import ChunkOrder
from hybrid_loader._order.mixture import MixOrder
from hybrid_loader._sources.chunk_cache import AccessPattern, ChunkCache
from hybrid_loader._sources.chunk_context import ChunkUse
from hybrid_loader._sources.source import Source

_RECORDS_PER_THREAD = 256
"""How many records a thread may read before it returns to a chunk."""


def chunk_use(
    cache: ChunkCache, source: Source | None, order: Order, options: Options, fraction: float
) -> ChunkUse:
    """`fraction` is this process's part of each batch."""
    remedy = AccessPattern().remedy
    if source is not None and chunk_costs.has_chunks(source):
        remedy = chunk_costs.remedy(source, options)
    fraction /= max(1, options.num_workers)
    size = options.chunk_shuffle and options.chunk_shuffle.size

    def pattern(source: Source, by: Order | None) -> AccessPattern:
        """`by` is the order, or None for one pass in record order."""
        longest, in_order = source.longest_chunk(), by is None or by.in_order
        records = longest if by is None or in_order else by.open_records
        decodes = inspection.decodes_chunks(source)
        # With a `size` smaller than the source's chunks, each chunk is revisited at random times.
        if not records or (not in_order and size and size < longest and decodes):
            return AccessPattern(None, in_order and not decodes, remedy=remedy)
        slack = options.num_threads * _RECORDS_PER_THREAD
        lifetime = int((records + order.batch_size) * fraction) + slack
        capacity = 2 * math.ceil(by.window * fraction) if isinstance(by, ChunkOrder) else 0
        return AccessPattern(lifetime, in_order, inspection.rereads(source), capacity)

    if source is None:
        return ChunkUse(cache, AccessPattern(in_order=True), AccessPattern(in_order=True))
    if not (isinstance(order, MixOrder) and isinstance(source, Concat)):
        return ChunkUse(cache, pattern(source, order), pattern(source, None))
    parts = tuple(map(pattern, source.sources, order.parts))
    has_windows = any(x.lifetime is not None for x in parts)
    whole = AccessPattern(in_order=order.in_order, remedy=remedy)
    return ChunkUse(cache, whole, whole, parts if has_windows else ())
