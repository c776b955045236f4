"""How large a block is, and how its reading is spread. None of it rests on a timing."""

from hybrid_loader._host.host import Pace
from hybrid_loader._loader.options import Options

_BLOCK_LIMIT = 4 * 2**30
_DEFAULT_BYTES = 3 * 2**20
_GATHERED_ROWS = 2**15
"""With tiny rows, more than this only delays the first batch."""
_READ_ROWS = 2**10
"""Where each record takes Python or I/O, this many already hide the cost of a refill."""


def cache_size(
    options: Options, rows: int, row_bytes: int, steps_per_epoch: int | None, gathered: bool
) -> int:
    """Batches in a block, of which a process holds `rows` rows each.

    `gathered` says that a block is no more than a gather from memory.
    """
    batch_bytes = rows * row_bytes
    size = options.cache_size
    if size is None:
        lanes = max(1, options.num_workers) * max(1, options.num_threads)
        most_rows = _GATHERED_ROWS if gathered else _READ_ROWS
        size = min(_DEFAULT_BYTES // batch_bytes, max(most_rows, lanes) // rows)
        if not gathered and steps_per_epoch:
            size = min(size, steps_per_epoch)
        size = max(1, size)
    if size * batch_bytes > _BLOCK_LIMIT:
        fitting = _BLOCK_LIMIT // batch_bytes
        remedy = f"Lower cache_size to {fitting} or less" if fitting else "Lower batch_size"
        raise ValueError(
            f"a block of cache_size {size} x {rows} rows (from batch_size) x {row_bytes} bytes "
            f"would take {size * batch_bytes / 2**30:.1f} GiB, past the limit of 4 GiB. {remedy}."
        )
    return size


def pace(options: Options, steps: int, slots_per_step: int) -> Pace:
    """One part of each block for every reader, and enough blocks ahead to feed them all."""
    lanes = max(1, options.num_workers) * max(1, options.num_threads)
    parts = min(lanes, steps if options.host.collate else steps * slots_per_step)
    depth = -(-2 * lanes // parts) if options.num_threads else 0
    return Pace(steps, parts, depth, options.timeout)
