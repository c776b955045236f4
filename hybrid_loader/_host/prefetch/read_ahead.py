"""Guessing which blocks come next, and keeping a bounded number of them."""

import collections
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from hybrid_loader._host.executors.base import Executor
from hybrid_loader._host.prefetch.span import Pending, Seat
from hybrid_loader._host.reading.task import Block
from hybrid_loader._order.base import Purpose

_Series: TypeAlias = tuple[Purpose, int]
_Address: TypeAlias = tuple[_Series, int]

_READERS = 4
"""How many states get read-ahead before any has had to show that it comes back."""
_BUDGET_BYTES = 2**30
_EVICTIONS_REMEMBERED = 4096


class Demand(NamedTuple):
    """How a block is wanted."""

    chains: int = 1
    """How many chains run beside each other."""
    take: bool = False
    """Its steps go to the user, with no copy if nobody else holds the block."""
    seat: Seat | None = None
    """Where to put the block that this request adds to the read-ahead."""


class ReadAhead:
    """Blocks by purpose, seed and first step. The least recently needed go first.

    It keeps no cursor. Asking for a block starts the next `depth`, and lets go of the
    one before. The block itself stays, for the start of the next epoch or a replay.
    """

    def __init__(
        self,
        pool: Executor,
        plan: Callable[[Purpose, int, int, Seat | None], Pending],
        *,
        steps: int,
        depth: int,
        block_bytes: int,
    ) -> None:
        self._pool = pool
        self._plan = plan
        self._steps = steps
        self._depth = depth
        self._most = max(depth + 1, _BUDGET_BYTES // block_bytes)
        self._capacity = min(self._most, _READERS * (depth + 1))
        self._lock = threading.Lock()
        self._blocks: collections.OrderedDict[_Address, Pending] = collections.OrderedDict()
        self._starts: dict[_Series, set[int]] = {}
        self._evicted: collections.OrderedDict[_Address, None] = collections.OrderedDict()

    def claim(self, series: _Series, step: int, end: int, demand: Demand) -> Pending:
        """A block that holds `step`, with the blocks up to `end` started after it."""
        chains, take, seat = demand
        # Many chains keep the pool busy among themselves.
        depth = 0 if 2 * chains > max(self._most, 2) else -(-self._depth // chains)
        with self._lock:
            self._grow((chains + 1) * (depth + 1))
            start = self._find(series, step)
            found = self._blocks.get((series, start))
            if found and not found.block.share(step):
                self._drop((series, start))
                start = step
            elif not found and (series, start) in self._evicted:
                self._grow(self._capacity + depth + 1)  # A state came back: there are more.
            pending = self._keep((series, start))
            if not pending.done.is_set():
                self._pool.hurry(pending.jobs)
            pending.block.private = take and not pending.block.held
            pending.wanted = pending.block.held = True
            before = self._blocks.get((series, start - self._steps))
            if before and before.wanted:
                self._drop((series, start - self._steps))
            ahead = range(start + self._steps, end, self._steps)[:depth]
            for later in ahead:
                self._keep((series, later), seat if later == ahead[-1] else None)
            self._evict()
        return pending

    def release(self, block: Block) -> None:
        """An iterator is done with `block`, so the next epoch's may have the rest of it."""
        with self._lock:
            if block.private:
                block.private = block.held = False

    def peek(self, series: _Series, step: int) -> Pending | None:
        """The block that holds `step`, if it has been started."""
        with self._lock:
            found = self._blocks.get((series, self._find(series, step)))
            return found if found and step >= found.block.spent else None

    def forget(self, series: _Series | None = None) -> None:
        """Drops the blocks of one series or of all, so that they are read anew."""
        with self._lock:
            for address in [key for key in self._blocks if series in (None, key[0])]:
                self._drop(address)

    def _grow(self, capacity: int) -> None:
        self._capacity = min(self._most, max(self._capacity, capacity))

    def _find(self, series: _Series, step: int) -> int:
        starts = self._starts.get(series, ())
        if step in starts:
            return step
        return max((start for start in starts if 0 < step - start < self._steps), default=step)

    def _keep(self, address: _Address, seat: Seat | None = None) -> Pending:
        if address not in self._blocks:
            series, start = address
            self._blocks[address] = self._plan(*series, start, seat)
            self._starts.setdefault(series, set()).add(start)
            self._evicted.pop(address, None)
            self._pool.submit(self._blocks[address].jobs)
        self._blocks.move_to_end(address)
        return self._blocks[address]

    def _evict(self) -> None:
        while len(self._blocks) > self._capacity:
            address, pending = next(iter(self._blocks.items()))
            self._drop(address)
            if not pending.wanted:
                self._evicted[address] = None
                if len(self._evicted) > _EVICTIONS_REMEMBERED:
                    self._evicted.popitem(last=False)

    def _drop(self, address: _Address) -> None:
        series, start = address
        pending = self._blocks.pop(address)
        self._starts[series].remove(start)
        if not self._starts[series]:
            del self._starts[series]
        if not pending.wanted:
            self._pool.cancel(pending.jobs)
