"""Dividing a task among the workers, so that each chunk is decoded by one of them."""

import dataclasses

import numpy as np

from hybrid_loader._core.requests import Purpose, Series
from hybrid_loader._engine.reading.task import Indices, Part, Task


@dataclasses.dataclass(frozen=True)
class Sharing:
    """Says which worker reads each record."""

    workers: int
    shuffled_records: int | None
    """The source's length, unless the steps are in order."""
    edges: np.ndarray | None
    """The chunks, if workers take them in turn when records come in order."""

    def divides(self, series: Series) -> bool:
        return self._is_shuffled(series) or self.edges is not None

    def owners(self, series: Series, indices: Indices) -> np.ndarray:
        if self.edges is not None and not self._is_shuffled(series):
            return self.edges.searchsorted(indices.records, side="right") % self.workers
        shares = indices.shares
        shares = indices.records / (self.shuffled_records or 1) if shares is None else shares
        return (shares * self.workers).astype(np.intp).clip(None, self.workers - 1)

    def _is_shuffled(self, series: Series) -> bool:
        return series.purpose is Purpose.STEPS and self.shuffled_records is not None


class Divided:
    """A task whose slots several workers read. Each sees its own as a task from slot 0.

    This turns their parts back into parts of the whole, which reach as far as all have come.
    """

    def __init__(self, task: Task, owners: np.ndarray) -> None:
        self._reported, self._last = task.first, task.first + len(owners)
        self.slots = {
            x: task.first + np.flatnonzero(owners == x) for x in np.unique(owners).tolist()
        }
        """By worker."""
        self._next = {worker: int(slots[0]) for worker, slots in self.slots.items()}
        self._failed: Part | None = None
        self.running = len(self.slots)

    def merge(self, worker: int, part: Part) -> Part:
        slots, failure = self.slots[worker], part.failure
        if failure and failure.index is None:
            return part
        if part.first < part.last or failure:
            self._next[worker] = int(slots[part.last]) if part.last < len(slots) else self._last
        if failure and not (self._failed and self._failed.last < self._next[worker]):
            self._failed = Part(0, self._next[worker], failure)
        first, self._reported = self._reported, min(self._next.values())
        is_due = self._failed and self._failed.last == self._reported
        return dataclasses.replace(
            part,
            first=first,
            last=self._reported,
            failure=self._failed.failure if self._failed and is_due else None,
            skipped=[(int(slots[slot]), failure) for slot, failure in part.skipped],
        )
