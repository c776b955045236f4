"""The unit of reading: a task says what to read, and its job collects the results."""

import collections
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._core.errors import Failure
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
    """Why a task has no batch for the step after its last result."""

    failure: Failure | None
    """None at the end of a stream."""
    position: int = 0
    """Of the record that failed. If several shares fail in one step, the first is raised."""


class StoppedError(Exception):
    """Ends a task early. Without a `stop`, nobody wants the rest, or it is to be planned anew."""

    def __init__(self, stop: Stop | None = None) -> None:
        self.stop = stop


class Assignment(NamedTuple):
    """The records of a task. A position is `step * plan.width` plus the place in the step."""

    task: Task
    positions: np.ndarray
    """Those that get a record, ascending."""
    indices: np.ndarray
    counters: np.ndarray | None
    """Two numbers for each record, which key a `RandomMap`."""
    elements: Iterable[Iterable[Any]] | None = None
    """For a stream, the records of each step."""
    stop: Stop | None = None
    """Why `task.steps` has been cut short, if it has."""
    notices: frozenset[str] = frozenset()


class Job:
    """The future of a task. Its results come one after another, in the order of their steps.

    Only the thread that reads the task adds to it, and only its cursor takes from it.
    """

    def __init__(self, task: Task, count: Callable[[Cost], None]) -> None:
        self.task, self._count = task, count
        self.results: collections.deque[Result] = collections.deque()
        self.reached = task.steps.start
        """The first step that has no result yet."""
        self.stop: Stop | None = None
        self.done = threading.Event()
        self.cancelled = False
        """The reading thread looks at this before each record."""
        self.on_cancel: Callable[[], None] | None = None
        self.advance: Callable[[], None] | None = None
        """If nobody else reads the task, this reads its next result in the caller's thread."""

    def add(self, result: Result, cost: Cost) -> None:
        self._count(cost)
        self.results.append(result)
        self.reached = result.steps.stop

    def finish(self, stop: Stop | None = None) -> None:
        self.stop, self.advance = stop, None
        self.done.set()

    def cancel(self) -> None:
        self.cancelled, self.advance = True, None
        if self.on_cancel and not self.done.is_set():
            self.on_cancel()
