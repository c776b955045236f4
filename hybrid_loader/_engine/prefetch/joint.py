"""The blocks of several chains, side by side in one set of arrays."""

from collections.abc import Sequence

import numpy as np

from hybrid_loader._engine.prefetch.span import Piece, Span
from hybrid_loader._engine.reading.plan import ReadPlan


class JointBlocks:
    """Arrays into which chains that move in step are read ahead.

    The device takes all their blocks as one array. To copy them together at each refill
    makes 8 chains take 1.4 times as long.
    """

    def __init__(self, plan: ReadPlan, chains: int) -> None:
        self._plan, self._chains = plan, chains
        self._arrays: list[np.ndarray] = []
        self._free = set(range(chains))

    def place(self, span: Span, chain: int) -> None:
        """Has a new span read into this chain's block, if that is free and as long."""
        steps, plan = span.stop - span.start, self._plan
        self._arrays = self._arrays or plan.empty(self._chains, steps, len(plan.rows))
        if chain in self._free and self._arrays[-1].shape[1] == steps:
            self._free.remove(chain)
            span.arrays, span.joint = [x[chain] for x in self._arrays], (self._arrays, chain)


def join(blocks: Sequence[list[Piece]], steps: int, plan: ReadPlan) -> list[np.ndarray]:
    """The leaves and the mask as [blocks, steps, rows, ...], with no copy if they lie so."""
    firsts = [pieces[0] for pieces in blocks]
    if all(piece.stop - piece.start == steps for piece in firsts):
        if len(blocks) == 1:
            return [array[None] for array in firsts[0].arrays]
        arrays, _ = firsts[0].span.joint
        joints = [piece.span.joint for piece in firsts]
        in_place = all(x is arrays and place == chain for chain, (x, place) in enumerate(joints))
        if arrays and in_place and arrays[-1].shape[:2] == (len(blocks), steps):
            return arrays
    joined = plan.empty(len(blocks), steps, len(plan.rows))
    for chain, pieces in enumerate(blocks):
        start = pieces[0].start
        for piece in pieces:
            for target, array in zip(joined, piece.arrays, strict=True):
                target[chain, piece.start - start : piece.stop - start] = array
        for target in joined:
            target[chain, pieces[-1].stop - start :] = 0
    return joined
