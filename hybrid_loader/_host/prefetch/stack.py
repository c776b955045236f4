"""The blocks of several chains, side by side in one set of arrays."""

import functools
from collections.abc import Sequence

import numpy as np

from hybrid_loader._host.reading.plan import ReadPlan
from hybrid_loader._host.reading.task import Block


class Stack:
    """Room into which chains that move in step are read ahead.

    The device takes all their blocks as one array, and this saves the copy that joining
    them would take.
    """

    def __init__(self, plan: ReadPlan, chains: int, steps: int) -> None:
        self._plan = plan
        self._axes = chains, steps

    @functools.cached_property
    def arrays(self) -> list[np.ndarray]:
        """The leaves and then the mask, each [chains, steps, rows, ...]."""
        return self._plan.empty_block(*self._axes)

    def seat(self, block: Block, chain: int) -> None:
        """Gives a block that is still to be read its place here."""
        *block.leaves, block.mask = (array[chain] for array in self.arrays)
        block.seat = self.arrays, chain


def stacked(blocks: Sequence[Block]) -> list[np.ndarray]:
    """The blocks' leaves and masks on a new first axis, with no copy if they lie so already."""
    columns = zip(*(block.arrays for block in blocks), strict=True)
    if len(blocks) == 1:
        return [array[None] for (array,) in columns]
    arrays, _ = blocks[0].seat
    in_place = all(x.seat[0] is arrays and x.seat[1] == chain for chain, x in enumerate(blocks))
    if arrays and in_place and len(arrays[0]) == len(blocks):
        return arrays
    return [np.stack(column) for column in columns]
