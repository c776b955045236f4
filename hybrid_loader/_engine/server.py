"""The one door of the host layer: give me the batches at this seed and step."""

import functools
import itertools
import os
import time
import warnings
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from hybrid_loader._core import internals
from hybrid_loader._core.errors import Failure
from hybrid_loader._core.limits import MAX_STEPS, step_limit_error
from hybrid_loader._core.requests import BlockRequest, Position, Series
from hybrid_loader._engine import interrupts
from hybrid_loader._engine.executors.base import Executor
from hybrid_loader._engine.prefetch.joint import JointBlocks, join
from hybrid_loader._engine.prefetch.read_ahead import ReadAhead, Request
from hybrid_loader._engine.prefetch.sizes import ReadSizes
from hybrid_loader._engine.prefetch.span import Piece, Span
from hybrid_loader._engine.reading.indices import Locator
from hybrid_loader._engine.reading.plan import ReadPlan
from hybrid_loader._engine.skips import Skips
from hybrid_loader._engine.stats import Counters
from hybrid_loader._order.base import Order
from hybrid_loader._order.epochs import order_for

_POLL_SECONDS = 0.05
_STARTUP_SECONDS = 120.0

_servers: weakref.WeakSet["BlockServer"] = weakref.WeakSet()


def closed_error() -> ValueError:
    return ValueError("the loader is closed. Make a new one, or call close() later.")


