"""How large a block is, and what the sizes of reads start from. None of it rests on a timing."""

import enum

from hybrid_loader._engine.prefetch.sizes import ReadSizes
from hybrid_loader._engine.reading.indexed import gathers
from hybrid_loader._engine.reading.plan import ReadPlan
from hybrid_loader._loader.options import Options
from hybrid_loader._sources.old import Source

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


def cost_of(source: Source | None, options: Options) -> Cost:
    """`source` is None for a stream."""
    if source is None:
        return Cost.ANY
    if source.in_memory and not options.host:
        return Cost.COPY
    return Cost.BULK if source.columnar and not options.host.by_record else Cost.ANY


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


def read_sizes(
    options: Options,
    source: Source | None,
    plan: ReadPlan,
    cache_size: int,
    steps_per_epoch: int | None,
    reads_once: bool,
) -> ReadSizes:
    only_copies = cost_of(source, options) is Cost.COPY
    if source is None:
        is_bulk, least = _lanes(options) == 1 and not options.num_workers, 1
    else:
        is_bulk, least = only_copies or gathers(source, plan), source.least_read
    has_text = any(leaf.dtype.hasobject for leaf in plan.schemas.batch.leaves)
    return ReadSizes(
        cache_size=cache_size,
        steps_per_epoch=steps_per_epoch,
        slots_per_step=plan.slots_per_step,
        step_bytes=plan.step_bytes,
        lanes=_lanes(options),
        reads_ahead=options.num_threads > 0,
        in_workers=options.num_workers > 0,
        whole_batches=source is None or source.reads_batches or bool(options.host.collate),
        least_slots=None if is_bulk else least,
        gathers=source is not None and is_bulk and not only_copies,
        holds_text=not only_copies and (has_text or bool(options.host.collate)),
        only_copies=only_copies,
        reads_once=reads_once,
    )
