"""A keyed permutation of `range(size)` that needs no table.

It is a Feistel network on a grid whose width is a power of two, and which is just tall enough to
hold `size` values. Only about sqrt(size) values of the grid are out of range. These "strays" are
scrambled again until they are in range, which is known as cycle walking.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from hybrid_loader._order.words import U32, Array, Key, mix, salt

RoundKeys: TypeAlias = Sequence[Array]
Scramble: TypeAlias = Callable[[RoundKeys, Array], Array]
Walk: TypeAlias = Callable[[Scramble, RoundKeys, Array, int], Array]
"""Scrambles each value once, and again for as long as it is not below the size."""


def walk_in_numpy(scramble: Scramble, keys: RoundKeys, values: Array, size: int) -> Array:
    """The `Walk` for the host. After the first round it scrambles only the strays."""
    values = scramble(keys, values)
    strays = np.flatnonzero(values >= size)
    while len(strays):
        own = [np.broadcast_to(k, values.shape).flat[strays] if k.ndim else k for k in keys]
        values.flat[strays] = walked = scramble(own, values.flat[strays])
        strays = strays[walked >= size]
    return values


def _column_bits(size: int) -> int:
    return max(1, (size - 1).bit_length() // 2)


def grid_size(size: int) -> int:
    """How many values the network permutes: `size`, and the strays above it."""
    bits = _column_bits(size)
    return max(2, -(-size >> bits)) << bits


def round_keys(key: Key, size: int) -> RoundKeys:
    """Two keys for each pair of rounds.

    A pair of rounds mixes about as many bits as a column number has, so a small grid needs more
    pairs.
    """
    keys = []
    for pair in range(max(3, -(-20 // _column_bits(size)))):
        first = mix(key[0] + salt(pair)) + key[1]
        keys += [first, mix(first) + key[0]]
    return keys


def permute(keys: RoundKeys, positions: Array, size: int, walk: Walk) -> Array:
    """Where the permutation of `range(size)` with these keys sends `positions`."""
    if size == 1:
        return positions
    wide, bits = positions.dtype.type, _column_bits(size)
    height, last_column, one = U32(grid_size(size) >> bits), U32(2**bits - 1), U32(1)

    def scramble(keys: RoundKeys, values: Array) -> Array:
        row = (values >> wide(bits)).astype(U32)
        column = values.astype(U32) & last_column
        for first, second in zip(keys[::2], keys[1::2], strict=True):
            # Addition, unlike xor, can produce odd permutations too.
            column = (column + mix(row ^ first)) & last_column
            row = row + (mix(column ^ second) >> one)
            row = row - row // height * height  # NumPy vectorises this, but not `%`.
        return row.astype(wide) << wide(bits) | column.astype(wide)

    return walk(scramble, keys, positions, size)


def permute_each(keys: np.ndarray, positions: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Like `permute`, in NumPy only, but each position has its own uint32 key and size."""
    bits = np.maximum(1, np.frexp(sizes - 1)[1] // 2).astype(np.int64)
    heights = np.maximum(2, -(-sizes >> bits)).astype(U32)
    last_columns = ((1 << bits) - 1).astype(U32)

    def scramble(values: np.ndarray, own: slice | np.ndarray) -> np.ndarray:
        key, height, last_column = keys[own], heights[own], last_columns[own]
        row, column = (values >> bits[own]).astype(U32), values.astype(U32) & last_column
        for pair in range(4):
            column = (column + mix(row ^ (key + salt(2 * pair)))) & last_column
            row = (row + (mix(column ^ (key + salt(2 * pair + 1))) >> U32(1))) % height
        return row.astype(np.int64) << bits[own] | column

    values = scramble(positions, slice(None))
    strays = np.flatnonzero(values >= sizes)
    while len(strays):
        values[strays] = scramble(values[strays], strays)
        strays = strays[values[strays] >= sizes[strays]]
    return values
