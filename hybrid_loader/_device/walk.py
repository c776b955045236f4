"""The shuffle's cycle walk on a device, with no loop whose length depends on the data.

The shuffle permutes a grid that is slightly larger than the data. A value that lands beyond the
data is a stray, and is scrambled again until it is in range (see `_order/permutation.py`). On a
GPU, each iteration of that loop would synchronise with the host. But there are only about
sqrt(size) strays, so a table of where each one leads can be followed to its end in a fixed number
of rounds.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from hybrid_loader._order.permutation import RoundKeys, Scramble, grid_size
from hybrid_loader._order.words import U32, Array


def walk_in_jax(scramble: Scramble, keys: RoundKeys, values: Array, size: int) -> Array:
    """The `Walk` of the device, for the [steps, rows] positions of consecutive steps."""
    strays = max(1, grid_size(size) - size)
    epoch_keys, epoch = _epochs(keys, values.size, size)
    table_epoch = lax.iota(U32, len(epoch_keys[0]))[:, None]
    all_strays = lax.iota(U32, strays)[None] + U32(size)

    def jump(table: Array, epoch: Array, values: Array) -> Array:
        reached = _look_up(table, epoch * U32(strays) + values - U32(size))
        return jnp.where(values >= size, reached, values)

    def double(_: Any, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        table, values = carry
        return jump(table, table_epoch, table), jump(table, epoch, values)

    # For each epoch and stray, the table holds the value after one scramble. Each round moves the
    # values along the table, and doubles the table's reach. No walk visits a stray twice.
    table = scramble([key[:, None] for key in epoch_keys], all_strays)
    # XLA would inline a loop of one round, and then recompute the hash for each gathered byte.
    rounds = max(2, strays.bit_length())
    return lax.fori_loop(0, rounds, double, (table, scramble(keys, values)))[1]


def _epochs(keys: RoundKeys, count: int, size: int) -> tuple[RoundKeys, Array]:
    """The keys of each epoch that `count` positions may span, and the epoch of each position.

    `keys` has an entry for each step, or for each row if a batch can span epochs. An epoch covers
    at least `stride` entries, so sampling every `stride`-th entry and the last one misses no epoch.
    Any other entry equals the sample before it or the sample after it.
    """
    shape, length = keys[0].shape, keys[0].size
    stride = max(1, size // (count // length))
    places = np.arange(0, length - 1 + stride, stride).clip(None, length - 1).astype(U32)
    samples = [_look_up(key, places) for key in keys]
    before = lax.iota(U32, length).reshape(shape) // U32(stride)
    differs = [key != _look_up(sample, before) for key, sample in zip(keys, samples, strict=True)]
    return samples, before + functools.reduce(jnp.logical_or, differs).astype(U32)


def _look_up(table: Array, places: Array) -> Array:
    return table.reshape(-1).at[places].get(mode="clip")
