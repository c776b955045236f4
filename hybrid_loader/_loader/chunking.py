"""How a loader's order meets its source's chunks: which stay decoded, and in which worker."""

import numpy as np

from hybrid_loader._host.executors.processes.sharing import Sharing
from hybrid_loader._host.reading.chunk_use import ChunkUse
from hybrid_loader._host.sources.base import Source
from hybrid_loader._host.sources.chunk_cache import Access, ChunkCache
from hybrid_loader._loader.options import Options
from hybrid_loader._order.base import Order

_RECORDS_A_THREAD = 256
"""How many a thread may read before it comes back to a chunk."""


def chunk_use(
    cache: ChunkCache, source: Source | None, order: Order, options: Options, share: float
) -> ChunkUse:
    """`share` is this process's part of each batch."""
    longest = 0 if source is None else source.longest_chunk()
    share /= max(1, options.num_workers)

    def lifetime(records: int) -> int:
        return int((records + order.batch_size) * share) + options.num_threads * _RECORDS_A_THREAD

    in_passes = Access(lifetime(longest) if longest else None, in_order=True)
    if order.in_order:
        return ChunkUse(cache, in_passes, in_passes)
    size = options.chunk_shuffle and options.chunk_shuffle.size
    # A `size` that cuts the source's chunks comes back to each of them at random.
    cuts_chunks = size and size < longest and source is not None and source.decodes_chunks
    is_random = not order.open_records or cuts_chunks
    return ChunkUse(cache, Access(None if is_random else lifetime(order.open_records)), in_passes)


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
