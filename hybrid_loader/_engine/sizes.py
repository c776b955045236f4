"""How many steps a task has, and how far to read ahead. Neither changes any batch."""

import dataclasses
from typing import NamedTuple

from hybrid_loader._core.requests import Series
from hybrid_loader._engine.results import Result

_TEXT_BLOCK_BYTES = 4 * 2**20
"""The size of a block that holds text or loose batches, whose size shapes do not reveal."""
_BUDGET_BYTES = 2**30
"""The memory for extra cursors, and for reading ahead by more than two blocks."""


class Request(NamedTuple):
    """What a loop asks for."""

    series: Series
    step: int
    stop: int
    """The loop needs the steps before this one now."""
    end: int
    """The first step that must not be read, even ahead."""
    run: range | None = None
    """All the steps of a loop that takes blocks, or None for an iterator."""
    chains: int = 1


@dataclasses.dataclass
class TaskSizes:
    """Sizes tasks so that a block is one task, or is divided among the threads that can read."""

    cache_size: int
    blocks: int
    """How many blocks to read as one, since a small block is not worth a message to a worker."""
    steps_per_epoch: int | None
    step_bytes: int
    readers: int
    """How many threads can read at once, in all workers together."""
    shares: int
    """How many tasks share the records of each step. If 1, each reader takes whole steps."""
    reads_ahead: bool
    one_batch: bool
    """True if an iterator's task is one batch, so that a slow stream delivers each when ready."""
    reads_at_once: bool
    """True if an iterator reads a whole block's records in one call, as a compiled loop does."""
    holds_text: bool
    _text_bytes: float | None = None

    def observe(self, result: Result) -> None:
        """Updates the estimate of the bytes of text in a step, which shapes do not reveal."""
        found = result.text_bytes / len(result.steps)
        self._text_bytes = found if self._text_bytes is None else (self._text_bytes + found) / 2

    def task_steps(self, request: Request, start: int, earlier: int) -> range:
        """The steps of the next task, for a cursor that has planned `earlier` steps so far."""
        block, side_by_side = self.block(request), self.readers // self.shares
        steps = -(-block // side_by_side)
        if request.run is None and self.one_batch:
            steps = 1
        elif request.run is None:
            # An iterator's first tasks are short, so that its first batch comes soon.
            steps = min(steps, max(1, 3 * earlier // side_by_side))
        elif side_by_side == 1:
            # End the task where a block ends, since a block within one result needs no copy. Blocks
            # restart with each run: runs of 10 steps in blocks of 4 end blocks at 4, 8, 10, 14, ...
            extra = (start + steps - request.run.start) % len(request.run) % self.cache_size
            steps -= extra if extra < steps else 0
        if self.steps_per_epoch and not (self.reads_ahead or request.run):
            steps = min(steps, self.steps_per_epoch - start % self.steps_per_epoch)
        return range(start, min(start + steps, request.end))

    def result_steps(self, request: Request) -> int:
        """How many steps may be read before any of them is handed out."""
        return self.cache_size if request.run or self.reads_at_once else 1

    def steps_ahead(self, request: Request) -> int:
        """How far to read ahead: two blocks, or two tasks for each reader if that is more.

        With several chains, one block for each chain is enough to keep the readers busy.
        """
        if not self.reads_ahead or request.chains > self.most_cursors():
            return 0
        block = self.block(request)
        if request.chains > 1:
            return block
        for_readers = min(2 * self.readers // self.shares, _BUDGET_BYTES // self._real_step_bytes())
        return max(2 * block, for_readers)

    def most_cursors(self) -> int:
        return max(1, _BUDGET_BYTES // (3 * self.blocks * self.cache_size * self.step_bytes))

    def block(self, request: Request) -> int:
        """How many steps to read as one unit. With text, that depends on its size so far."""
        steps = self.blocks * self.cache_size
        if not (self.holds_text or request.series.loose):
            return steps
        if self._text_bytes is None or self.one_batch:
            return 1
        return max(1, min(steps, _TEXT_BLOCK_BYTES // self._real_step_bytes()))

    def _real_step_bytes(self) -> int:
        return self.step_bytes + int(self._text_bytes or 0)
