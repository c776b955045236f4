"""Choosing the number of batches in a block, from shapes and options and never from timings."""

from hybrid_loader._core.limits import BLOCK_LIMIT
from hybrid_loader._loader import inspection
from hybrid_loader._loader.options import Options
from hybrid_loader._sources.source import Source

_DEFAULT_BYTES = 4 * 2**20
_COPIED_BYTES = 8 * 2**20
"""The size of a block from memory. With 4 MiB, refills would take a fifth of a short epoch."""

# The most rows in a default block. They are enough to amortise a refill. More would only delay the
# first batch.
_COPIED_ROWS = 2**18
CHEAP_ROWS = 2**12
_ANY_ROWS = 2**10

_LEAST_BATCHES, _LEAST_BATCHES_BYTES = 4, 256 * 2**20
"""A block from memory has at least this many batches, as long as they fit in this many bytes.

On a CPU, XLA reallocates a step's scratch memory for each block, which for a large batch can take
as long as the step itself.
"""


def cache_size(
    options: Options,
    source: Source | None,
    reads_columns: bool,
    rows: int,
    batch_bytes: int,
    steps_per_epoch: int | None,
) -> int:
    """The `cache_size`, if a process holds `rows` and `batch_bytes` of each batch.

    `source` is None for a stream.
    """
    size = options.cache_size
    if size is None:
        only_copies = source is not None and inspection.is_in_memory(source) and not options.host
        # With a small source, a sampler would have to run thousands of epochs to fill such a block.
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
    """Limits `steps` to what fits in 4 MiB and in one epoch, but to no less than one."""
    return max(1, min(steps, _DEFAULT_BYTES // batch_bytes, steps_per_epoch or steps))