class BlockServer:
    """Serves batches to iterators and blocks to callbacks, from any thread.

    Threads and workers live for as long as this object does, which they never refer
    to. Compiled functions do, and so keep them going.
    """

    def __init__(
        self,
        executor: Executor,
        plan: ReadPlan,
        order: Order,
        sizes: ReadSizes,
        counters: Counters,
        timeout: float | None,
        epoch_of: Callable[[int], int] | None,
    ) -> None:
        self.counters = counters
        self.lock = executor.lock
        """Guards every span."""
        self.closed = False
        self._forked = False
        """This is a child's copy, whose locks may be held for good."""
        self._executor, self._plan, self._order, self._timeout = executor, plan, order, timeout
        self._skips = Skips(order, counters)
        self._warned: set[str] = set()
        locator = Locator(order, plan, epoch_of)
        make_span = functools.partial(Span, plan=plan, locator=locator, lock=self.lock)
        self._ahead = ReadAhead(executor, sizes, make_span)
        self._finalize = internals.finalizer(self, executor.close)
        _servers.add(self)
        executor.start()

    def check_open(self) -> None:
        if self._forked:
            raise RuntimeError("the loader was made before a fork. Make one in each process.")
        if self._executor.closed:
            raise closed_error()

    def close(self) -> None:
        self.closed = True
        if not self._forked:
            self._finalize()
            with self.lock:
                self._ahead.forget()
            self._plan.buffers.clear()

    def span(self, series: Series, step: int, held: Span | None) -> Span:
        """For an iterator, a span in which `step` is whole: if it can be, the one it holds.

        The caller reports, through `delivered`, which of its steps it has used.
        """
        started = time.perf_counter()
        span = self._good_span(Request(series, step, MAX_STEPS), step, step + 1, held)
        self.counters.add_wait(started, new_block=span is not held)
        return span

    def is_ready(self, series: Series, step: int) -> bool:
        """True if `span` would give this step at once, and without an error."""
        with self.lock:
            span = self._ahead.find(series, step)
            return bool(span and span.given <= step < span.ready)

    def steps_left(self, series: Series, step: int, most: int) -> int:
        """How many steps a stream has from this one on, as far as `most`."""
        request, reached, stop = (
            Request(series, step, MAX_STEPS, range(MAX_STEPS)),
            step,
            step + most,
        )
        while reached < stop:
            span = self._good_span(request, reached, stop)
            if span.end is not None and span.end <= min(stop, span.ready):
                return max(0, span.end - step)
            reached = span.ready
        return most

    def abandon(self, span: Span) -> None:
        """The iterator that held this span wants neither the rest of it nor what follows."""
        if not self._forked:
            with self.lock:
                self._ahead.abandon(span)

    def fetch(
        self, block: BlockRequest, positions: Sequence[Position]
    ) -> tuple[list[np.ndarray], list[int]]:
        """The block at each position, whatever was read before.

        It returns their leaves and masks on a new first axis, and where each one stops.
        """
        end, blocks = order_for(block.purpose, self._order).end, {}
        joint = JointBlocks(self._plan, len(positions))
        # In the order of their steps, so that a stream passes each place once.
        for chain in sorted(range(len(positions)), key=lambda chain: positions[chain].step):
            seed, step, origin, taken = positions[chain]
            place = functools.partial(joint.place, chain=chain) if len(positions) > 1 else None
            run = range(step - taken, step - taken + block.run)
            request = Request(
                Series(block.purpose, seed, origin), step, end, run, block.chains, place
            )
            blocks[chain] = self._block(request, block)
        in_order = [blocks[chain] for chain in range(len(positions))]
        for piece in itertools.chain.from_iterable(in_order):
            self.delivered(*piece)
        return join(in_order, block.steps, self._plan), [pieces[-1].stop for pieces in in_order]

    def delivered(self, span: Span, start: int, stop: int) -> None:
        """Counts and reports the skipped records of these steps, and gives any warnings."""
        if span.notices:
            with self.lock:
                new = sorted(span.notices - self._warned)
                self._warned.update(new)
            for message in new:
                warnings.warn(message, stacklevel=2)
        if failure := self._skips.note(span, start, stop):
            with self.lock:
                self._ahead.forget()
            raise failure.to_error()

    def _block(self, request: Request, block: BlockRequest) -> list[Piece]:
        """The block's steps, up to the first that fails, unless that one is needed."""
        started, step = time.perf_counter(), request.step
        stop = min(step + block.steps // block.needed * block.needed, request.end)
        least = step + (1 if block.may_be_short else block.needed)
        pieces: list[Piece] = []
        interrupts.check()
        while step < max(least, stop):
            span = (self._good_span if step < least else self._span_of)(request, step, stop)
            if span.ready <= step:
                break
            pieces.append(Piece(span, step, step := min(stop, span.ready)))
        self.counters.add_wait(started, new_block=True)
        stop = self._skips.cache_stop(pieces, block.needed)
        return [x._replace(stop=min(x.stop, stop)) for x in pieces if x.start < stop]

    def _good_span(self, request: Request, step: int, stop: int, held: Span | None = None) -> Span:
        if not 0 <= step < MAX_STEPS:
            raise step_limit_error(step)
        span = self._span_of(request, step, stop, held)
        if span.ready <= step and span.failure:
            self._start_afresh(span.failure, request.series)
            raise span.failure.to_error()
        return span

    def _span_of(self, request: Request, step: int, stop: int, held: Span | None = None) -> Span:
        """A span in which `step` is whole or has failed, once it is as near `stop` as it gets."""
        while True:
            self.check_open()
            with self.lock:
                is_held = held and held.series == request.series and held.given <= step < held.stop
                if held and is_held and step <= held.ready:
                    span = held
                    self._executor.submit(span, first=True)
                else:
                    span = self._ahead.claim(request, step)
                span.lent |= request.run is not None
                span.awaited.append(stop)
            try:
                self._wait(span, step, stop, is_refill=request.run is not None)
            finally:
                with self.lock:
                    span.awaited.remove(stop)
            # Else it was cancelled, or failed before this step, which may well be good.
            if span.given <= step < span.ready or (span.failure and step == span.stop):
                return span
            held = None

    def _wait(self, span: Span, step: int, stop: int, is_refill: bool) -> None:
        def is_over() -> bool:
            return span.ready >= stop or span.finished

        timeout, executor = self._timeout, self._executor
        asked = started = time.monotonic()
        while not is_over():
            if executor.help(span):
                continue
            with self.lock:
                if executor.progress.wait_for(is_over, min(_POLL_SECONDS, timeout or 1)):
                    return
            self.check_open()
            if is_refill:
                interrupts.check()
            now = time.monotonic()
            if executor.starting and now - asked < _STARTUP_SECONDS:
                started = now
            if timeout is not None and now - started > timeout:
                self._start_afresh(None, span.series)
                raise TimeoutError(
                    f"the {'block' if is_refill else 'batch'} for step {step} did not come within "
                    f"timeout={timeout:g} s. A read is stuck, or too slow: check the source, or "
                    f"raise timeout{', or lower cache_size' * is_refill}."
                )

    def _start_afresh(self, failure: Failure | None, series: Series) -> None:
        """Drops what was read ahead of a fault, which the user may now mend."""
        is_record = failure is not None and failure.index is not None
        with self.lock:
            self._ahead.forget(series if is_record else None)
        if not is_record:
            self._executor.recover()


def _mark_forked() -> None:
    for server in _servers:
        server.closed = server._forked = True


os.register_at_fork(after_in_child=_mark_forked)
