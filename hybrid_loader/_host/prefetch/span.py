"""A block whose parts are still being read."""

import functools
import itertools
import threading
from collections.abc import Callable

import numpy as np

from hybrid_loader._host.executors.base import Job, no_memory
from hybrid_loader._host.reading.plan import ReadPlan
from hybrid_loader._host.reading.task import Block, Part, Task

Seat = Callable[[Block], None]
"""Gives a block the arrays that it is to be read into."""


class Assembly:
    """Joins parts, which arrive in any order and from any thread, into a block."""

    def __init__(
        self,
        plan: ReadPlan,
        start: int,
        steps: int,
        parts: int,
        count: Callable[[Part], None],
    ) -> None:
        self._plan = plan
        self._steps = steps
        self._missing = parts
        self._count = count
        self._lock = threading.Lock()
        self._failed_slot: int | None = None
        self.block = Block(start, start + steps, [], np.empty(0, bool))
        self.done = threading.Event()

    def deliver(self, task: Task, part: Part, borrowed: bool) -> None:
        self._count(part)
        try:
            self._store(task, part, borrowed)
        except MemoryError as error:
            part.failure = task.first, no_memory(error)
        block, per_step = self.block, self._plan.slots_per_step
        with self._lock:
            if part.failure and (self._failed_slot is None or part.failure[0] < self._failed_slot):
                self._failed_slot, block.failure = part.failure
                block.stop = block.start + self._failed_slot // per_step
            for slot, failure in part.skipped:
                block.skipped.setdefault(block.start + slot // per_step, []).append(failure)
            if part.end is not None:
                block.end = block.start + part.end // per_step
            self._missing -= 1
            if not self._missing:
                self.done.set()

    def _store(self, task: Task, part: Part, borrowed: bool) -> None:
        if part.mask is None:
            return
        block, grid = self.block, (self._steps, len(self._plan.rows))
        if len(part.mask) == grid[0] * grid[1] and not (borrowed or block.leaves):
            block.leaves = [leaf.reshape(grid + leaf.shape[1:]) for leaf in part.leaves]
            block.mask = part.mask.reshape(grid)
            return
        for target, rows in zip(self._rows(task), [*part.leaves, part.mask], strict=True):
            target[...] = rows  # Nothing to do, if it was read there.

    def room(self, task: Task) -> list[np.ndarray]:
        """The rows of the block's leaves that belong to a task, if there is memory."""
        try:
            return self._rows(task)[:-1]
        except MemoryError:
            return []  # `deliver` reports it, where the reader would blame a record.

    def _rows(self, task: Task) -> list[np.ndarray]:
        plan, block = self._plan, self.block
        with self._lock:
            if not block.leaves:
                *block.leaves, block.mask = plan.empty_block(self._steps)
        rows = slice(task.first * plan.rows_per_slot, task.last * plan.rows_per_slot)
        return [x.reshape(block.mask.size, *x.shape[2:])[rows] for x in block.arrays]


class Pending:
    """The jobs of one block, and the assembly that they deliver to."""

    def __init__(
        self,
        whole: Task,
        plan: ReadPlan,
        parts: int,
        count: Callable[[Part], None],
        seat: Seat | None,
    ) -> None:
        steps = whole.last // plan.slots_per_step
        # `collate` gets whole batches. Other records can be split anywhere.
        unit = plan.slots_per_step if plan.transforms.collate else 1
        units = whole.last // unit
        edges = [units * number // parts * unit for number in range(parts + 1)]
        assembly = Assembly(plan, whole.step, steps, parts, count)
        if seat:
            seat(assembly.block)
        self.jobs = []
        for first, last in itertools.pairwise(edges):
            task = whole._replace(first=first, last=last)
            if seat or parts > 1:
                task = task._replace(into=functools.partial(assembly.room, task))
            self.jobs.append(Job(task, assembly.deliver))
        self.block, self.done = assembly.block, assembly.done
        self.wanted = False
        """Someone has asked for it, so it is no mere guess."""
