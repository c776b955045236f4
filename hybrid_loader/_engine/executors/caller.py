"""Reading with no threads."""

import threading

from hybrid_loader._engine.executors.base import Executor
from hybrid_loader._engine.prefetch.sizes import ReadSizes
from hybrid_loader._engine.prefetch.span import Span
from hybrid_loader._engine.reading.task import Reader
from hybrid_loader._engine.stats import Counters


class CallerExecutor(Executor):
    """Whoever waits for a span reads it, one caller at a time."""

    def __init__(self, reader: Reader, sizes: ReadSizes, counters: Counters) -> None:
        super().__init__(sizes, counters)
        self._reader = reader
        self._reading = threading.Lock()

    def help(self, span: Span) -> bool:
        with self._reading:
            try:
                with self.lock:
                    if not span.uncut or span.ready >= min(span.awaited):
                        return False
                    task = self._cut(span)
                self._run(self._reader, span, task)
            except KeyboardInterrupt:
                self.abort(span)  # What was cut would never be delivered.
                raise
            if self.closed:
                self._reader.close()
            return True

    def close(self) -> None:
        self.stop()
        if self._reading.acquire(blocking=False):
            try:
                self._reader.close()
            finally:
                self._reading.release()

    def _wake(self) -> None:
        pass
