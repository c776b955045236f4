"""How large a block is, and how its reading is spread. None of it rests on a timing."""

import enum

from hybrid_loader._host.server import Pace
from hybrid_loader._host.sources.columns import Columns
from hybrid_loader._host.sources.detection import Source
from hybrid_loader._loader.options import Options

_BLOCK_LIMIT = 4 * 2**30
_DEFAULT_BYTES = 4 * 2**20


class Cost(enum.IntEnum):
    """What a record may cost to read. The value is the most rows in a default block:
    enough to hide the price of a refill, and no more, since they delay the first batch."""

    COPY = 2**16
    """It is in memory, and none of the user's code runs on it."""
    BULK = 2**12
    """Columns in a file, or with a `BatchMap`: microseconds."""
    ANY = 2**10


def cost_of(source: Source, options: Options) -> Cost:
    if source.in_memory and not options.host:
        return Cost.COPY
    by_record = options.host.record or options.host.collate
    return Cost.BULK if isinstance(source, Columns) and not by_record else Cost.ANY


def _lanes(options: Options) -> int:
    """How many reads can run at once."""
    return max(1, options.num_workers) * max(1, options.num_threads)


def cache_size(
    options: Options, rows: int, row_bytes: int, steps_per_epoch: int | None, cost: Cost
) -> int:
    """Batches in a block, of which a process holds `rows` rows each."""
    batch_bytes = rows * row_bytes
    size = options.cache_size
    if size is None:
        size = min(_DEFAULT_BYTES // batch_bytes, max(int(cost), _lanes(options)) // rows)
        if cost is not Cost.COPY and steps_per_epoch:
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
    """Splits a block among the readers, and reads enough ahead to keep them all busy."""
    lanes = _lanes(options)
    units = steps if options.host.collate else steps * slots_per_step
    # A part from a worker has a price, so workers share two blocks at a time.
    parts = min(-(-lanes // 2) if options.num_workers else lanes, units)
    depth = -(-2 * lanes // parts) if options.num_threads else 0
    return Pace(steps, parts, depth, options.timeout)
