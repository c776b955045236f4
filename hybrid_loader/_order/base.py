"""The base class of all orders, which say which record is in each row at each step."""

import abc
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from hybrid_loader._core.limits import MAX_STEPS
from hybrid_loader._order.permutation import Walk, walk_in_numpy
from hybrid_loader._order.words import U32, Array


class Located(NamedTuple):
    """The records of some steps, as arrays that broadcast to [steps, rows].

    A masked row has a valid index too: a short batch cycles through its own rows.
    """

    indices: Array
    mask: Array
    counter: tuple[Array, Array]
    """Two numbers that, with the loader's seed, seed a `RandomMap`'s generator for this row."""
    worker_key: Array | None = None
    """A number from 0 to 1 that decides which worker reads the row.

    The numbers are spread evenly, and rows from the same chunk have similar ones. None means the
    index divided by the number of records.
    """


class OrderError(ValueError):
    """The user's sampler has failed for the epoch that starts at `step`."""

    def __init__(self, message: str, step: int = 0) -> None:
        super().__init__(message)
        self.step = step


class Order(abc.ABC):
    """A pure function from (seed, step, row) to a record index."""

    num_records: int | None
    """None if the source is endless or its length is unknown."""
    batch_size: int
    end = MAX_STEPS
    """The first step that has no batch."""
    repeats = False
    """True if a record may come twice before another has come once."""
    positions_ahead = 2**16
    """How many rows are worth evaluating at once, before any step asks for them."""
    runs_user_code = False
    """True if evaluating an epoch may be slow or may fail, so it waits until a task needs it."""
    has_short_batches = False
    """True if any step may have masked rows that `real_rows` does not account for."""
    traceable = False
    """True if `locate` works on JAX tracers, which resident data requires."""

    @property
    def steps_per_epoch(self) -> int | None:
        return None if self.num_records is None else -(-self.num_records // self.batch_size)

    @property
    def in_order(self) -> bool:
        """True if records are read in storage order."""
        return False

    @property
    def open_records(self) -> int:
        """The most records that the chunks open at one time can hold, or 0 with no chunks."""
        return 0

    @abc.abstractmethod
    def locate(self, seed: Array, steps: Array, rows: Array, walk: Walk = walk_in_numpy) -> Located:
        """The records in uint32[R] rows at uint32[S] steps, for a uint32[2] seed."""

    def describe(self) -> dict[str, Any]:
        """The JSON values that a checkpoint needs, beyond the options, to identify this order."""
        return {}

    def describe_like(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Like `describe`, but for comparison with the checkpoint `saved`, whose seed it uses."""
        return self.describe()

    def digest_at(self, seed: int, step: int) -> str | None:
        """A digest of the epoch that this step is partway through, if a user's sampler made it."""
        return None

    def rebatched(self, step: int, batch_size: int) -> tuple[int, int] | None:
        """Converts a step of the same order with another batch size to a (step, row) of this one.

        That row holds the first record of the given step. It returns None if the sequence of
        records depends on the batch size.
        """
        return None

    @property
    def pads(self) -> bool:
        """True if some batch has masked rows."""
        return False

    def real_rows(self, step: int) -> int:
        """How many rows of the step's batch, counted from the first, get a record."""
        return self.batch_size

    def real_counts(self, seed: int, steps: range) -> np.ndarray:
        """Like `real_rows` for each of these steps, but also correct with `has_short_batches`."""
        return np.full(len(steps), self.batch_size)

    @property
    def tables(self) -> Any:
        """The large arrays that `locate` reads, which compiled programs take as arguments."""
        return None

    def with_tables(self, tables: Any) -> Self:
        """The same order with other arrays as its `tables`, such as tracers."""
        return self

    def _live(self, steps: Array) -> Array:
        """True for each step that is before the end of the order."""
        return steps < U32(min(self.end, MAX_STEPS))


def digest(data: bytes | memoryview) -> str:
    """A short hash that a checkpoint stores instead of a long table."""
    return hashlib.sha256(data).hexdigest()[:32]
