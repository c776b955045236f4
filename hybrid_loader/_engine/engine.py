"""The engine's entry point, where callers ask for the batches at a seed and a step."""

import collections
import contextlib
import functools
import os
import time
import warnings
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from hybrid_loader._core import internals
from hybrid_loader._core.limits import MAX_STEPS, step_limit_error
from hybrid_loader._core.requests import BlockRequest, BlockStart, Series
from hybrid_loader._engine import interrupts
from hybrid_loader._engine.cursor import Cursor, CursorContext
from hybrid_loader._engine.cursors import Cursors
from hybrid_loader._engine.executors import Executor
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.repeats import RowRepeats
from hybrid_loader._engine.results import Result, as_blocks
from hybrid_loader._engine.sizes import Request, TaskSizes
from hybrid_loader._engine.skips import Skips
from hybrid_loader._engine.stats import Counters
from hybrid_loader._engine.tasks import Job, Task
from hybrid_loader._order.base import Order
from hybrid_loader._order.epochs import order_for

_POLL_SECONDS = 0.005
"""How often a waiting thread looks for partial results. A finished job wakes it at once.

Waking it for every batch would pass the GIL back and forth, which costs more than a fast read.
"""
_STARTUP_SECONDS = 120.0
"""How long workers may take to start before the time begins to count towards `timeout`."""
_engines: weakref.WeakSet["Engine"] = weakref.WeakSet()


def closed_error() -> ValueError:
    return ValueError("the loader is closed. Make a new one, or call close() later.")


