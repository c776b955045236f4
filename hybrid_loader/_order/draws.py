"""Independent draws with replacement, uniform or weighted."""

import dataclasses
from typing import Any, NamedTuple, Self

import numpy as np

from hybrid_loader._order.base import Located, Order, digest
from hybrid_loader._order.permutation import Walk, walk_in_numpy
from hybrid_loader._order.words import U32, Array, Key, Use, derive, mix, multiply_high, salt

_FULL = 2**32


class AliasTable(NamedTuple):
    """Walker's alias table: a draw of i stays i if a random uint32 is below `keep[i]`."""

    keep: Array
    alias: Array


@dataclasses.dataclass(frozen=True, eq=False)
class DrawOrder(Order):
    num_records: int
    batch_size: int
    table: AliasTable | None = None
    repeats = True
    traceable = True

    def locate(self, seed: Array, steps: Array, rows: Array, walk: Walk = walk_in_numpy) -> Located:
        steps, rows = steps[:, None], rows[None, :]
        indices = _draw(derive(seed, Use.DRAW, steps), rows, self.num_records, self.table)
        return Located(indices, self._live(steps), (steps, rows))

    def describe(self) -> dict[str, Any]:
        if self.table is None:
            return {}
        words = np.concatenate(self.table).astype("<u4")
        return {"weights": digest(words.data)}

    @property
    def tables(self) -> AliasTable | None:
        return self.table

    def with_tables(self, tables: AliasTable | None) -> Self:
        return dataclasses.replace(self, table=tables)


def build_alias_table(weights: np.ndarray) -> AliasTable:
    """Builds the table for up to 2^31 finite, non-negative float64 weights, not all zero.

    The weights are rounded to integers, so every platform builds the same table, and a record of
    weight zero is never drawn.
    """
    size = len(weights)
    scaled = weights / weights.max()
    # `cumsum` adds in a fixed order, while the order of `sum` depends on the NumPy build.
    masses = np.rint(scaled * (size * _FULL / np.cumsum(scaled)[-1])).astype(np.uint64)
    largest = masses.argmax()
    masses[largest] = int(masses[largest]) + size * _FULL - int(masses.sum())

    light, heavy = np.flatnonzero(masses < _FULL), np.flatnonzero(masses >= _FULL)
    # Lay the light records' deficits and the heavy ones' surpluses along two lines.
    # A deficit is filled by the surplus in which it starts, and a heavy record that
    # gives too much that way is filled by the next heavy one.
    deficit_edges = np.cumsum(np.r_[np.uint64(0), _FULL - masses[light]])
    surplus_ends = np.cumsum(masses[heavy] - _FULL)
    donors = np.searchsorted(surplus_ends, deficit_edges[:-1], side="right")
    overdrawn = deficit_edges[np.searchsorted(deficit_edges, surplus_ends)] - surplus_ends

    keep, alias = np.empty(size, U32), np.empty(size, U32)
    keep[light], alias[light] = masses[light], heavy[donors]
    keep[heavy] = np.where(overdrawn > 0, _FULL - overdrawn, 0)
    alias[heavy] = np.where(overdrawn > 0, np.roll(heavy, -1), heavy)
    return AliasTable(keep, alias)


def _draw(key: Key, rows: Array, size: int, table: AliasTable | None) -> Array:
    """One index in `range(size)` for each row, from the key of the row's step."""
    spread = mix(rows + key[0])

    def word(number: int) -> Array:
        return mix(spread ^ (mix(key[0] + salt(number)) + key[1]))

    high, low = word(0), word(1)
    if size >= _FULL:
        return (high.astype(np.uint64) << 32 | low) % size
    # The top word of a 96-bit product: floor(size * a 64-bit fraction).
    middle = high * U32(size)
    carry = middle + multiply_high(low, U32(size)) < middle
    indices = multiply_high(high, U32(size)) + carry.astype(U32)
    if table is None:
        return indices
    kept = (word(2) < table.keep[indices]).astype(U32)
    return kept * indices + (U32(1) - kept) * table.alias[indices]
