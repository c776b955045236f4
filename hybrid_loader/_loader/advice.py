"""Which option `stats()` tells the user to raise, when input is the bottleneck."""

from hybrid_loader._engine.stats import Counters
from hybrid_loader._loader.options import Options
from hybrid_loader._loader.sizing import Cost, cost_of
from hybrid_loader._sources.old import Source


def make_counters(source: Source | None, options: Options) -> Counters:
    """`source` is None for a stream."""
    computing = f"reads keep the CPU busy, so raise num_workers (now {options.num_workers})"
    waiting = f"reads mostly wait, so raise num_threads (now {options.num_threads})"
    if not options.num_threads:
        computing = waiting = "nothing is read ahead, so raise num_threads (now 0)"
    elif source is None and not options.host:
        computing = "the stream is slow, so move its work into transforms, or add mp_prefetch to it"
        waiting = "the stream waits, so move that into transforms, or raise its own ReadOptions"
    elif source is not None and cost_of(source, options) is Cost.COPY and source.can_gather:
        computing = waiting = (
            "steps are shorter than a copy of their batch, so use a smaller dtype, or with cores "
            f"to spare raise num_threads (now {options.num_threads})"
        )
    processes = max(1, options.num_workers)
    return Counters(processes=processes, when_computing=computing, when_waiting=waiting)
