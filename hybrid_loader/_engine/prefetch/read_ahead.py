"""Guessing which steps come next, keeping a bounded number, and dropping wrong guesses."""

import bisect
import collections
from collections.abc import Callable
from typing import NamedTuple

from hybrid_loader._core.requests import Series
from hybrid_loader._engine.executors.base import Executor
from hybrid_loader._engine.prefetch.sizes import ReadSizes
from hybrid_loader._engine.prefetch.span import Span

_KEPT_READERS = 4
"""For so many states, spans that are read stay before any has shown that it comes back."""
_BUDGET_BYTES = 2**30
_DROPS_REMEMBERED = 4096


class Request(NamedTuple):
    series: Series
    step: int
    end: int
    """The first step that the series lacks."""
    run: range | None = None
    """The steps of the loop that takes blocks. None for an iterator, which takes batches."""
    chains: int = 1
    """How many chains run beside each other."""
    place: Callable[[Span], None] | None = None
    """Gives its arrays to the last span that this request adds to the read-ahead."""


class ReadAhead:
    """Spans by series and step. Every method needs the executor's lock.

    It keeps no cursor, and so cannot tell a seek from a second state. It takes it for a seek,
    and stops what it was reading elsewhere. Each time that proves wrong, it reads ahead for
    one more state.
    """

    def __init__(
        self, executor: Executor, sizes: ReadSizes, make: Callable[[Series, int, int], Span]
    ) -> None:
        self._executor, self._sizes, self._make = executor, sizes, make
        self._readers = 1
        self._series: dict[Series, list[Span]] = {}
        """Sorted by step, with no overlap."""
        self._kept: collections.OrderedDict[Span, None] = collections.OrderedDict()
        self._current: collections.OrderedDict[Span, None] = collections.OrderedDict()
        """The most recently needed of `_kept`. Only these go on being read."""
        self._dropped: collections.OrderedDict[tuple[Series, int], None] = collections.OrderedDict()
        self._came_back = False

    def claim(self, request: Request, step: int) -> Span:
        """The span of one of the request's steps, with those after it started."""
        steps = self._sizes.span_steps()
        depth = self._sizes.depth(steps)
        most = max(depth + 1, _BUDGET_BYTES // (steps * self._sizes.real_step_bytes))
        self._came_back = False
        if self._sizes.reads_once:  # A guess in another pass would take the iterator away.
            for other in [x for x in self._kept if x.series != request.series and not x.awaited]:
                self._cancel(other)

        span = last = self._span_for(request, step, steps)
        span.wanted = True
        self._touch(span, request)
        self._executor.submit(span, first=True)
        if step == request.step:
            self._drop_before(span)
        # Many chains keep the executor busy among themselves.
        ahead = 0 if 2 * request.chains > max(most, 2) else -(-depth // request.chains)
        for number in range(1, ahead + 1):
            if last.failure or last.stop >= request.end:
                break
            found = self.find(request.series, last.stop)
            last = found or self._start(request, last.stop, steps)
            if request.place and number == ahead and not found:
                request.place(last)
            self._touch(last, request)

        self._readers = max(self._readers + self._came_back, request.chains)
        self._trim(self._readers * (depth + 1), most, depth)
        return span

    def find(self, series: Series, step: int) -> Span | None:
        """The span that has this step, or the failure that stands for it."""
        spans = self._series.get(series, [])
        after = bisect.bisect(spans, step, key=_start_of)
        span = spans[after - 1] if after else None
        return span if span and step < span.stop + bool(span.failure) else None

    def abandon(self, span: Span) -> None:
        """Its iterator has gone elsewhere, so reading stops there and after it."""
        following: Span | None = span
        while following and not following.awaited:
            stop = following.stop + bool(following.failure)
            self._cancel(following)
            following = self.find(span.series, stop)
            following = None if following and following.wanted else following

    def forget(self, series: Series | None = None) -> None:
        """Drops the spans of one series or of all, so that they are read anew."""
        for span in [span for span in self._kept if series in (None, span.series)]:
            self._executor.abort(span)
            self._drop(span)

    def _span_for(self, request: Request, step: int, steps: int) -> Span:
        span = self.find(request.series, step)
        if span and step < span.given:
            self._drop(span)  # The iterator that has written to it goes on with it alone.
            return self._start(request, step, min(steps, span.stop - step) or 1)
        if span and step * self._sizes.slots_per_step > span.next_slot:
            span.shorten(step)  # A seek does not wait for the steps before it.
            span = None
        return span or self._start(request, step, steps)

    def _start(self, request: Request, start: int, steps: int) -> Span:
        stop = start + steps
        if run := request.run:
            # A block that lies in one span needs no copy. Each run starts its blocks anew.
            extra = (stop - run.start) % len(run) % self._sizes.cache_size
            stop -= extra if extra < steps else 0
        spans = self._series.setdefault(request.series, [])
        after = bisect.bisect(spans, start, key=_start_of)
        stop = min(stop, request.end, *map(_start_of, spans[after : after + 1]))
        span = self._make(request.series, start, stop)
        spans.insert(after, span)
        self._kept[span] = None
        self._came_back |= self._dropped.pop((request.series, start), False) is None
        self._executor.submit(span)
        return span

    def _touch(self, span: Span, request: Request) -> None:
        span.by_batch |= request.run is None
        self._kept.move_to_end(span)
        self._current[span] = None
        self._current.move_to_end(span)

    def _drop_before(self, span: Span) -> None:
        """The span itself stays, for the start of the next epoch or a replay."""
        while (before := self.find(span.series, span.start - 1)) and before.wanted:
            if not before.finished:
                return
            self._drop(span := before)

    def _trim(self, current: int, most: int, depth: int) -> None:
        while len(self._current) > current:
            span, _ = self._current.popitem(last=False)
            if not span.finished and not span.awaited:
                self._cancel(span)
                self._remember(span.series, span.stop)
        while len(self._kept) > min(most, max(_KEPT_READERS * (depth + 1), current + depth + 1)):
            span = next(iter(self._kept))
            self._drop(span)
            if not span.wanted:
                self._executor.abort(span)
                self._remember(span.series, span.start)

    def _cancel(self, span: Span) -> None:
        self._executor.abort(span)
        if span.stop == span.start and not span.failure:
            self._drop(span)

    def _remember(self, series: Series, step: int) -> None:
        self._dropped[series, step] = None
        if len(self._dropped) > _DROPS_REMEMBERED:
            self._dropped.popitem(last=False)

    def _drop(self, span: Span) -> None:
        self._executor.withdraw(span)
        self._current.pop(span, None)
        if self._kept.pop(span, False) is None:
            self._series[span.series].remove(span)
            if not self._series[span.series]:
                del self._series[span.series]


def _start_of(span: Span) -> int:
    return span.start
