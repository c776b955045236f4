"""The one door of the host layer: give me the block at this seed and step."""

import dataclasses
import functools
import multiprocessing.util
import os
import time
from collections.abc import Sequence

import numpy as np

from hybrid_loader._host import interrupts
from hybrid_loader._host.errors import Failure
from hybrid_loader._host.executors.base import RESTARTED, Executor
from hybrid_loader._host.prefetch.read_ahead import Demand, ReadAhead
from hybrid_loader._host.prefetch.span import Pending, Seat
from hybrid_loader._host.prefetch.stack import Stack, stacked
from hybrid_loader._host.reading.plan import ReadPlan
from hybrid_loader._host.reading.task import Block, Task
from hybrid_loader._host.skips import Skips
from hybrid_loader._host.stats import Counters
from hybrid_loader._order.base import MAX_STEPS, Order, Purpose, step_limit_error
from hybrid_loader._order.epochs import order_for

_POLL_SECONDS = 0.05
_STARTUP_SECONDS = 120.0


@dataclasses.dataclass(frozen=True)
class Pace:
    """How blocks are read: their steps, their parts, how many ahead, and how long to wait."""

    steps: int
    parts: int
    depth: int
    timeout: float | None


def closed_error() -> ValueError:
    return ValueError("the loader is closed. Make a new one, or call close() later.")


class BlockServer:
    """Serves blocks to iterators and callbacks, from any thread.

    Threads and workers live for as long as this object does, which they never refer
    to. Compiled functions do, and so keep them going.
    """

    def __init__(
        self, pool: Executor, plan: ReadPlan, order: Order, pace: Pace, counters: Counters
    ) -> None:
        self.counters = counters
        self._pool, self._order, self._pace = pool, order, pace
        self._plan = plan
        self._pid = os.getpid()
        self._skips = Skips(order, counters)
        self._ahead = ReadAhead(
            pool,
            functools.partial(_plan, plan, pace, counters),
            steps=pace.steps,
            depth=pace.depth,
            block_bytes=pace.steps * len(plan.rows) * plan.form.schema.row_bytes,
        )
        # At exit this must run before Grain's own finalizer, which has priority 20 and
        # would wait 25 s for each worker. `weakref.finalize` has no such order.
        self._finalize = multiprocessing.util.Finalize(self, pool.close, exitpriority=30)

    @property
    def closed(self) -> bool:
        return self._pool.closed

    def close(self) -> None:
        self._finalize()
        self._ahead.forget()
        self._plan.buffers.clear()

    def block(self, seed: int, step: int) -> Block:
        """For an iterator, a block with a good batch at `step`. It may start earlier.

        The caller reports, through `delivered`, which of its steps it has used.
        """
        return self._good_block(Purpose.STEPS, seed, step, Demand(take=True))

    def release(self, block: Block) -> None:
        """The iterator that got `block` will not touch it again."""
        self._ahead.release(block)

    def is_ready(self, seed: int, step: int) -> bool:
        """True if `block` would give this step at once, and without an error."""
        pending = self._ahead.peek((Purpose.STEPS, seed), step)
        return bool(pending and pending.done.is_set() and not pending.block.failure)

    def fetch(
        self, purpose: Purpose, positions: Sequence[tuple[int, int]], chains: int
    ) -> tuple[list[np.ndarray], list[int]]:
        """The blocks that start at each (seed, step), whatever was read before.

        It returns their leaves and masks on a new first axis, and where each one stops.
        """
        following = Stack(self._plan, len(positions), self._pace.steps)
        blocks = []
        for chain, (seed, step) in enumerate(positions):
            seat = functools.partial(following.seat, chain=chain) if len(positions) > 1 else None
            block = self._good_block(purpose, seed, step, Demand(chains, seat=seat))
            if block.start < step:
                block = self._shifted(block, purpose, seed, step, Demand(chains))
            self.delivered(block, step, block.stop)
            blocks.append(block)
        return stacked(blocks), [block.stop for block in blocks]

    def delivered(self, block: Block, start: int, stop: int) -> None:
        """Counts and reports the skipped records of these steps."""
        if failure := self._skips.note(block, start, stop):
            self._ahead.forget()
            raise failure.to_error()

    def _good_block(self, purpose: Purpose, seed: int, step: int, demand: Demand) -> Block:
        if not 0 <= step < MAX_STEPS:
            raise step_limit_error(step)
        started = time.perf_counter()
        block = self._read(purpose, seed, step, demand)
        self.counters.add_wait(started)
        if block.failure and step >= block.stop:
            self._start_afresh(block.failure, (purpose, seed))
            # After a seek past a fault, this step may well be good.
            if block.failure is RESTARTED or step > block.stop:
                return self._good_block(purpose, seed, step, demand)
            raise block.failure.to_error()
        return block

    def _start_afresh(self, failure: Failure, series: tuple[Purpose, int]) -> None:
        """Drops what was read ahead of a fault, which the user may now mend."""
        if failure.index is None and failure is not RESTARTED:
            self._ahead.forget()
            self._pool.recover()
        else:
            self._ahead.forget(series)

    def _read(self, purpose: Purpose, seed: int, step: int, demand: Demand) -> Block:
        if os.getpid() != self._pid:
            raise RuntimeError("the loader was made before a fork. Make one in each process.")
        if self.closed:
            raise closed_error()
        interrupts.check()
        end = order_for(purpose, self._order).end
        pending = self._ahead.claim((purpose, seed), step, end, demand)
        self._wait(pending, step)
        pending.block.stop = min(pending.block.stop, MAX_STEPS)
        return pending.block

    def _wait(self, pending: Pending, step: int) -> None:
        timeout = self._pace.timeout
        asked = started = time.monotonic()
        while not pending.done.is_set():
            self._pool.help()
            if pending.done.wait(_POLL_SECONDS if timeout is None else min(_POLL_SECONDS, timeout)):
                return
            if self.closed:
                raise closed_error()
            interrupts.check()
            now = time.monotonic()
            if self._pool.starting and now - asked < _STARTUP_SECONDS:
                started = now
            if timeout is not None and now - started > timeout:
                self._ahead.forget()
                self._pool.recover()
                raise TimeoutError(
                    f"the block of {self._pace.steps} batches for step {step} did not come "
                    f"within timeout={timeout:g} s. A read is stuck, or too slow: check the "
                    "source, raise timeout or lower cache_size."
                )

    def _shifted(
        self, block: Block, purpose: Purpose, seed: int, step: int, demand: Demand
    ) -> Block:
        """The rest of `block` from `step`, and the start of the block after it."""
        steps, offset = self._pace.steps, step - block.start
        after = block
        stop = block.stop
        if not block.failure and stop < order_for(purpose, self._order).end:
            following = self._read(purpose, seed, stop, demand)
            if following.start == stop < following.stop:
                after, stop = following, min(following.stop, step + steps)

        def join(first: np.ndarray, second: np.ndarray) -> np.ndarray:
            return np.concatenate([first[offset:], second[:offset]])

        leaves = [join(*pair) for pair in zip(block.leaves, after.leaves, strict=True)]
        skipped = block.skipped | after.skipped
        return Block(step, stop, leaves, join(block.mask, after.mask), skipped=skipped)


def _plan(
    plan: ReadPlan,
    pace: Pace,
    counters: Counters,
    purpose: Purpose,
    seed: int,
    step: int,
    seat: Seat | None,
) -> Pending:
    whole = Task(purpose, seed, step, 0, pace.steps * plan.slots_per_step)
    return Pending(whole, plan, pace.parts, counters.add_part, seat)
