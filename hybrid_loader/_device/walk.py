"""The shuffle's cycle walk for a device, with no loop whose end depends on data.

The shuffle permutes a grid that is a little larger than the data. A value that lands above the
data is a stray, and is scrambled again until it is back (see `_order/permutation.py`). A GPU
would stop for the host at each turn of that loop. But there are only about sqrt(size) strays,
so we work out where each of them ends up, and look the answer up.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax

from hybrid_loader._order.permutation import RoundKeys, Scramble, grid_size
from hybrid_loader._order.words import U32, Array


def walk_in_jax(scramble: Scramble, keys: RoundKeys, values: Array, size: int) -> Array:
    """The `Walk` of the device, for the [steps, rows] positions of consecutive steps."""
    # Without the barriers, XLA would work out the hashes anew in each of their users.
    keys = lax.optimization_barrier(list(keys))
    values = scramble(keys, values)
    if grid_size(size) == size:
        return values
    values = lax.optimization_barrier(values)
    epoch_keys, epoch = _epochs(keys, values.size, size)
    ends = _ends_of_strays(scramble, epoch_keys, size)
    is_stray = values >= size
    stray = jnp.where(is_stray, values - U32(size), U32(0))
    return jnp.where(is_stray, _look_up(ends, epoch * U32(grid_size(size) - size) + stray), values)


def _epochs(keys: RoundKeys, count: int, size: int) -> tuple[RoundKeys, Array]:
    """The keys of each epoch that `count` positions may lie in, and which of them each has.

    There are keys for each step, or for each row if a batch can span epochs. An epoch is at least
    `stride` of them long, so a sample of every `stride`-th and of the last misses no epoch, and
    any other equals the sample before it or the one after it.
    """
    shape, length = keys[0].shape, keys[0].size
    stride = max(1, size // (count // length))
    places = np.arange(0, length - 1 + stride, stride).clip(None, length - 1).astype(U32)
    samples = [_look_up(key, places) for key in keys]
    before = lax.iota(U32, length).reshape(shape) // U32(stride)
    differs = [key != _look_up(sample, before) for key, sample in zip(keys, samples, strict=True)]
    return samples, before + functools.reduce(jnp.logical_or, differs).astype(U32)


def _ends_of_strays(scramble: Scramble, keys: RoundKeys, size: int) -> Array:
    """For each epoch's keys and each stray, the first value below `size` that its walk reaches."""
    epochs, strays = len(keys[0]), grid_size(size) - size
    own = lax.iota(U32, strays)[None]
    following = lax.optimization_barrier(scramble([key[:, None] for key in keys], own + U32(size)))
    # Each stray points to the next on its walk, and the last one to itself.
    last = jnp.where(following >= size, following - U32(size), own)
    last += lax.iota(U32, epochs)[:, None] * U32(strays)
    # Each round doubles how far the pointers reach, and no walk meets a stray twice.
    last = lax.fori_loop(0, (strays - 1).bit_length(), lambda _, x: _look_up(x, x), last)
    return _look_up(following, last)


def _look_up(table: Array, places: Array) -> Array:
    return table.reshape(-1).at[places].get(mode="clip")
