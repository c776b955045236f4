"""Which record stands in which row at which step."""

import dataclasses
import enum
import functools
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from hybrid_loader._order import words
from hybrid_loader._order.draws import AliasTable, draw
from hybrid_loader._order.permutation import RoundKeys, Walk, permute, round_keys, walk_in_numpy
from hybrid_loader._order.words import U32, Array, Use

MAX_RECORDS = 2**48
MAX_STEPS = 2**31 - 1
MAX_NARROW_RECORDS = 2**31 - 1
"""The most records for which all the arithmetic fits 32-bit words."""

Remainder: TypeAlias = Literal["pad", "drop", "wrap"]


class Purpose(enum.IntEnum):
    """What batches are read for: a state's steps, or one pass in record order."""

    STEPS = enum.auto()
    REDUCE = enum.auto()
    MAP = enum.auto()


class Located(NamedTuple):
    """Arrays that broadcast to [steps, rows]. Masked rows name a real record too."""

    index: Array
    mask: Array
    epoch: Array


@dataclasses.dataclass(frozen=True, eq=False)
class Order:
    """The options that decide the order. `num_records` is None without epochs."""

    num_records: int | None
    batch_size: int
    shuffle: bool = False
    remainder: Remainder = "pad"
    replace: bool = False
    table: AliasTable | None = None
    end: int = MAX_STEPS
    """The first step that has no batch."""

    @property
    def steps_per_epoch(self) -> int | None:
        if self.num_records is None:
            return None
        if self.remainder == "drop" and not self.replace:
            return self.num_records // self.batch_size
        return -(-self.num_records // self.batch_size)

    @property
    def pads(self) -> bool:
        """True if the last batch of an epoch has masked rows."""
        uneven = (self.num_records or 0) % self.batch_size
        return bool(uneven) and self.remainder == "pad" and not self.replace

    def real_rows(self, step: int) -> int:
        """How many rows of the step's batch, counted from the first, get a record."""
        if self.num_records is None or not self.pads:
            return self.batch_size
        taken = step % -(-self.num_records // self.batch_size) * self.batch_size
        return min(self.batch_size, self.num_records - taken)

    def for_purpose(self, purpose: Purpose) -> "Order":
        """This order itself, or that of one pass over the same records."""
        if purpose is Purpose.STEPS:
            return self
        plain = Order(self.num_records, self.batch_size)
        return dataclasses.replace(plain, end=plain.steps_per_epoch or 0)

    def locate(self, seed: Array, steps: Array, rows: Array, walk: Walk = walk_in_numpy) -> Located:
        """The records in uint32[R] rows at uint32[S] steps, for a uint32[2] seed."""
        steps, rows = steps[:, None], rows[None, :]
        size = self.num_records
        live = steps < U32(min(self.end, MAX_STEPS))
        if size is None:
            index = steps.astype(np.uint64) * self.batch_size + rows
            return Located(index, live, steps * U32(0))
        if self.replace:
            key = words.derive(seed, Use.DRAW, steps)
            return Located(draw(key, rows, size, self.table), live, steps * U32(0))

        wide = U32 if size <= MAX_NARROW_RECORDS else np.uint64
        steps, rows, count = steps.astype(wide), rows.astype(wide), wide(size)
        if self.remainder == "wrap":
            if wide is U32:
                epoch, start = words.divide_product(steps, self.batch_size, size)
            else:
                epoch, start = divmod(steps * self.batch_size, count)
            laps = (start + rows) // count
            epoch, position, mask = epoch + laps, start + rows - laps * count, live
        else:
            epoch, offset = divmod(steps, wide(self.steps_per_epoch or 0))
            position = offset * wide(self.batch_size) + rows
            mask = live & (position < count)
            position = position.clip(None, count - wide(1))
        epoch = epoch.astype(U32)
        if not self.shuffle:
            return Located(position, mask, epoch)
        keys = (_keys_on_host if isinstance(epoch, np.ndarray) else _keys)(seed, epoch, size)
        return Located(permute(keys, position, size, walk), mask, epoch)


def _keys(seed: Array, epoch: Array, size: int) -> RoundKeys:
    return round_keys(words.derive(seed, Use.SHUFFLE, epoch), size)


def _keys_on_host(seed: Array, epoch: Array, size: int) -> RoundKeys:
    """The same as `_keys`, worked out once an epoch: they cost more than a block's indices."""
    first, last = int(epoch.min()), int(epoch.max())
    if first == last:
        return _keys_of_one_epoch(seed.tobytes(), first, size)
    if last - first >= epoch.size:
        return _keys(seed, epoch, size)
    which = (epoch - first).astype(np.intp)
    return [key[which] for key in _keys(seed, np.arange(first, last + 1, dtype=U32), size)]


@functools.lru_cache(1024)
def _keys_of_one_epoch(seed: bytes, epoch: int, size: int) -> RoundKeys:
    return [key.reshape(()) for key in _keys(np.frombuffer(seed, U32), U32(epoch), size)]


def step_limit_error(step: int) -> OverflowError:
    """The error for a step that the counter cannot hold."""
    return OverflowError(
        f"step {step} is outside the limit of 2^31 - 1 steps. Start again from step 0 "
        "with a new seed, or use a larger batch_size."
    )
