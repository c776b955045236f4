"""Where an iterator gets the arrays of a step: from the host's blocks, or a gather."""

from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._host.reading.task import Block
from hybrid_loader._loader.assembly import Components

_SPLIT_STEPS = 128


class Split(NamedTuple):
    """Steps of a block as the user gets them, which need only `Block.hand_over`."""

    block: Block
    results: dict[int, Any]


class Taken(NamedTuple):
    """The arrays of a step, which are the user's to keep."""

    arrays: list[Any]
    """The leaves, and then the mask."""
    holes: np.ndarray | None
    """This process's rows of the mask, on the host, unless they are all true."""


class HostFeed:
    """Takes steps out of blocks: as views, or as copies if someone else has the block too."""

    def __init__(self, components: Components) -> None:
        self._host, self._placement = components.host, components.placement
        self._on_device = components.on_device
        self._treedef = components.schema.treedef
        self._splits = not components.on_device and _is_built_in(self._treedef)
        self._block: Block | None = None
        self._seed = 0
        self._mask = b""
        self._sent: tuple[tuple[int, int], Block, Taken] | None = None

    def one(self, seed: int, step: int, last: bool) -> Taken | None:
        """None past the end of a stream. Unless `last`, the next step's transfer starts."""
        sent, self._sent = self._sent, None
        if sent and sent[0] == (seed, step):
            _, block, taken = sent
        elif found := self._take(seed, step):
            block, taken = found
        else:
            return None
        self._host.delivered(block, step, step + 1)
        if last:
            self._block = None
            self._host.release(block)
        elif self._on_device:
            at_hand = self._holds(seed, step + 1) or self._host.is_ready(seed, step + 1)
            if at_hand and (found := self._take(seed, step + 1)):
                self._sent = (seed, step + 1), *found
        return taken

    def split(self, step: int, stop: int, masks: bool) -> Split | None:
        """The full steps that follow `step`, which was just taken, built in one go.

        Between two training steps the CPU's caches are cold, and that costs several times
        as much. `step` must be full too, for the host to know that not all records fail.
        """
        block = self._block
        if block is None or not (self._splits and block.private):
            return None
        stop = min(stop, block.stop, step + _SPLIT_STEPS)
        steps = range(step + 1, self._first_not_full(block, step, stop))
        if not steps:
            return None
        offsets = slice(steps.start - block.start, steps.stop - block.start)
        views = zip(*[leaf[offsets] for leaf in block.leaves], strict=True)
        batches = map(self._treedef.unflatten, views)
        results = zip(batches, block.mask[offsets].copy(), strict=True) if masks else batches
        return Split(block, dict(zip(steps, results, strict=True)))

    def stack(self, seed: int, step: int, count: int) -> list[Any] | None:
        """The arrays of `count` steps, or of fewer at the end of a stream."""
        spans, stop = [], step + count
        while step < stop and (block := self._load(seed, step)):
            spans.append((block, step, min(stop, block.stop, block.end or block.stop)))
            step = spans[-1][2]
        for span in spans:
            self._host.delivered(*span)
        pieces = [
            [array[start - block.start : end - block.start] for array in block.arrays]
            for block, start, end in spans
        ]
        arrays = [np.concatenate(column) for column in zip(*pieces, strict=True)]
        return (self._placement.put(arrays, 1) if self._on_device else arrays) if spans else None

    def _take(self, seed: int, step: int) -> tuple[Block, Taken] | None:
        block = self._load(seed, step)
        if block is None:
            return None
        offset = step - block.start
        if block.hand_over(step):
            arrays = [leaf[offset] for leaf in block.leaves]
        else:
            arrays = [leaf[offset].copy() for leaf in block.leaves]
        arrays.append(block.mask[offset].copy())
        holes = None if self._first_not_full(block, step, step + 1) > step else block.mask[offset]
        return block, Taken(self._placement.put(arrays) if self._on_device else arrays, holes)

    def _first_not_full(self, block: Block, start: int, stop: int) -> int:
        """The first of these steps that has a masked row, or else `stop`."""
        rows = block.mask.shape[1]
        hole = self._mask.find(0, (start - block.start) * rows, (stop - block.start) * rows)
        return stop if hole < 0 else block.start + hole // rows

    def _holds(self, seed: int, step: int) -> bool:
        block = self._block
        if block is None or seed != self._seed:
            return False
        return block.start <= step < block.stop and step >= block.spent

    def _load(self, seed: int, step: int) -> Block | None:
        if not self._holds(seed, step):
            self._block = None
            self._block = self._host.block(seed, step)
            self._seed, self._mask = seed, self._block.mask.tobytes()
        block = self._block
        assert block is not None
        return None if block.end is not None and step >= block.end else block


def _is_built_in(treedef: Any) -> bool:
    """False if to build a batch runs the user's code, which must wait for its step."""
    node = treedef.node_data()
    return not node or (
        node[0] in (dict, list, tuple) and all(map(_is_built_in, treedef.children()))
    )


class ResidentFeed:
    """Gathers each step on the device."""

    def __init__(self, components: Components) -> None:
        self._compiled, self._order = components.compiled, components.order

    def one(self, seed: int, step: int, last: bool) -> Taken:
        real, size = self._order.real_rows(step), self._order.batch_size
        return Taken(
            self._compiled.gather(seed, step), None if real == size else np.arange(size) < real
        )

    def stack(self, seed: int, step: int, count: int) -> list[Any]:
        return self._compiled.gather(seed, step, count)
