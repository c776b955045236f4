"""Which records a task wants."""

from typing import NamedTuple

import numpy as np

from hybrid_loader._host.reading.plan import ReadPlan
from hybrid_loader._host.reading.task import Task
from hybrid_loader._order.base import Order, Purpose
from hybrid_loader._order.epochs import order_for
from hybrid_loader._order.words import split_seed

_MOST_SLOTS = 2**16


class Wanted(NamedTuple):
    """Slots to fill, with each one's record index and its `RandomMap` counter."""

    slots: np.ndarray
    indices: np.ndarray
    counters: tuple[np.ndarray, np.ndarray]

    def cut(self, which: slice | np.ndarray) -> "Wanted":
        first, second = self.counters
        return Wanted(self.slots[which], self.indices[which], (first[which], second[which]))


class Found(NamedTuple):
    """The order for consecutive slots. Those that are masked name a real record too."""

    indices: np.ndarray
    counters: tuple[np.ndarray, np.ndarray]
    mask: np.ndarray

    def wanted(self, first_slot: int) -> Wanted:
        slots = np.arange(first_slot, first_slot + len(self.mask))
        wanted = Wanted(slots, self.indices, self.counters)
        return wanted if self.mask.all() else wanted.cut(self.mask)


class _Stretch(NamedTuple):
    series: tuple[Purpose, int]
    steps: range
    found: Found


class Locator:
    """Works out the order in stretches, which double for as long as reads go straight on.

    However short a stretch is, it takes some hundred NumPy calls, and each of them hands
    the GIL to the training loop and back. Threads may share this: a stretch never changes.
    """

    def __init__(self, order: Order, plan: ReadPlan) -> None:
        self._order, self._rows = order, plan.slot_rows
        self._counted = bool(plan.transforms.record)
        self._last: _Stretch | None = None

    def find(self, task: Task) -> Found:
        width = len(self._rows)
        steps = range(task.step + task.first // width, task.step - (-task.last // width))
        stretch = self._stretch((task.purpose, task.seed), steps)
        offset = (task.step - stretch.steps.start) * width
        cells = slice(offset + task.first, offset + task.last)
        indices, (major, minor), mask = stretch.found
        return Found(indices[cells], (major[cells], minor[cells]), mask[cells])

    def _stretch(self, series: tuple[Purpose, int], steps: range) -> _Stretch:
        last, most = self._last, _MOST_SLOTS // len(self._rows)
        if last and last.series == series and steps.start >= last.steps.start:
            if steps.stop <= last.steps.stop:
                return last
            if steps.start <= last.steps.stop:
                length = max(len(steps), min(2 * len(last.steps), most))
                steps = range(steps.start, steps.start + length)
        stretch = _Stretch(series, steps, self._locate(*series, steps))
        self._last = stretch if len(steps) <= most else None
        return stretch

    def _locate(self, purpose: Purpose, seed: int, steps: range) -> Found:
        order, rows = order_for(purpose, self._order), self._rows
        numbers = np.arange(steps.start, steps.stop, dtype=np.uint32)
        index, mask, (major, minor) = order.locate(split_seed(seed), numbers, rows)
        if purpose is Purpose.MAP:
            mask = (numbers < order.end)[:, None]  # Masked rows get copies of the last record.

        def flat(grid: np.ndarray, dtype: type) -> np.ndarray:
            whole: np.ndarray = np.empty((len(steps), len(rows)), dtype)
            whole[...] = grid
            return whole.reshape(-1)

        indices = flat(index, np.intp)
        counters = indices, indices
        if self._counted:
            counters = flat(major, np.intp), flat(minor, np.intp)
        return Found(indices, counters, flat(mask, bool))
