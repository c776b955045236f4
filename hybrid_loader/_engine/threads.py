"""Threads that work through jobs in order."""

import collections
import threading
import time
from collections.abc import Callable

from hybrid_loader._core import daemons
from hybrid_loader._engine.tasks import Job

CLOSE_SECONDS = 1.0
"""How long `close` waits for a read that may be stuck."""
_IDLE_SECONDS = 1.0


class Threads:
    """A pool of up to `size` threads, which start on demand and end when they are idle.

    `ThreadPoolExecutor` is not used because Python joins its threads at exit, so a stuck read would
    keep the process alive.
    """

    def __init__(self, size: int, after_close: Callable[[], None]) -> None:
        """`after_close` is called once the last job has ended."""
        self._size, self._after_close = size, after_close
        # Its lock is reentrant, since the garbage collector may close a loader at any point.
        self._changed = threading.Condition()
        self._waiting: collections.deque[tuple[Job, Callable[[], None]]] = collections.deque()
        self._running: dict[threading.Thread, Job | None] = {}
        """Each live thread, and its job if it has one."""
        self._idle = 0
        self.closed = False

    def submit(self, job: Job, run: Callable[[], None]) -> None:
        with self._changed:
            if self.closed:
                return job.finish()
            self._waiting.append((job, run))
            self._changed.notify()
            if len(self._waiting) > self._idle and len(self._running) < self._size:
                try:
                    self._running.setdefault(daemons.start("read", self._serve, self.stop))
                except RuntimeError:  # The system cannot start another thread.
                    if not self._running:
                        raise

    def stop(self) -> None:
        """Tells every job to stop at its next record, without waiting for it."""
        with self._changed:
            self.closed = True
            for job in filter(None, self._running.values()):
                job.cancelled = True
            while self._waiting:
                self._waiting.pop()[0].finish()
            self._changed.notify_all()

    def close(self) -> None:
        """Stops the jobs, and waits up to `CLOSE_SECONDS` for the threads to end."""
        with self._changed:
            self.stop()
            threads = list(self._running)
        if not threads:
            self._after_close()
        deadline = time.monotonic() + CLOSE_SECONDS
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0, deadline - time.monotonic()))

    def _serve(self) -> None:
        thread = threading.current_thread()
        # Ctrl-C may have interrupted `submit` before it registered this thread.
        with self._changed:
            if thread not in self._running and len(self._running) >= self._size:
                return
            self._running[thread] = None
        while self._run_next(thread):
            pass

    def _run_next(self, thread: threading.Thread) -> bool:
        """Waits for a job and runs it. Returns False if none came, and the thread should end."""
        with self._changed:
            self._running[thread] = None
            self._idle += 1
            self._changed.wait_for(lambda: self._waiting or self.closed, _IDLE_SECONDS)
            self._idle -= 1
            job, run = self._waiting.popleft() if self._waiting else (None, None)
            self._running[thread] = job
            if job is None:
                del self._running[thread]
            is_last = self.closed and not self._running
        if job and run:
            if job.cancelled:
                job.finish()
            else:
                run()
        elif is_last:
            self._after_close()
        return job is not None
