"""Every record once an epoch, in storage order or shuffled."""

import dataclasses
import functools
from typing import Literal, TypeAlias

import numpy as np

from hybrid_loader._core.limits import MAX_NARROW_RECORDS, MAX_STEPS
from hybrid_loader._core.requests import Purpose
from hybrid_loader._order import words
from hybrid_loader._order.base import Located, Order
from hybrid_loader._order.permutation import RoundKeys, Walk, permute, round_keys, walk_in_numpy
from hybrid_loader._order.words import U32, Array, Use

Remainder: TypeAlias = Literal["pad", "drop", "wrap"]


@dataclasses.dataclass(frozen=True, eq=False)
class EpochOrder(Order):
    num_records: int
    batch_size: int
    shuffle: bool = False
    remainder: Remainder = "pad"
    end: int = MAX_STEPS
    traceable = True

    @property
    def steps_per_epoch(self) -> int:
        if self.remainder == "drop":
            return self.num_records // self.batch_size
        return -(-self.num_records // self.batch_size)

    @property
    def pads(self) -> bool:
        return self.remainder == "pad" and bool(self.num_records % self.batch_size)

    @property
    def in_order(self) -> bool:
        return not self.shuffle

    def real_rows(self, step: int) -> int:
        if not self.pads:
            return self.batch_size
        return min(
            self.batch_size, self.num_records - step % self.steps_per_epoch * self.batch_size
        )

    def real_counts(self, seed: int, steps: range) -> np.ndarray:
        if not self.pads:
            return super().real_counts(seed, steps)
        offsets = np.arange(steps.start, steps.stop) % self.steps_per_epoch
        return np.minimum(self.batch_size, self.num_records - offsets * self.batch_size)

    def rebatched(self, step: int, batch_size: int) -> tuple[int, int] | None:
        if self.remainder == "wrap":
            return divmod(step * batch_size, self.batch_size)
        epoch, offset = divmod(
            step, dataclasses.replace(self, batch_size=batch_size).steps_per_epoch or 1
        )
        offset, row = divmod(offset * batch_size, self.batch_size)
        return epoch * self.steps_per_epoch + offset, row

    def locate(self, seed: Array, steps: Array, rows: Array, walk: Walk = walk_in_numpy) -> Located:
        size, live = self.num_records, self._live(steps[:, None])
        wide = U32 if size <= MAX_NARROW_RECORDS else np.uint64
        steps, rows, count = steps[:, None].astype(wide), rows[None, :].astype(wide), wide(size)
        if self.remainder == "wrap":
            if wide is U32:
                epoch, start = words.divide_product(steps, self.batch_size, size)
            else:
                epoch, start = divmod(steps * self.batch_size, count)
            laps = (start + rows) // count
            epoch, position, mask = epoch + laps, start + rows - laps * count, live
        else:
            epoch, offset = divmod(steps, wide(self.steps_per_epoch))
            position = offset * wide(self.batch_size) + rows
            mask = live & (position < count)
            if self.pads:
                repeated = rows % wide(size % self.batch_size)
                position = position - (position >= count).astype(wide) * (rows - repeated)
        return self.arrange(seed, epoch.astype(U32), position, rows, walk)._replace(mask=mask)

    def arrange(
        self, seed: Array, epoch: Array, position: Array, rows: Array, walk: Walk = walk_in_numpy
    ) -> Located:
        """The records at these positions of these uint32 epochs, for these `rows` of a batch."""
        if self.shuffle:
            size = self.num_records
            keys = (_keys_on_host if isinstance(epoch, np.ndarray) else _keys)(seed, epoch, size)
            position = permute(keys, position, size, walk)
        return Located(position, np.True_, (epoch, position))

    def arrange_wide(self, seed: np.ndarray, epoch: np.ndarray, position: np.ndarray) -> Located:
        """`arrange` on the host, for uint64 arrays and a batch size of 1."""
        position = position.astype(U32) if self.num_records <= MAX_NARROW_RECORDS else position
        return self.arrange(seed, epoch.astype(U32), position, np.zeros(1, U32))


def order_for(purpose: Purpose, order: Order) -> Order:
    """The order to use for a purpose. `map` and `reduce` make one pass in record order."""
    if purpose is Purpose.STEPS or order.num_records is None:
        return order
    plain = EpochOrder(order.num_records, order.batch_size)
    return dataclasses.replace(plain, end=plain.steps_per_epoch)


def _keys(seed: Array, epoch: Array, size: int) -> RoundKeys:
    return round_keys(words.derive(seed, Use.SHUFFLE, epoch), size)


def _keys_on_host(seed: Array, epoch: Array, size: int) -> RoundKeys:
    """Like `_keys`, but computed once for each epoch, as they cost more than a block's indices."""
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
