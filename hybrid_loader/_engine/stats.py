"""Counting reads and waits, and saying whether input is the bottleneck."""

import dataclasses
import threading
import time
from typing import NamedTuple

_BOTTLENECK = 0.1
"""Input is the bottleneck if more than this fraction of the time is spent waiting for it."""
_NEGLIGIBLE_SECONDS = 0.05
_COMPUTING = 0.4
"""Reads are limited by the CPU, and not by I/O, if they use it for more than this fraction."""


@dataclasses.dataclass(frozen=True)
class Stats:
    """What a loader has done so far in this process. Printing it gives a one-line summary.

    Attributes:
        records_read: Records read from the source, those read ahead included.
        records_skipped: Rows that `on_error="skip"` has masked in the batches and
            blocks handed out so far. A whole epoch gives the same count in either view.
        blocks: How many times a compiled loop or an iterator has fetched more batches.
        read_seconds: Time spent reading, summed over threads and workers.
        wait_seconds: Time that the program spent waiting for batches.
        wait_share: The share of the time since the first block that was spent waiting.
        advice: What to change if that share is high.
    """

    records_read: int = 0
    records_skipped: int = 0
    blocks: int = 0
    read_seconds: float = 0.0
    wait_seconds: float = 0.0
    wait_share: float = 0.0
    advice: str = ""

    def __str__(self) -> str:
        facts = f"waited {self.wait_seconds:.2f} s for batches"
        if self.records_skipped:
            facts += f", and skipped {self.records_skipped:,} records"
        if self.wait_seconds < _NEGLIGIBLE_SECONDS or (
            self.blocks > 1 and self.wait_share <= _BOTTLENECK
        ):
            return f"{facts}; input is not the bottleneck"
        if self.blocks <= 1:  # The first block can never be read ahead.
            return (
                f"{facts}; it is too early to tell whether input is the bottleneck. If so: "
                f"{self.advice}"
            )
        return (
            f"{facts}, {self.wait_share:.0%} of the time since the first batch; input is the "
            f"bottleneck: {self.advice}"
        )


class Cost(NamedTuple):
    """What it took to read one result."""

    records: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0


class Counters:
    """The running totals behind `Stats`. Any thread may add to them."""

    def __init__(self, *, processes: int, when_computing: str, when_waiting: str) -> None:
        self._processes = processes
        self._advice = when_computing, when_waiting
        self._lock = threading.Lock()
        self._read = self._skipped = self._blocks = 0
        self._read_seconds = self._cpu_seconds = self._wait_seconds = 0.0
        self._first_wait = self._first_time = self._last_time = 0.0

    def add_cost(self, cost: Cost) -> None:
        with self._lock:
            self._read += cost.records
            self._read_seconds += cost.seconds
            self._cpu_seconds += cost.cpu_seconds

    def add_wait(self, since: float) -> None:
        with self._lock:
            self._last_time = time.perf_counter()
            self._wait_seconds += self._last_time - since
            if not self._blocks:
                self._first_wait, self._first_time = self._wait_seconds, self._last_time
            self._blocks += 1

    def add_skipped(self, count: int) -> int:
        """Adds to the count, and returns the previous total."""
        with self._lock:
            self._skipped += count
            return self._skipped - count

    def snapshot(self) -> Stats:
        with self._lock:
            elapsed = self._last_time - self._first_time
            wait_share = (self._wait_seconds - self._first_wait) / elapsed if elapsed else 0.0
            # Threads that wait for the GIL use no CPU time, although their process is busy. So
            # compare with the processes' time too.
            available = min(self._read_seconds, (elapsed + self._first_wait) * self._processes)
            computing = self._cpu_seconds > _COMPUTING * available
            return Stats(
                self._read,
                self._skipped,
                self._blocks,
                self._read_seconds,
                self._wait_seconds,
                min(wait_share, 1.0),
                self._advice[0 if computing else 1],
            )
