"""How many steps a task has, and how far ahead tasks go. No batch depends on either."""

import dataclasses
from typing import NamedTuple

from hybrid_loader._core.requests import Series
from hybrid_loader._engine.results import Result

_TEXT_BLOCK_BYTES = 4 * 2**20
_BUDGET_BYTES = 2**30


class Request(NamedTuple):
    """What a loop asks for."""

    series: Series
    step: int
    stop: int
    """It needs the steps up to this one now."""
    end: int
    """The first step that is not to be read."""
    run: range | None = None
    """All the steps of a loop that takes blocks. None for an iterator, which takes batches."""
    chains: int = 1


@dataclasses.dataclass
class TaskSizes:
    """Tasks follow the blocks: one block is one task, or one for each thread that can read."""

    cache_size: int
    blocks: int
    """How many are read as one. A trip to a worker costs too much for a small block."""
    steps_per_epoch: int | None
    step_bytes: int
    readers: int
    """How many threads can read at once, in all workers together."""
    shares: int
    """How many tasks share the records of each step. If 1, each reader takes whole steps."""
    reads_ahead: bool
    one_batch: bool
    """True if an iterator's task is one batch: a stream must not hold it back for the next."""
    reads_at_once: bool
    """True if an iterator, too, gets a whole block's records from one read."""
    holds_text: bool
    _text_bytes: float | None = None

    def observe(self, result: Result) -> None:
        """Notes how large a step's text turns out to be, which no shape tells."""
        found = result.text_bytes / len(result.steps)
        self._text_bytes = found if self._text_bytes is None else (self._text_bytes + found) / 2

    def task_steps(self, request: Request, start: int, planned: int) -> range:
        """The steps of the next task, for a cursor that has planned so many before."""
        block, side_by_side = self.block(request), self.readers // self.shares
        steps = -(-block // side_by_side)
        if request.run is None and self.one_batch:
            steps = 1
        elif request.run is None:
            # An iterator's first tasks are short, so that its first batch comes soon.
            steps = min(steps, max(1, 3 * planned // side_by_side))
        elif side_by_side == 1:
            # A block that lies in one result needs no copy. Each run starts its blocks anew:
            # runs of 10 steps in blocks of 4 have blocks that end at 4, 8, 10, 14 and so on.
            extra = (start + steps - request.run.start) % len(request.run) % self.cache_size
            steps -= extra if extra < steps else 0
        if self.steps_per_epoch and not (self.reads_ahead or request.run):
            steps = min(steps, self.steps_per_epoch - start % self.steps_per_epoch)
        return range(start, min(start + steps, request.end))

    def result_steps(self, request: Request) -> int:
        """How many steps may be read before any of them is handed out."""
        return self.cache_size if request.run or self.reads_at_once else 1

    def steps_ahead(self, request: Request) -> int:
        """Two blocks, or two tasks for each reader. Chains keep the readers busy with one each."""
        if not self.reads_ahead or request.chains > self.most_cursors():
            return 0
        block = self.block(request)
        if request.chains > 1:
            return block
        records = min(2 * self.readers // self.shares, _BUDGET_BYTES // self._real_step_bytes())
        return max(2 * block, records)

    def most_cursors(self) -> int:
        return max(1, _BUDGET_BYTES // (3 * self.blocks * self.cache_size * self.step_bytes))

    def block(self, request: Request) -> int:
        steps = self.blocks * self.cache_size
        if not (self.holds_text or request.series.loose):
            return steps
        if self._text_bytes is None or self.one_batch:
            return 1
        return max(1, min(steps, _TEXT_BLOCK_BYTES // self._real_step_bytes()))

    def _real_step_bytes(self) -> int:
        return self.step_bytes + int(self._text_bytes or 0)
