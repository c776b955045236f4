"""What read-ahead asks of the threads or workers that read for it."""

import abc
import collections
import contextlib
import threading
import time
from collections.abc import Callable

import numpy as np

from hybrid_loader._core import notices
from hybrid_loader._core.errors import Failure, pass_on_interrupt
from hybrid_loader._engine.prefetch.sizes import TEXT_LIMIT, ReadSizes
from hybrid_loader._engine.prefetch.span import Span
from hybrid_loader._engine.reading.stream import StreamReader
from hybrid_loader._engine.reading.task import Indices, Part, Reader, Task
from hybrid_loader._engine.stats import Counters
from hybrid_loader._transforms.host import jax_on_cpu

CLOSE_SECONDS = 1.0
"""How long `close` waits for a read that may be stuck."""


def run_task(
    reader: Reader,
    task: Task,
    prepare: Callable[[], tuple[Indices, list[np.ndarray]]],
    deliver: Callable[[Part], None],
) -> None:
    """Delivers each part with its time. The last reports even what no record explains."""
    started, cpu_started = time.perf_counter(), time.thread_time()
    try:
        parts = reader.read(task, *prepare())
        with notices.collected() as messages, jax_on_cpu(), contextlib.closing(parts):
            for part in parts:
                now, cpu_now = time.perf_counter(), time.thread_time()
                part.seconds, part.cpu_seconds = now - started, cpu_now - cpu_started
                started, cpu_started = now, cpu_now
                part.notices = frozenset(messages)
                deliver(part)
    except BaseException as error:
        pass_on_interrupt(error)
        deliver(Part(task.first, task.first, Failure.of_loader(error)))


class Executor(abc.ABC):
    """Reads spans in the order given, except that one that is waited for goes first.

    One lock guards it, its spans and the read-ahead. It is reentrant, since the garbage
    collector may call `close` anywhere.
    """

    def __init__(
        self, sizes: ReadSizes, counters: Counters, stream: StreamReader | None = None
    ) -> None:
        """Tasks get their elements from `stream` one at a time, and then run side by side."""
        self._sizes, self._counters, self._stream = sizes, counters, stream
        self._stream_is_busy = False
        self.lock = threading.RLock()
        self.progress = threading.Condition(self.lock)
        """Wakes those who wait for a span."""
        self.closed = False
        self._queue: collections.OrderedDict[Span, None] = collections.OrderedDict()
        self._running: dict[Task, Span] = {}

    def submit(self, span: Span, *, first: bool = False) -> None:
        """Needs the lock."""
        if span.uncut and not self.closed:
            self._queue[span] = None
            self._queue.move_to_end(span, last=not first)
            self._wake()

    def withdraw(self, span: Span) -> None:
        """Cuts no more tasks from it, until it is submitted again. Needs the lock."""
        if not span.awaited:
            self._queue.pop(span, None)

    def abort(self, span: Span, failure: Failure | None = None) -> None:
        with self.lock:
            if not span.finished:
                span.abort(failure)
                self._queue.pop(span, None)
                self.progress.notify_all()
                self._wake()

    @property
    def starting(self) -> bool:
        """True while it cannot read yet, which `timeout` should not count."""
        return False

    def start(self) -> None:  # noqa: B027
        """Gets ready to read, if that takes time."""

    def help(self, span: Span) -> bool:
        """Lends it the thread that is about to wait for a span. True if that was of use."""
        return False

    def recover(self) -> None:  # noqa: B027
        """Called once a fault or a timeout has reached the user, who may ask again."""

    def stop(self) -> None:
        """Has every read end at its next record, for good, and does not wait."""
        with self.lock:
            self.closed = True
            self._abort_all(None)
            self._wake()

    @abc.abstractmethod
    def close(self) -> None:
        """Stops, and returns promptly even if a read is stuck."""

    @abc.abstractmethod
    def _wake(self) -> None:
        """Says that there may be work to start or to stop. Needs the lock."""

    def _abort_all(self, failure: Failure | None) -> None:
        for span in [*self._queue, *self._running.values()]:
            span.abort(failure)
        self._queue.clear()
        self.progress.notify_all()

    def _next_span(self) -> Span | None:
        while self._queue and not self._stream_is_busy:
            span = next(iter(self._queue))
            if span.uncut:
                return span
            self._queue.pop(span, None)
        return None

    def _cut(self, span: Span, readers: int = 1) -> Task:
        slots = readers * self._sizes.task_slots(span)
        if self._stream and span.by_batch:  # A whole batch must not wait for the next to come.
            slots = self._sizes.slots_per_step
        task = span.cut(slots, self._sizes.is_concurrent)
        self._running[task], self._stream_is_busy = span, self._stream is not None
        if not span.uncut:
            self._queue.pop(span, None)
        return task

    def _take_excerpt(self, span: Span, task: Task) -> None:
        """For a task that was just cut."""
        if self._stream is None:
            return
        try:
            with jax_on_cpu():
                self._deliver(span, self._stream.take_excerpt(task))
        finally:
            with self.lock:
                self._stream_is_busy, is_closed = False, self.closed
                with contextlib.suppress(RuntimeError):  # The system has no thread to spare.
                    self._wake()
            if is_closed:
                self._stream.close()

    def _run(self, reader: Reader, span: Span, task: Task) -> None:
        """Runs a task that was cut, in this thread."""
        try:
            self._take_excerpt(span, task)
            run_task(
                reader,
                task,
                lambda: span.prepare(task.first, task.last),
                lambda part: self._deliver(span, part),
            )
        except BaseException as error:
            self.abort(span, Failure.of_loader(error) if isinstance(error, Exception) else None)
            pass_on_interrupt(error)
        finally:
            with self.lock:
                del self._running[task]

    def _deliver(self, span: Span, part: Part) -> None:
        with self.lock:
            span.add(part)
            self._counters.add_part(part)
            self._sizes.observe(part)
            if span.text_bytes > TEXT_LIMIT and not self._sizes.reads_once:
                span.shorten(max(span.ready, span.start + 1))
            if span.awaited and (span.ready >= min(span.awaited) or span.finished):
                self.progress.notify_all()
