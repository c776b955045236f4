"""Letting only so many threads read at once."""

import contextlib
import os
import threading
from collections.abc import Iterator


class Turns:
    """A semaphore that serves in order, so that read-ahead starves nobody, and that a fork
    does not find held."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._by_process: dict[int, tuple[threading.Condition, list[object]]] = {}

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        if (pid := os.getpid()) not in self._by_process:
            self._by_process.setdefault(pid, (threading.Condition(), []))
        (changed, line), own = self._by_process[pid], object()
        try:
            with changed:
                line.append(own)
                changed.wait_for(lambda: line.index(own) < self.size)
            yield
        finally:
            with changed, contextlib.suppress(ValueError):
                line.remove(own)
                changed.notify_all()
