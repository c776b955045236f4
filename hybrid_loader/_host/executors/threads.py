"""Reading in this process: on threads of its own, or in the caller's."""

import threading
import time

from hybrid_loader._host.executors.base import Executor, run
from hybrid_loader._host.reading.indexed import Reader

_IDLE_SECONDS = 1.0
_CLOSE_SECONDS = 1.0


class ThreadExecutor(Executor):
    """Up to `size` daemon threads, which end when they have been idle for a while.

    Grain's `ReadOptions` threads will not do here. Python joins them at exit, so one
    stuck read would keep the process alive for good.
    """

    def __init__(self, reader: Reader, size: int) -> None:
        super().__init__()
        self._reader = reader
        self._size = size
        self._threads: set[threading.Thread] = set()
        self._busy = 0

    def _dispatch(self) -> None:
        self._lock.notify(len(self._queue))
        while len(self._threads) < min(self._size, self._busy + len(self._queue)):
            thread = threading.Thread(target=self._serve, name="hybrid-loader-read", daemon=True)
            thread.start()
            self._threads.add(thread)

    def _serve(self) -> None:
        while self._serve_one():
            pass

    def _serve_one(self) -> bool:
        with self._lock:
            self._lock.wait_for(lambda: self._queue or self.closed, _IDLE_SECONDS)
            if self.closed or not self._queue:
                self._threads.remove(threading.current_thread())
                job = None
                last = self.closed and not self._threads
            else:
                job = self._queue.popleft()
                self._busy += 1
        if job is None:
            if last:
                self._reader.close()
            return False
        part = run(self._reader, job.task)
        with self._lock:
            self._busy -= 1
        job.deliver(job.task, part, False)
        return True

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._queue.clear()
            self._lock.notify_all()
            threads = list(self._threads)
        if not threads:
            self._reader.close()
        deadline = time.monotonic() + _CLOSE_SECONDS
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))


class CallerExecutor(Executor):
    """No threads: whoever waits for a block reads it, one caller at a time."""

    def __init__(self, reader: Reader) -> None:
        super().__init__()
        self._reader = reader
        self._reading = threading.Lock()

    def _dispatch(self) -> None:
        pass

    def help(self) -> None:
        with self._reading:
            with self._lock:
                if not self._queue:
                    return
                job = self._queue.popleft()
            try:
                part = run(self._reader, job.task)
            except BaseException:
                self.submit([job])  # Ctrl-C: the block is still to be read.
                raise
            job.deliver(job.task, part, False)

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._queue.clear()
        if self._reading.acquire(blocking=False):
            try:
                self._reader.close()
            finally:
                self._reading.release()
