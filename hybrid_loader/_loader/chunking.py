"""How a loader's order meets its source's chunks: which stay decoded, and in which worker."""

import numpy as np

from hybrid_loader._combine.concat import Concat
from hybrid_loader._engine.executors.processes.sharing import Sharing
from hybrid_loader._loader.options import Options
from hybrid_loader._order.base import Order
from hybrid_loader._order.mixture import MixOrder
from hybrid_loader._sources.chunk_cache import Access, ChunkCache
from hybrid_loader._sources.chunk_use import ChunkUse
from hybrid_loader._sources.old import Source

_RECORDS_A_THREAD = 256
"""How many a thread may read before it comes back to a chunk."""


def chunk_use(
    cache: ChunkCache, source: Source | None, order: Order, options: Options, share: float
) -> ChunkUse:
    """`share` is this process's part of each batch."""
    share /= max(1, options.num_workers)
    size = options.chunk_shuffle and options.chunk_shuffle.size

    def access(source: Source, by: Order | None) -> Access:
        """With no order, for a pass."""
        longest, in_order = source.longest_chunk(), by is None or by.in_order
        records = longest if by is None or in_order else by.open_records
        # A `size` that cuts the source's chunks comes back to each of them at random.
        if not records or (not in_order and size and size < longest and source.decodes_chunks):
            return Access(None, in_order and not source.decodes_chunks)
        slack = options.num_threads * _RECORDS_A_THREAD
        return Access(int((records + order.batch_size) * share) + slack, in_order, source.rereads)

    if source is None:
        return ChunkUse(cache, Access(in_order=True), Access(in_order=True))
    if not (isinstance(order, MixOrder) and isinstance(source, Concat)):
        return ChunkUse(cache, access(source, order), access(source, None))
    parts = tuple(map(access, source.sources, order.parts))
    is_counted = any(x.lifetime is not None for x in parts)
    whole = Access(in_order=order.in_order)
    return ChunkUse(cache, whole, whole, parts if is_counted else ())


def sharing(source: Source, order: Order, options: Options) -> Sharing | None:
    """None if any worker may take any task."""
    if options.num_workers < 2 or options.host.collate or source.reads_batches:
        return None
    if not (order.open_records or source.decodes_chunks):
        return None
    # In order, one worker at a time would run the transforms.
    by_chunk = source.decodes_chunks and not options.host
    edges: np.ndarray | None = source.chunk_edges() if by_chunk else None
    return Sharing(options.num_workers, None if order.in_order else len(source), edges)
