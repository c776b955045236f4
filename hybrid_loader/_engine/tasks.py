"""The unit of reading: a task says what to read, and its job collects the results."""

import collections
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._core.failures import Failure
from hybrid_loader._core.requests import Series
from hybrid_loader._engine.results import Result
from hybrid_loader._engine.stats import Cost


class Task(NamedTuple):
    """Consecutive steps to read, or one of several shares of their records."""

    series: Series
    steps: range
    result_steps: int = 1
    """The most steps in a result."""
    share: int = 0
    shares: int = 1


class Stop(NamedTuple):
    """Why a task ended before its last step."""

    failure: Failure | None
    """None at the end of a stream."""
    position: int = 0
    """The failed record's position. If several shares fail in a step, the earliest is raised."""


class StoppedError(Exception):
    """Ends a task early. With no `stop`, the task was cancelled or will be planned again."""

    def __init__(self, stop: Stop | None = None) -> None:
        self.stop = stop


class Assignment(NamedTuple):
    """The records of a task. A position is `step * plan.width` plus the row in this process."""

    task: Task
    positions: np.ndarray
    """The positions that get a record, in ascending order."""
    indices: np.ndarray
    counters: np.ndarray | None
    """Two numbers for each record, from which a `RandomMap`'s generator is seeded."""
    elements: Iterable[Iterable[Any]] | None = None
    """For a stream, the records of each step."""
    stop: Stop | None = None
    """Why `task.steps` has been cut short, if it has."""
    notices: frozenset[str] = frozenset()
    chunks_ahead: Sequence[tuple[int, int]] = ()
    """The remote chunks that this task and the next ones need, as `fetch_ahead` takes them."""


class Job:
    """The future of a task. Its results arrive one by one, in step order.

    Only the thread that reads the task adds results, and only the task's cursor removes them.
    """

    def __init__(self, task: Task, add_cost: Callable[[Cost], None]) -> None:
        self.task, self._add_cost = task, add_cost
        self.results: collections.deque[Result] = collections.deque()
        self.reached = task.steps.start
        """The first step that has no result yet."""
        self.stop: Stop | None = None
        self.done = threading.Event()
        self.cancelled = False
        """The reading thread checks this flag before each record."""
        self.on_cancel: Callable[[], None] | None = None
        """Set if a worker reads the task. Calling it passes the cancel on to that worker."""
        self.advance: Callable[[], None] | None = None
        """Set only if there are no threads. Calling it reads the next results in the caller."""

    def add(self, result: Result, cost: Cost) -> None:
        self._add_cost(cost)
        self.results.append(result)
        self.reached = result.steps.stop

    def finish(self, stop: Stop | None = None) -> None:
        self.stop, self.advance = stop, None
        self.done.set()

    def cancel(self) -> None:
        self.cancelled, self.advance = True, None
        if self.on_cancel and not self.done.is_set():
            self.on_cancel()
