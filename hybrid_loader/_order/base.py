"""What every order gives: the record in each row at each step."""

import abc
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from hybrid_loader._core.limits import MAX_STEPS
from hybrid_loader._order.permutation import Walk, walk_in_numpy
from hybrid_loader._order.words import U32, Array


class Located(NamedTuple):
    """Arrays that broadcast to [steps, rows].

    A masked row names a real record too: a short batch repeats its own rows in turn.
    """

    indices: Array
    mask: Array
    counter: tuple[Array, Array]
    """Two numbers that, with the seed, key a `RandomMap` on this row."""
    share: Array | None = None
    """Spread evenly from 0 to 1, and close together for the rows that draw on one chunk.
    Workers divide the rows by it. None stands for the index over the number of records."""


class OrderError(ValueError):
    """The user's part of an order has failed, for the epoch that starts at `step`."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


class Order(abc.ABC):
    """A pure function from (seed, step, row) to a record index."""

    num_records: int | None
    """None if the source has no end that is known."""
    batch_size: int
    end = MAX_STEPS
    """The first step that has no batch."""
    repeats = False
    """True if a record may come twice before another has come once."""
    is_cheap = True
    """False if it should not be worked out for steps that nobody may take."""
    has_short_batches = False
    """True if any step may have masked rows, which `real_rows` does not tell."""
    traceable = False
    """True if `locate` runs on JAX's tracers, as resident data needs."""

    @property
    def steps_per_epoch(self) -> int | None:
        return None if self.num_records is None else -(-self.num_records // self.batch_size)

    @property
    def in_order(self) -> bool:
        """True if records come as they lie in storage."""
        return False

    @property
    def open_records(self) -> int:
        """The most records in the chunks that it draws from at once, or 0 if it knows of none."""
        return 0

    @abc.abstractmethod
    def locate(self, seed: Array, steps: Array, rows: Array, walk: Walk = walk_in_numpy) -> Located:
        """The records in uint32[R] rows at uint32[S] steps, for a uint32[2] seed."""

    def describe(self) -> dict[str, Any]:
        """What a checkpoint must hold of it beyond the loader's options, as JSON values."""
        return {}

    def describe_like(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """What this checkpoint would hold, if it were of this order."""
        return self.describe()

    def digest_at(self, seed: int, step: int) -> str | None:
        """Of the epoch that this step is in the middle of, if the user's code decides it."""
        return None

    def rebatched(self, step: int, batch_size: int) -> tuple[int, int] | None:
        """For a step of the same order with another batch size: the step here that holds its
        first record, and that record's row. None if the order depends on the batch size."""
        return None

    @property
    def pads(self) -> bool:
        """True if some batch has masked rows."""
        return False

    def real_rows(self, step: int) -> int:
        """How many rows of the step's batch, counted from the first, get a record."""
        return self.batch_size

    def real_counts(self, seed: int, steps: range) -> np.ndarray:
        """Like `real_rows` for each of these steps, and right for every order."""
        return np.full(len(steps), self.batch_size)

    @property
    def tables(self) -> Any:
        """The large arrays that `locate` reads, which a program takes as arguments."""
        return None

    def with_tables(self, tables: Any) -> Self:
        return self

    def _live(self, steps: Array) -> Array:
        return steps < U32(min(self.end, MAX_STEPS))


def digest(data: bytes | memoryview) -> str:
    """What a checkpoint holds in the place of a long table."""
    return hashlib.sha256(data).hexdigest()[:32]