class Engine:
    """Gives batches to iterators and blocks to compiled loops. Any thread may call it.

    The reading threads and workers stop when this object is freed, so they must never refer to it.
    Compiled functions do refer to it, which keeps the threads and workers alive for them.
    """

    def __init__(
        self,
        executor: Executor,
        plan: ReadPlan,
        order: Order,
        sizes: TaskSizes,
        counters: Counters,
        timeout: float | None,
    ) -> None:
        self.counters = counters
        self.closed = False
        self._forked = False
        """True in a forked child, where the inherited locks may never be released."""
        self._executor, self._plan, self._order = executor, plan, order
        self._sizes, self._timeout = sizes, timeout
        submit = functools.partial(_submit, executor, counters)
        self._context = CursorContext(plan, sizes, RowRepeats(order, plan), submit)
        self._cursors = Cursors(sizes.most_cursors())
        self._skips = Skips(order, counters)
        self._warned: set[str] = set()
        self._finalize = internals.finalizer(self, executor.close)
        _engines.add(self)

    def check_open(self) -> None:
        if self._forked:
            raise RuntimeError("the loader was made before a fork. Make one in each process.")
        if self.closed or self._executor.closed:
            raise closed_error()

    def close(self) -> None:
        self.closed = True
        if not self._forked:
            self._finalize()
            self._cursors.cancel()
            self._plan.buffers.clear()

    def take(
        self, series: Series, step: int, stop: int, owner: object, by_step: bool
    ) -> collections.deque[Result] | None:
        """Waits for `step`, and returns up to one block of ready steps, or None if a stream ended.

        The iterator pops each result from the left when it needs it, calls `report`, and then owns
        it. Until then, a request from any thread may take the result back, so that it is not read
        again. With `by_step`, each result has one step.
        """
        request = Request(series, step, step + 1, self._read_ahead_end(step + 1))
        with self._cursor(request, owner) as cursor:
            self._wait(cursor, request, step + 1)
            return cursor.take(step, min(stop, step + self._sizes.block(request)), by_step) or None

    def lend(
        self, series: Series, step: int, needed: int, stop: int, owner: object
    ) -> list[Result]:
        """Waits for the steps before `needed`, and adds any before `stop` that are ready too.

        Unlike those of `take`, the results are read-only.
        """
        request = Request(series, step, needed, self._read_ahead_end(needed))
        with self._cursor(request, owner) as cursor:
            self._wait(cursor, request, needed)
            cursor.collect()
            results = cursor.lend(step, stop)
            cursor.expected = needed
            return results

    def release(self, owner: object) -> None:
        """Cancels the read-ahead of an iterator that has moved to another step or has closed."""
        if not self._forked:
            self._cursors.cancel(owner)

    def fetch(
        self, block: BlockRequest, starts: Sequence[BlockStart]
    ) -> tuple[list[np.ndarray], list[int]]:
        """Reads one block from each of `starts`. Under `vmap` there is one for each chain.

        It returns the leaves and the mask, as [blocks, steps, ...], and for each block the first
        step that it lacks. A block ends early at a step that fails. If that step is among the first
        `block.needed`, its error is raised instead, unless `block.may_be_short` and the block has
        an earlier step.
        """
        interrupts.check()
        end = order_for(block.purpose, self._order).end
        requests = []
        for seed, step, origin, taken in starts:
            # The loop takes `needed` steps at a time, so it could not use a remainder.
            stop = min(step + block.steps // block.needed * block.needed, end)
            run = range(step - taken, step - taken + block.run)
            series = Series(block.purpose, seed, origin)
            read_ahead_end = min(end, self._read_ahead_end(max(stop, run.stop)))
            requests.append(Request(series, step, stop, read_ahead_end, run, block.chains))

        with contextlib.ExitStack() as stack:
            # Submit every chain's block before any chain reads ahead. Do so in step order, so that
            # a stream has to be read only once.
            in_order = sorted(dict.fromkeys(requests), key=lambda request: request.step)
            cursors = {x: stack.enter_context(self._cursor(x)) for x in in_order}
            blocks = {x: self._wait_for_block(cursors[x], x, block) for x in in_order}
        chains = [blocks[request][0] for request in requests]
        for results in chains:
            for result in results:
                self.report(result)
        return as_blocks(self._plan, chains, block.steps), [blocks[x][1] for x in requests]

    def steps_left(self, series: Series, step: int, most: int) -> int:
        """How many steps a stream has from this step on, counting no further than `most`."""
        request = Request(series, step, step + most, MAX_STEPS, range(MAX_STEPS))
        with self._cursor(request) as cursor:
            self._wait(cursor, request, request.stop)
            return max(0, min(most, cursor.ready - step))

    def report(self, result: Result) -> None:
        """Counts the skipped records of a result being handed out, and emits its warnings."""
        for message in sorted(result.notices - self._warned) if result.notices else ():
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)
        if failure := self._skips.note(result):
            self._cursors.cancel()
            raise failure.to_error()

    def _read_ahead_end(self, stop: int) -> int:
        """The step at which read-ahead ends, for a loop that needs the steps before `stop`.

        It reads at most to the end of the next epoch, so that a change to the user's arrays soon
        shows in the batches.
        """
        length = self._order.steps_per_epoch
        return min(MAX_STEPS, ((stop - 1) // length + 2) * length if length else MAX_STEPS)

    def _wait_for_block(
        self, cursor: Cursor, request: Request, block: BlockRequest
    ) -> tuple[list[Result], int]:
        """Waits for one chain's block. Returns its results, and the first step that it lacks."""
        self._wait(cursor, request, request.step + (1 if block.may_be_short else block.needed))
        results = cursor.lend(request.step, request.stop)
        # Past the end of a stream, the block is still complete: the rest of it is padding.
        has_ended = cursor.stop and not cursor.stop.failure
        stop = request.stop if has_ended else min(request.stop, cursor.ready)
        cursor.expected = stop = self._skips.block_stop(results, stop, block.needed)
        return [x.cut(request.step, stop) for x in results if x.steps.start < stop], stop

    @contextlib.contextmanager
    def _cursor(self, request: Request, owner: object = None) -> Iterator[Cursor]:
        """Gives this thread sole use of a cursor that has planned the request's steps.

        After an error the cursor is discarded, so that asking again reads the records again.
        """
        self.check_open()
        step = request.step
        if not 0 <= step < MAX_STEPS:
            raise step_limit_error(step)
        cursor = self._cursors.take_out(request.series, step, request.chains)
        if cursor and step > cursor.ready:
            cursor.collect()
        if not cursor or step > cursor.ready:
            if cursor:
                cursor.cancel()  # A seek does not wait for the steps before it.
            cursor = Cursor(request.series, step, self._context)
        try:
            cursor.owner = owner
            cursor.drop_before(step)
            cursor.plan_tasks(request, request.stop)
            yield cursor
        except BaseException:
            cursor.cancel()
            raise
        if not self.closed:
            self._cursors.put_back(cursor)

    def _wait(self, cursor: Cursor, request: Request, needed: int) -> None:
        """Waits until the request's steps are ready, a step has failed, or the stream has ended.

        It raises the failure if that step is before `needed`.
        """
        asked = started = time.perf_counter()
        while True:
            job = cursor.collect() if cursor.ready < request.stop else None
            cursor.plan_tasks(request, request.stop + self._sizes.steps_ahead(request))
            if cursor.ready >= request.stop or cursor.stop:
                break
            self.check_open()
            self._executor.check()
            if job and job.advance:
                job.advance()
                continue
            if job is None or job.done.wait(_POLL_SECONDS):
                continue
            if request.run:
                interrupts.check()
            now = time.perf_counter()
            if self._executor.starting and now - asked < _STARTUP_SECONDS:
                started = now
            if self._timeout is not None and now - started > self._timeout:
                self._executor.restart()
                raise _timeout_error(request, self._timeout)
        self.counters.add_wait(asked)
        if cursor.ready < needed and cursor.stop and cursor.stop.failure:
            raise cursor.stop.failure.to_error()


def _submit(executor: Executor, counters: Counters, task: Task) -> Job:
    executor.submit(job := Job(task, counters.add_cost))
    return job


def _timeout_error(request: Request, timeout: float) -> TimeoutError:
    what, remedy = ("block", ", or lower cache_size") if request.run else ("batch", "")
    return TimeoutError(
        f"the {what} for step {request.step} did not arrive within timeout={timeout:g} s. A read "
        f"is stuck or too slow: check the source, or raise timeout{remedy}."
    )


def _mark_forked() -> None:
    for engine in _engines:
        engine.closed = engine._forked = True


os.register_at_fork(after_in_child=_mark_forked)
