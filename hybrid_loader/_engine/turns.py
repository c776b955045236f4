"""Taking turns with a quick loop, when running beside it would only slow both down.

A light `collate` and a step that is only dispatched each hold the GIL most of the time, but release
it many times for each batch. Side by side they gain nothing, and every release wakes the other
thread in vain.
"""

import threading

from hybrid_loader._engine.tasks import Job

_STEP_SECONDS = 0.0002
"""A loop is quick if its steps take less. A longer step is worth overlapping with reading."""
_MOST_SECONDS = 0.02
_MOST_TASKS = 64
"""If the loop is not quick, at most this many tasks run before the thread pauses again."""


class Turns:
    """Pauses the only reading thread between tasks, while a quick loop uses the last one's batches.

    It pauses only after a task for which the loop had to wait. A pause ends when the loop waits for
    the next task. If that takes too long, the thread reads on, and tries again less and less often.
    """

    def __init__(self) -> None:
        self._last_awaited, self._seconds = threading.Event(), 0.0
        self._tasks_to_run = self._backoff = 0

    def wait_before(self, job: Job) -> None:
        if self._tasks_to_run:
            self._tasks_to_run -= 1
        elif self._last_awaited.is_set():
            is_quick = job.awaited.wait(self._seconds)
            self._backoff = 0 if is_quick else min(2 * self._backoff + 1, _MOST_TASKS)
            self._tasks_to_run = self._backoff
        self._last_awaited = job.awaited
        self._seconds = min(len(job.task.steps) * _STEP_SECONDS, _MOST_SECONDS)
