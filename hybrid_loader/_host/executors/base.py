"""What read-ahead asks of the threads or workers that read for it."""

import abc
import collections
import dataclasses
import threading
from collections.abc import Callable, Sequence

from hybrid_loader._host.errors import Failure, describe
from hybrid_loader._host.reading.indexed import Reader, timed_read
from hybrid_loader._host.reading.task import Part, Task

RESTARTED = Failure("the pool was restarted.")
"""Ends a job through no fault of its own. Whoever waits for it just asks again."""


@dataclasses.dataclass(eq=False)
class Job:
    """A task, and where its part goes. A part that is borrowed must be copied at once."""

    task: Task
    deliver: Callable[[Task, Part, bool], None]

    def fail(self, failure: Failure) -> None:
        self.deliver(self.task, Part(failure=(self.task.first, failure)), False)


def no_memory(error: MemoryError) -> Failure:
    return Failure(f"no memory for a block: {error}. Lower cache_size.")


def run(reader: Reader, task: Task) -> Part:
    """The part, which reports even a fault that no record explains, such as no memory."""
    try:
        return timed_read(reader, task)
    except MemoryError as error:
        return Part(failure=(task.first, no_memory(error)))
    except Exception as error:
        message = f"the block at step {task.step} could not be read.\n\n{describe(error)}"
        return Part(failure=(task.first, Failure(message)))


class Executor(abc.ABC):
    """Runs jobs in the order given, except that a job that someone waits for goes first."""

    def __init__(self) -> None:
        self._lock = threading.Condition()
        self._queue: collections.deque[Job] = collections.deque()
        self.closed = False

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            if not self.closed:
                self._queue.extend(jobs)
                self._dispatch()

    def hurry(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            self._queue.extendleft(reversed(self._remove(jobs)))

    def cancel(self, jobs: Sequence[Job]) -> None:
        with self._lock:
            self._remove(jobs)

    def _remove(self, jobs: Sequence[Job]) -> list[Job]:
        queued = [job for job in jobs if job in self._queue]
        for job in queued:
            self._queue.remove(job)
        return queued

    @property
    def starting(self) -> bool:
        """True while the pool cannot read yet, which `timeout` should not count."""
        return False

    def help(self) -> None:  # noqa: B027
        """Gives the pool the thread that is about to wait for it."""

    def recover(self) -> None:  # noqa: B027
        """Called once a fault or a timeout has reached the user, who may ask again."""

    @abc.abstractmethod
    def _dispatch(self) -> None:
        """Starts on queued jobs, without blocking. The lock is held."""

    @abc.abstractmethod
    def close(self) -> None:
        """Stops promptly, even if a read is stuck."""
