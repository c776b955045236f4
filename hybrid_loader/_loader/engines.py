"""Building a loader's engine: choosing its executor and the sizes of its tasks."""

import contextlib
from typing import NamedTuple

from hybrid_loader._combine.base import is_listed
from hybrid_loader._engine.assigning import Assigner, ChunkOwners
from hybrid_loader._engine.engine import Engine
from hybrid_loader._engine.executors import Executor, LocalExecutor
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.read_limit import ReadLimit
from hybrid_loader._engine.sizes import TaskSizes
from hybrid_loader._engine.stats import Counters
from hybrid_loader._engine.stream_steps import StreamSteps
from hybrid_loader._engine.workers.executor import WorkerExecutor
from hybrid_loader._engine.workers.shared_pickles import Pickled, SharedPickles
from hybrid_loader._loader import inspection, sizing
from hybrid_loader._loader.lookahead import Lookahead
from hybrid_loader._loader.options import Options
from hybrid_loader._order.base import Order
from hybrid_loader._sources.source import Source
from hybrid_loader._streams.stream import Stream


class UserCode(NamedTuple):
    """The source and the host transforms, pickled for workers."""

    file: SharedPickles
    place: Pickled


def pickle_user_code(
    source: Source | None, options: Options, on_error: contextlib.ExitStack
) -> UserCode:
    file = on_error.enter_context(contextlib.closing(SharedPickles()))
    return UserCode(file, file.add((source, options.host), "the source or a transform"))


def start_engine(
    opened: Source | Stream,
    plan: ReadPlan,
    order: Order,
    cache_size: int,
    options: Options,
    limit: ReadLimit,
    user_code: UserCode | None,
) -> Engine:
    source, stream, epoch_of = None, None, None
    if isinstance(opened, Stream):
        pads, epoch_of = options.remainder == "pad", opened.epoch_of
        stream = StreamSteps(opened, plan, order.batch_size, pads, cache_size)
    else:
        source = opened
    owners = None if source is None else _chunk_owners(source, order, plan, options)
    chunks_from = None
    if source is not None and options.num_threads:
        lookahead = Lookahead(source, order, plan, owners, options.num_workers)
        chunks_from = lookahead.chunks_from if lookahead.is_useful else None
    assigner = Assigner(order, plan, owners, epoch_of, chunks_from)

    executor: Executor
    if user_code is None:
        executor = LocalExecutor(assigner, source, stream, plan, options.num_threads, limit)
    else:
        if source is not None:  # The search for the first record has opened it in this process.
            source.close()
            plan.chunks.cache.clear()
        threads = max(1, options.num_threads)
        executor = WorkerExecutor(assigner, stream, plan, *user_code, options.num_workers, threads)
    sizes = _task_sizes(plan, order, cache_size, options, source, owners is not None)
    return Engine(executor, plan, order, sizes, _counters(source, plan, options), options.timeout)


def _chunk_owners(
    source: Source, order: Order, plan: ReadPlan, options: Options
) -> ChunkOwners | None:
    """Assigns chunks to workers, or returns None if any worker may read any record."""
    decodes = inspection.decodes_chunks(source)
    if options.num_workers < 2 or plan.whole_batches or not (order.open_records or decodes):
        return None
    # If the workers took turns with the chunks, only one at a time would run the transforms.
    edges = source.chunk_edges() if decodes and not options.host else None
    return ChunkOwners(options.num_workers, None if order.in_order else len(source), edges)


def _task_sizes(
    plan: ReadPlan,
    order: Order,
    cache_size: int,
    options: Options,
    source: Source | None,
    has_owners: bool,
) -> TaskSizes:
    is_stream = source is None
    shares = min(options.readers, plan.width)
    if has_owners:
        shares = options.readers
    elif is_stream or plan.whole_batches or plan.reads_columns:
        shares = 1
    steps_per_message = 0
    if options.num_workers and options.num_threads:
        rows = sizing.CHEAP_ROWS
        steps_per_message = sizing.fitting(
            rows // len(plan.rows), plan.step_bytes, order.steps_per_epoch
        )
    # A timeout applies to one batch, so that batch must not wait for a slow read of many.
    only_copies = plan.is_in_memory and not plan.transforms
    # A list hands out references, so many of its records cost no more memory than a few.
    only_collates = source is not None and is_listed(source) and not plan.transforms.record
    return TaskSizes(
        cache_size=cache_size,
        blocks=max(1, steps_per_message // cache_size),
        steps_per_epoch=order.steps_per_epoch,
        step_bytes=plan.step_bytes,
        readers=options.readers,
        shares=shares,
        reads_ahead=options.num_threads > 0,
        one_batch=is_stream and (options.readers > 1 or options.num_workers > 0),
        reads_at_once=only_copies
        or ((plan.reads_columns or only_collates) and options.timeout is None),
        holds_text=any(dtype.hasobject for _, dtype in plan.specs),
    )


def _counters(source: Source | None, plan: ReadPlan, options: Options) -> Counters:
    """The engine's counters, with the advice that `stats()` gives if input is the bottleneck."""
    computing = f"reads keep the CPU busy, so raise num_workers (now {options.num_workers})"
    waiting = f"reads mostly wait, so raise num_threads (now {options.num_threads})"
    if not options.num_threads:
        computing = waiting = "nothing is read ahead, so raise num_threads (now 0)"
    elif source is None and not options.host:
        computing = "the stream is slow, so move its work into transforms, or add mp_prefetch to it"
        waiting = (
            "the stream mostly waits, so move its I/O into transforms, or raise the threads in "
            "its ReadOptions"
        )
    elif plan.reads_columns and plan.is_in_memory and not options.host:
        computing = waiting = "copying a batch takes longer than a step, so use a smaller dtype"
    processes = max(1, options.num_workers)
    return Counters(processes=processes, when_computing=computing, when_waiting=waiting)
