"""The units of reading: a task asks for slots, and parts report on them as they are filled.

A slot is the place of one element of the source. Slots run through this process's rows step
by step, from step 0, or are one a step if the elements are batches.
"""

import dataclasses
from collections.abc import Generator
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from hybrid_loader._core.errors import Failure
from hybrid_loader._core.requests import Series


class Indices(NamedTuple):
    """The order for consecutive slots. Those that are masked name a real record too."""

    records: np.ndarray
    mask: np.ndarray
    counters: np.ndarray | None
    """int[slots, 2], which key a `RandomMap`."""
    shares: np.ndarray | None
    """See `Located.share`."""

    def cut(self, first: int, last: int) -> "Indices":
        return self.at(slice(first, last))

    def at(self, which: slice | np.ndarray) -> "Indices":
        counters, shares = (x if x is None else x[which] for x in (self.counters, self.shares))
        return Indices(self.records[which], self.mask[which], counters, shares)


@dataclasses.dataclass(eq=False)
class Task:
    """The slots from `first` up to `last`."""

    series: Series
    first: int
    last: int
    """Another thread lowers this to stop the task, which looks at it before each record."""
    by_batch: bool
    """Someone takes the batches one by one, so each is reported as soon as it is whole."""
    starts_span: bool = False
    excerpt: Any = None
    """The elements of a stream, if another has read them."""


@dataclasses.dataclass
class Part:
    """Says that the slots from `first` up to `last` are filled or padded."""

    first: int
    last: int
    failure: Failure | None = None
    """Why the task ends at `last`."""
    skipped: list[tuple[int, Failure]] = dataclasses.field(default_factory=list)
    loose: dict[int, Any] = dataclasses.field(default_factory=dict)
    """By step, the batches that do not fit the rows. Their rows hold only the mask."""
    end: int | None = None
    """The first slot past the end of a stream."""
    notices: frozenset[str] = frozenset()
    records_read: int = 0
    text_bytes: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0

    def extend(self, following: "Part") -> None:
        self.last, self.failure, self.end = following.last, following.failure, following.end
        self.skipped += following.skipped
        self.loose |= following.loose
        self.notices |= following.notices
        self.records_read += following.records_read
        self.text_bytes += following.text_bytes
        self.seconds += following.seconds
        self.cpu_seconds += following.cpu_seconds


Parts: TypeAlias = Generator[Part, None, None]


class Reader(Protocol):
    def read(self, task: Task, indices: Indices, out: list[np.ndarray]) -> Parts:
        """Fills `out`, the task's rows of each leaf and of a false mask.

        It reports a bad record in a part, and does not raise.
        """

    def close(self) -> None: ...
