"""How much is read at once: the steps of a span, and the slots of a task.

Unlike `cache_size`, these follow what reads turn out to cost. No batch depends on them.
"""

import dataclasses
import math

from hybrid_loader._engine.prefetch.span import Span
from hybrid_loader._engine.reading.task import Part

_TASK_SECONDS = 0.02
"""Long beside the price of a task, and short enough for all readers to finish together."""
_WORKER_SECONDS = 0.08
"""A worker's task has a higher price: a segment of shared memory, and two messages."""
_CALLER_SECONDS = 0.002
"""The caller reads past its batch only as much as makes up for the price of a task."""
_SPAN_BYTES = 4 * 2**20
TEXT_LIMIT = 4 * _SPAN_BYTES
"""A span whose text turns out larger than this is cut short."""
_MEMORY = 2**11
"""About how many recent slots the measured costs stand for."""


@dataclasses.dataclass
class ReadSizes:
    cache_size: int
    steps_per_epoch: int | None
    slots_per_step: int
    step_bytes: int
    lanes: int
    """How many reads can run at once."""
    reads_ahead: bool
    in_workers: bool
    whole_batches: bool
    """A task must not split a batch."""
    least_slots: int | None
    """The smallest task that is worth its price, if records are read one by one."""
    gathers: bool
    """Rows come in bulk, perhaps at a high price for each call, as from compressed chunks."""
    holds_text: bool
    only_copies: bool
    """A whole span takes about a millisecond, so the first batch needs no task of its own."""
    reads_once: bool
    """What is dropped can only be had by reading an iterable again from its start."""
    _slots: float = 0.0
    _seconds: float = 0.0
    _text_bytes: float = 0.0
    _gathered_batches: int = 1
    _seconds_when_smaller: float = math.inf

    @property
    def is_concurrent(self) -> bool:
        """False if the caller itself reads."""
        return self.reads_ahead or self.in_workers

    def observe(self, part: Part) -> None:
        slots = part.last - part.first
        kept = _MEMORY / (_MEMORY + slots)
        self._slots = kept * self._slots + slots
        self._seconds = kept * self._seconds + part.seconds
        self._text_bytes = kept * self._text_bytes + part.text_bytes
        if self.gathers and slots >= self._gathered_batches * self.slots_per_step:
            self._grow_gathers(part.seconds, part.seconds / slots)

    def _grow_gathers(self, seconds: float, each: float) -> None:
        """Bulk reads grow for as long as they are quick, or growth makes a row cheaper."""
        if seconds < _TASK_SECONDS or each < self._seconds_when_smaller / 2:
            self._gathered_batches, self._seconds_when_smaller = 4 * self._gathered_batches, each

    @property
    def real_step_bytes(self) -> int:
        return self.step_bytes + int(self._text_bytes / (self._slots or 1) * self.slots_per_step)

    def span_steps(self) -> int:
        steps, fitting = self.cache_size, _SPAN_BYTES // self.real_step_bytes
        if (self.in_workers or self.gathers) and self.reads_ahead and self._slots:
            # A trip to a worker or a bulk call has a price, so cheap rows take several blocks.
            wanted = self.lanes * self._timed_slots() // self.slots_per_step
            steps *= max(1, min(wanted, fitting, self.steps_per_epoch or wanted) // steps)
        if self.holds_text:
            steps = min(steps, max(1, fitting)) if self._slots else 1
        return steps

    def depth(self, steps: int) -> int:
        """How many spans of so many steps to read ahead, for two tasks a lane."""
        tasks = steps if self.whole_batches else steps * self.slots_per_step
        return max(2, -(-2 * self.lanes // tasks)) if self.reads_ahead else 0

    def task_slots(self, span: Span) -> int:
        width, lanes = self.slots_per_step, self.lanes
        slots = -(-span.slots // lanes)
        needed = min(span.awaited, default=0) * width - span.next_slot
        is_first = needed > 0 and span.next_slot < (span.start + 1) * width
        if self.least_slots is not None and not self.is_concurrent:
            slots = max(needed, self._timed_slots(_CALLER_SECONDS))
        elif is_first and span.by_batch and not self.only_copies:
            slots = min(needed, -(-width // lanes))  # All lanes share the first batch.
        elif self.least_slots is not None:
            timed = self._timed_slots() if self._slots else -(-width // lanes)
            slots = min(slots, max(self.least_slots, timed))
        elif self.gathers:
            slots = min(slots, self._gathered_batches * width)
        unit = width if self.whole_batches else 1
        return max(1, -(-slots // unit)) * unit

    def _timed_slots(self, seconds: float | None = None) -> int:
        seconds = seconds or (_WORKER_SECONDS if self.in_workers else _TASK_SECONDS)
        return int(seconds * self._slots / max(self._seconds, 1e-9))
