"""A keyed permutation of `range(size)` that needs no table."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from hybrid_loader._order.words import U32, Array, Key, mix, salt

Scramble: TypeAlias = Callable[[Key, Array], Array]
Walk: TypeAlias = Callable[[Scramble, Key, Array, int], Array]
"""Scrambles each value once, and again for as long as it is not below the size."""


def walk_in_numpy(scramble: Scramble, key: Key, values: Array, size: int) -> Array:
    """The `Walk` of the host, which goes on with the stray values alone."""
    values = scramble(key, values)
    while (stray := values >= size).any():
        high, low = (np.broadcast_to(word, values.shape)[stray] for word in key)
        values[stray] = scramble((high, low), values[stray])
    return values


def permute(key: Key, positions: Array, size: int, walk: Walk) -> Array:
    """Where the permutation of `range(size)` with this key sends `positions`.

    It is a Feistel network on a grid that is a power of two wide and just tall
    enough, so fewer than sqrt(size) values fall outside the range and walk on.
    """
    if size == 1:
        return positions
    bits = max(1, (size - 1).bit_length() // 2)
    height = max(2, -(-size >> bits))
    # A pair of rounds hides about `bits` bits, so a small grid needs more of them.
    pairs = max(3, -(-20 // bits))
    wide = positions.dtype.type
    last_column = U32(2**bits - 1)

    def scramble(key: Key, values: Array) -> Array:
        row = (values >> wide(bits)).astype(U32)
        column = values.astype(U32) & last_column
        for pair in range(pairs):
            first = mix(key[0] + salt(pair)) + key[1]
            second = mix(first) + key[0]
            # Adding, unlike xor, reaches the odd permutations too.
            column = (column + mix(row ^ first)) & last_column
            row = row + (mix(column ^ second) >> U32(1))
            # NumPy vectorises division by a constant, but not `%`.
            row = row - row // U32(height) * U32(height)
        return row.astype(wide) << wide(bits) | column.astype(wide)

    return walk(scramble, key, positions, size)
