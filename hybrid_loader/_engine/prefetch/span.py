"""Consecutive steps that are being read, or have been."""

import threading
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._core.errors import Failure
from hybrid_loader._core.requests import Series
from hybrid_loader._engine.reading.indices import Locator
from hybrid_loader._engine.reading.plan import ReadPlan
from hybrid_loader._engine.reading.task import Indices, Part, Task


class Piece(NamedTuple):
    """Steps of a span that are whole."""

    span: "Span"
    start: int
    stop: int

    @property
    def arrays(self) -> list[np.ndarray]:
        steps = slice(self.start - self.span.start, self.stop - self.span.start)
        return [array[steps] for array in self.span.arrays]


class Span:
    """This process's rows of the steps from `start` up to `stop`.

    Tasks are cut from its front, and their parts arrive in any order. All but `prepare`
    needs the executor's lock.
    """

    def __init__(
        self, series: Series, start: int, stop: int, plan: ReadPlan, locator: Locator, lock: Any
    ) -> None:
        self.series, self.start = series, start
        self.stop = stop
        """Comes down to the step that fails, or to where reading was cancelled."""
        self.ready = start
        """The steps before this one are whole."""
        self.arrays: list[np.ndarray] = []
        """The leaves and then the mask, each [steps, rows, ...]."""
        self.joint: tuple[list[np.ndarray] | None, int] = None, 0
        """The arrays of the `JointBlocks` that it lies in, and its chain there."""
        self.failure: Failure | None = None
        """Why step `stop` has no batch."""
        self.end: int | None = None
        """The first step past the end of a stream."""
        self.skipped: dict[int, list[Failure]] = {}
        self.loose: dict[int, Any] = {}
        self.notices: set[str] = set()
        self.text_bytes = 0
        self.given = start
        """Steps before this one may belong to a user, who may have written to them."""
        self.lent = False
        """A device may still read from it, so a user gets only copies."""
        self.by_batch = False
        self.wanted = False
        """Someone has asked for it, so it is no mere guess."""
        self.awaited: list[int] = []
        """For each thread that waits, the step up to which it needs batches."""
        self._plan, self._locator, self._width = plan, locator, plan.slots_per_step
        self._steps, self._lock = range(start, stop), lock
        self.next_slot = self._filled = start * self._width
        self._last_slot = stop * self._width
        self._early: dict[int, int] = {}
        """The last slot by the first, for each part that came before its turn."""
        self._tasks: list[Task] = []
        self._preparing = threading.Lock()
        self._indices: Indices | None = None

    @property
    def slots(self) -> int:
        return (self.stop - self.start) * self._width

    @property
    def uncut(self) -> int:
        """How many slots have no task yet."""
        return max(0, self._last_slot - self.next_slot)

    @property
    def finished(self) -> bool:
        return self._filled >= self._last_slot

    def cut(self, slots: int, by_batch: bool) -> Task:
        first, self.next_slot = self.next_slot, self.next_slot + min(slots, self.uncut)
        by_batch, is_first = by_batch and self.by_batch, not self._tasks
        self._tasks.append(Task(self.series, first, self.next_slot, by_batch, is_first))
        return self._tasks[-1]

    def prepare(self, first: int, last: int) -> tuple[Indices, list[np.ndarray]]:
        """The indices and the rows of some slots."""
        plan = self._plan
        with self._preparing:
            if self._indices is None:
                self.arrays = self.arrays or plan.empty(len(self._steps), len(plan.rows))
                self._indices, stop, failure = self._locator.find_some(self.series, self._steps)
                if failure:  # Before another task can take the masked rows for batches.
                    with self._lock:
                        self._fail_at(stop * self._width, failure)
        first, last = (slot - self.start * self._width for slot in (first, last))
        rows = slice(first * plan.rows_per_slot, last * plan.rows_per_slot)
        out = [x.reshape(self.arrays[-1].size, *x.shape[2:])[rows] for x in self.arrays]
        return self._indices.cut(first, last), out

    def add(self, part: Part) -> None:
        if part.failure and part.failure.index is None:
            return self.abort(part.failure)
        if part.failure:
            self._fail_at(part.last, part.failure)
        for slot, failure in part.skipped:
            self.skipped.setdefault(slot // self._width, []).append(failure)
        if part.end is not None:
            self.end = part.end // self._width
        self.loose |= part.loose
        self.notices |= part.notices
        self.text_bytes += part.text_bytes
        if part.first < part.last:
            self._early[part.first] = part.last
        while self._filled in self._early:
            self._filled = self._early.pop(self._filled)
        self.ready = min(self._filled // self._width, self.stop)

    def hand_over(self, step: int) -> bool:
        """True if the user may have this step's rows themselves, and not a copy."""
        if self.lent or step < self.given:
            return False
        self.given = step + 1
        return True

    def shorten(self, stop: int) -> None:
        """Gives up the steps from `stop` on."""
        if stop * self._width <= self._last_slot and stop < self.stop + bool(self.failure):
            self._end_at(stop * self._width, None)

    def abort(self, failure: Failure | None = None) -> None:
        """Keeps the steps that are whole, and stops its tasks at their next record."""
        if not self.finished:
            self._end_at(self.ready * self._width, failure)

    def _fail_at(self, slot: int, failure: Failure) -> None:
        if slot < self._last_slot:
            self._end_at(slot, failure)

    def _end_at(self, slot: int, failure: Failure | None) -> None:
        self._last_slot, self.stop, self.failure = slot, slot // self._width, failure
        self.ready = min(self.ready, self.stop)
        for task in self._tasks:
            task.last = min(task.last, slot)
