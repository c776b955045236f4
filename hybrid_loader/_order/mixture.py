"""Rows from several sources, in proportions that hold for every prefix of the sequence.

The sources are the leaves of a balanced binary tree. Of the first n rows that reach a node, n times
the right side's proportion go right, rounded to the nearest integer. One walk down the tree
therefore gives a row's source, and how many earlier rows came from that source. Each level adds at
most half a row of error.
"""

import dataclasses
import functools
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._order import words
from hybrid_loader._order.base import Located, Order, digest
from hybrid_loader._order.epochs import EpochOrder
from hybrid_loader._order.permutation import Walk, walk_in_numpy
from hybrid_loader._order.words import U32, Array, Use

MAX_ROWS = 2**62
_ONE = 2**64
"""Proportions are fixed-point numbers with this denominator."""
_U64 = np.uint64


class Stage(NamedTuple):
    row: int
    proportions: tuple[Fraction, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class MixOrder(Order):
    parts: tuple[EpochOrder, ...]
    """The order of each source, with a batch size of 1."""
    stages: tuple[Stage, ...]
    batch_size: int
    num_records = None
    repeats = True

    @property
    def in_order(self) -> bool:
        return all(part.in_order for part in self.parts)

    @property
    def open_records(self) -> int:
        return sum(part.open_records for part in self.parts)

    def describe(self) -> dict[str, Any]:
        first, *later = ([x.row, list(map(str, x.proportions))] for x in self.stages)
        found = {"sizes": [x.num_records for x in self.parts], "weights": first[1], "stages": later}
        parts = [part.describe() for part in self.parts]
        if chunked := next(filter(None, parts), None):
            chunks = ",".join(part.get("chunks", "") for part in parts)
            found |= chunked | {"chunks": digest(chunks.encode())}
        return found

    def rebatched(self, step: int, batch_size: int) -> tuple[int, int]:
        return divmod(step * batch_size, self.batch_size)

    def locate(self, seed: Array, steps: Array, rows: Array, walk: Walk = walk_in_numpy) -> Located:
        numbers = steps[:, None].astype(_U64) * _U64(self.batch_size) + rows
        sources, taken = self._walk(numbers.reshape(-1))
        indices, epochs = np.empty(numbers.size, np.int64), np.empty(numbers.size, np.int64)
        keys, counts = np.empty(numbers.size), np.bincount(sources, minlength=len(self.parts))
        by_source = sources.astype(np.min_scalar_type(len(self.parts))).argsort(kind="stable")
        seeds = np.stack(words.derive(seed, Use.MIX, np.arange(len(self.parts), dtype=U32)), 1)
        start = stop = 0
        for part, count, own_seed in zip(self.parts, counts.tolist(), seeds, strict=True):
            if count:
                own = by_source[stop : (stop := stop + count)]
                epoch, position = np.divmod(taken[own], _U64(part.num_records))
                found = part.arrange_wide(own_seed, epoch, position)
                indices[own], epochs[own] = start + found.indices.astype(np.int64), epoch
                keys[own] = (
                    found.indices / part.num_records
                    if found.worker_key is None
                    else found.worker_key
                )
            start += part.num_records
        indices, epochs, keys = (x.reshape(numbers.shape) for x in (indices, epochs, keys))
        return Located(indices, self._live(steps[:, None]), (epochs, indices), keys)

    @functools.cached_property
    def _trees(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The tree of each stage, in which node k has the children 2k and 2k + 1.

        It returns each stage's first row, the proportion that goes right at each node, and how many
        rows each source supplied before the stage.
        """
        leaves = 1 << (len(self.parts) - 1).bit_length()
        firsts = [stage.row for stage in self.stages]
        rights, before = [], [[0] * leaves]
        for stage, stop in zip(self.stages, [*firsts[1:], firsts[-1]], strict=True):
            sums = [Fraction()] * leaves + [*stage.proportions, *[Fraction()] * leaves][:leaves]
            right, counts = [0] * leaves, [0, stop - stage.row]
            for node in range(leaves - 1, 0, -1):
                sums[node] = sums[2 * node] + sums[2 * node + 1]
                right[node] = min(_ONE - 1, round(_ONE * sums[2 * node + 1] / (sums[node] or 1)))
            for node in range(1, leaves):
                gone_right = (counts[node] * right[node] + _ONE // 2) // _ONE
                counts += [counts[node] - gone_right, gone_right]
            rights.append(right)
            before.append([a + b for a, b in zip(before[-1], counts[leaves:], strict=True)])
        return np.array(firsts, _U64), np.array(rights, _U64), np.array(before, _U64)

    def _walk(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's source, and how many earlier rows came from that source."""
        firsts, rights, before = self._trees
        stage = firsts.searchsorted(numbers, side="right") - 1
        leaves = rights.shape[1]
        node, counts = np.ones(len(numbers), np.intp), numbers - firsts[stage]
        for _ in range(leaves.bit_length() - 1):
            right = rights.take(stage * leaves + node)
            whole, rest = words.multiply_high(counts, right), counts * right
            gone_right = whole + (rest >> _U64(63))
            goes_right = rest + _U64(_ONE // 2) > ~right
            counts = np.where(goes_right, gone_right, counts - gone_right)
            node = 2 * node + goes_right
        sources = node - leaves
        return sources, before.take(stage * leaves + sources) + counts
