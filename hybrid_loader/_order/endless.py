"""The elements of a stream or an endless dataset, one after another."""

import dataclasses

import numpy as np

from hybrid_loader._order.base import Located, Order
from hybrid_loader._order.permutation import Walk, walk_in_numpy
from hybrid_loader._order.words import U32, Array


@dataclasses.dataclass(frozen=True, eq=False)
class EndlessOrder(Order):
    batch_size: int
    num_records = None

    @property
    def in_order(self) -> bool:
        return True

    def rebatched(self, step: int, batch_size: int) -> tuple[int, int]:
        return divmod(step * batch_size, self.batch_size)

    def locate(self, seed: Array, steps: Array, rows: Array, walk: Walk = walk_in_numpy) -> Located:
        steps = steps[:, None]
        indices = steps.astype(np.uint64) * self.batch_size + rows
        return Located(indices, self._live(steps), (steps * U32(0), indices))
