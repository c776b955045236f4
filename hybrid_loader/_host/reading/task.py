"""The units of reading: a task asks for a part, and parts make a block."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hybrid_loader._host.errors import Failure
from hybrid_loader._order.base import Purpose

Room = Callable[[], list[np.ndarray]]
"""Gives the rows to which a part's leaves will be copied. A reader may as well use them."""


class Task(NamedTuple):
    """Slots `first` to `last` (exclusive) of the block that starts at `step`.

    A slot is the place of one element of the source. A block's slots run through this
    process's rows step by step, or are one a step if the elements are batches.
    """

    purpose: Purpose
    seed: int
    step: int
    first: int
    last: int
    into: Room | None = None


@dataclasses.dataclass
class Part:
    """The padded rows of a task. Slots are counted from the start of the block."""

    leaves: list[np.ndarray] = dataclasses.field(default_factory=list)
    mask: np.ndarray | None = None
    failure: tuple[int, Failure] | None = None
    """The first slot that failed. The steps before it are whole."""
    skipped: list[tuple[int, Failure]] = dataclasses.field(default_factory=list)
    end: int | None = None
    """The first slot past the end of a stream."""
    records_read: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0


@dataclasses.dataclass
class Block:
    """This process's rows of `cache_size` steps, as [cache_size, rows, ...] arrays.

    Steps from `start` up to `stop` are good. Only `hand_over` lets anyone write.
    """

    start: int
    stop: int
    leaves: list[np.ndarray]
    mask: np.ndarray
    failure: Failure | None = None
    """Why step `stop` has no batch."""
    skipped: dict[int, list[Failure]] = dataclasses.field(default_factory=dict)
    end: int | None = None
    """The first step past the end of a stream."""
    held: bool = False
    """Someone has had this block, and may still read from it."""
    private: bool = False
    """That is one iterator, and nobody else."""
    spent: int = 0
    """Steps before this one belong to the user, who may have written to them."""
    seat: tuple[list[np.ndarray] | None, int] = None, 0
    """The arrays of the `Stack` that it lies in, and its chain there."""

    @property
    def arrays(self) -> list[np.ndarray]:
        return [*self.leaves, self.mask]

    # These two run in different threads without a lock. Each writes its field before it
    # reads the other's, so a step is never both handed over and shared.
    def hand_over(self, step: int) -> bool:
        """True if the user may have this step's rows themselves, and not a copy."""
        if self.private:
            self.spent = step + 1
        return self.private

    def share(self, step: int) -> bool:
        """Stops the handing over. True if the steps from `step` on are untouched."""
        self.private = False
        return step >= self.spent
