"""Limiting how many threads read at once, whether they are the loader's, the user's or Grain's."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any


class ReadLimit:
    """A first-in, first-out semaphore. A forked child starts with all of its permits free."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._by_process: dict[int, tuple[threading.Condition, list[object]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadLimit, (self._size,)

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        """Joins the queue, and waits until this thread is among the first `size` in it."""
        (changed, queue), token = self._of_this_process(), object()
        try:
            with changed:
                queue.append(token)
                changed.wait_for(lambda: queue.index(token) < self._size)
            yield
        finally:
            with changed, contextlib.suppress(ValueError):
                queue.remove(token)
                changed.notify_all()

    def _of_this_process(self) -> tuple[threading.Condition, list[object]]:
        if (pid := os.getpid()) not in self._by_process:
            self._by_process.setdefault(pid, (threading.Condition(), []))
        return self._by_process[pid]
