"""How many batches a block has. It follows from shapes and options, and never from a timing."""

from hybrid_loader._core.limits import BLOCK_LIMIT
from hybrid_loader._loader import inspection
from hybrid_loader._loader.options import Options
from hybrid_loader._sources.source import Source

_DEFAULT_BYTES = 4 * 2**20
_COPIED_BYTES = 8 * 2**20
"""A block from memory is made so fast that at 4 MiB the refills take a fifth of a short epoch."""

# The most rows in a default block: enough to hide the price of a refill, and no more, since they
# delay the first batch.
_COPIED_ROWS = 2**18
CHEAP_ROWS = 2**12
_ANY_ROWS = 2**10

_LEAST_BATCHES, _LEAST_BATCHES_BYTES = 4, 256 * 2**20
"""On a CPU, XLA allocates a step's scratch memory anew for each block, which for a large batch
can take as long as the step. So a block from memory has a few batches, if they fit these bytes."""


def cache_size(
    options: Options,
    source: Source | None,
    reads_columns: bool,
    rows: int,
    batch_bytes: int,
    steps_per_epoch: int | None,
) -> int:
    """For batches of which a process holds so many rows and bytes. A stream's `source` is None."""
    size = options.cache_size
    if size is None:
        only_copies = source is not None and inspection.is_in_memory(source) and not options.host
        # A sampler would run for thousands of epochs to fill such a block of a small source.
        if only_copies and not options.sampler:
            least = min(_LEAST_BATCHES, _LEAST_BATCHES_BYTES // batch_bytes)
            size = max(1, least, min(_COPIED_ROWS // rows, _COPIED_BYTES // batch_bytes))
        else:
            is_cheap = only_copies or reads_columns or options.num_workers
            most_rows = max(CHEAP_ROWS if is_cheap else _ANY_ROWS, options.readers)
            size = fitting(most_rows // rows, batch_bytes, steps_per_epoch)
    if size * batch_bytes > BLOCK_LIMIT:
        most = BLOCK_LIMIT // batch_bytes
        remedy = f"Lower cache_size to {most} or less" if most else "Lower batch_size"
        raise ValueError(
            f"a block of cache_size {size} x {rows} rows (from batch_size) x {batch_bytes // rows} "
            f"bytes would take {size * batch_bytes / 2**30:.1f} GiB, past the limit of 4 GiB. "
            f"{remedy}."
        )
    return size


def fitting(steps: int, batch_bytes: int, steps_per_epoch: int | None) -> int:
    """As many of these steps as fit 4 MiB and one epoch, and at least one."""
    return max(1, min(steps, _DEFAULT_BYTES // batch_bytes, steps_per_epoch or steps))
