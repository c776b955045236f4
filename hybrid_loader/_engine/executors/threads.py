"""Reading on threads of this process."""

import contextlib
import threading
import time

from hybrid_loader._core import daemons
from hybrid_loader._engine.executors.base import CLOSE_SECONDS, Executor
from hybrid_loader._engine.prefetch.sizes import ReadSizes
from hybrid_loader._engine.prefetch.span import Span
from hybrid_loader._engine.reading.stream import StreamReader
from hybrid_loader._engine.reading.task import Part, Reader
from hybrid_loader._engine.stats import Counters

_IDLE_SECONDS = 1.0
_QUICK_SECONDS = 0.001
_PAUSE_SECONDS = 0.005


class ThreadExecutor(Executor):
    """A thread for each lane, as needed. Each ends when it has been idle for a while."""

    def __init__(self, reader: Reader, sizes: ReadSizes, counters: Counters) -> None:
        is_shared = isinstance(reader, StreamReader) and sizes.lanes > 1
        super().__init__(sizes, counters, reader if is_shared else None)  # type: ignore[arg-type]
        self._reader = reader
        self._work = threading.Condition(self.lock)
        self._threads: set[threading.Thread] = set()
        self._span_finished = threading.Condition(self.lock)
        self._is_quick = False

    def help(self, span: Span) -> bool:
        """An iterator that has caught up with quick reads lets several batches gather.

        To wake it for each would hand the GIL to and fro, at more than the price of the read.
        """
        if self._is_quick and span.by_batch and span.given > span.start:
            with self.lock:
                self._span_finished.wait_for(lambda: span.finished, _PAUSE_SECONDS)
        return False

    def close(self) -> None:
        self.stop()
        with self.lock:
            threads = list(self._threads)
        if not threads:
            self._reader.close()
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _deliver(self, span: Span, part: Part) -> None:
        with self.lock:
            super()._deliver(span, part)
            self._is_quick = part.seconds < _QUICK_SECONDS
            if span.finished:
                self._span_finished.notify_all()

    def _wake(self) -> None:
        """Wakes one thread, which wakes the next if it leaves work over."""
        if self.closed:
            self._work.notify_all()
        elif len(self._threads) > len(self._running):
            self._work.notify(bool(self._queue))
        elif self._queue and len(self._threads) < self._sizes.lanes:
            self._threads.add(daemons.start("read", self._serve, self.stop))

    def _serve(self) -> None:
        with self.lock:  # Ctrl-C may have come between this thread's start and its count.
            if len(self._threads - {threading.current_thread()}) >= self._sizes.lanes:
                return
            self._threads.add(threading.current_thread())
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        with self.lock:
            self._work.wait_for(lambda: self._next_span() or self.closed, _IDLE_SECONDS)
            if span := self._next_span():
                task = self._cut(span)
                with contextlib.suppress(RuntimeError):  # The system has no thread to spare.
                    self._wake()
            else:
                self._threads.remove(threading.current_thread())
                last = self.closed and not self._threads
        if span:
            self._run(self._reader, span, task)
        elif last:
            self._reader.close()
        return bool(span)
