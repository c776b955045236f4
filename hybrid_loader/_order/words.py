"""Hashing in 32-bit words, the widest integers that JAX has without x64."""

import enum
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or JAX array. It must not be a NumPy scalar, which warns on overflow."""

Key: TypeAlias = tuple[Array, Array]
"""64 bits as two uint32 arrays that broadcast together, the high word first."""

U32 = np.uint32
# These are arrays because NumPy operates on arrays twice as fast as on scalars.
_15, _16, _FIRST_FACTOR, _SECOND_FACTOR = (
    np.array(word, U32) for word in (15, 16, 0x7FEB352D, 0x846CA68B)
)


class Use(enum.IntEnum):
    """Separates the random streams that are derived from one seed."""

    SHUFFLE = 1
    DRAW = 2
    DEVICE_MAP = 3
    CHUNKS = 4
    MIX = 5
    SPLIT = 6


def split_seed(seed: int | np.ndarray) -> np.ndarray:
    """Seeds as uint32[..., 2], laid out like the data of `jax.random.key(seed)`."""
    return np.array(seed, ">u8")[..., None].view(">u4").astype(U32)


def join_seed(words: np.ndarray) -> np.ndarray:
    """The inverse of `split_seed`, as uint64."""
    return words[..., :2].astype(">u4", order="C").view(">u8")[..., 0]


def mix(x: Array) -> Array:
    """A bijection of uint32 in which each input bit flips half the output bits.

    The constants are those of `lowbias32`, from Chris Wellons's hash prospector.
    """
    x = (x ^ (x >> _16)) * _FIRST_FACTOR
    x = (x ^ (x >> _15)) * _SECOND_FACTOR
    return x ^ (x >> _16)


def salt(number: int) -> np.uint32:
    """A constant with well-mixed bits for each small number."""
    return U32((number + 1) * 0x9E3779B9 % 2**32)


def fold(key: Key, word: Array) -> Key:
    """A new key from a key and a uint32. Distinct keys stay distinct."""
    high, low = key
    for number in range(4):
        high, low = low, high + mix(mix(low + salt(number)) ^ word)
    return high, low


def derive(seed: Array, use: Use, word: Array) -> Key:
    """The key of one use of a uint32[2] seed, at one epoch or step."""
    high, low = seed.reshape(2, *[1] * max(1, word.ndim))
    return fold(fold((high, low), U32(use)), word)


def device_map_key(seed: Array, step: Array, position: int) -> Key:
    """The key of the transform at `position`, for a uint32[1] step."""
    return fold(derive(seed, Use.DEVICE_MAP, step), U32(position))


def multiply_high(x: Array, y: Array) -> Array:
    """The high word of the full product of two uint32s, or of two uint64s."""
    word, half = x.dtype.type, 4 * x.dtype.itemsize
    bits, low_half = word(half), word(2**half - 1)
    x1, x0, y1, y0 = x >> bits, x & low_half, y >> bits, y & low_half
    first = x1 * y0 + ((x0 * y0) >> bits)
    second = x0 * y1 + (first & low_half)
    return x1 * y1 + (first >> bits) + (second >> bits)


def divide_product(x: Array, factor: int, divisor: int) -> tuple[Array, Array]:
    """`divmod(x * factor, divisor)` in uint32, for x and a divisor up to 2^31.

    The quotient is taken modulo 2^32.
    """
    whole, rest = divmod(factor, divisor)
    # Shoup's estimate is the true quotient or one less.
    quotient = multiply_high(x, U32((rest << 32) // divisor))
    remainder = x * U32(rest) - quotient * U32(divisor)
    carry = (remainder >= U32(divisor)).astype(U32)
    return x * U32(whole) + quotient + carry, remainder - carry * U32(divisor)
