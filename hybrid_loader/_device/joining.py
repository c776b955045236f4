"""Joining the results of a loop's blocks, outside any trace."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hybrid_loader._device.placement import Placement

_SMALL_BYTES = 2**20
_AT_ONCE = 32
"""The most arrays in one concatenation, since XLA is slow to compile more."""


class Joiner:
    """Concatenates the results of blocks.

    Small results, such as losses, are joined on the host, so that a new number of steps compiles
    nothing.
    """

    def __init__(self, placement: Placement) -> None:
        self._on_device = jax.jit(functools.partial(_concatenate, placement), static_argnums=1)

    def join(self, results: Sequence[Any], rows: int | None) -> Any:
        """The pytrees, concatenated leaf by leaf, and cut to `rows`."""
        return jax.tree.map(lambda *arrays: self._join_leaf(arrays, rows), *results)

    def _join_leaf(self, arrays: Sequence[jax.Array], rows: int | None) -> jax.Array:
        first = arrays[0]
        if len(arrays) == 1 and rows in (None, len(first)):
            return first
        if first.dtype == jax.dtypes.float0:  # JAX keeps these on the host.
            return np.concatenate(arrays)[:rows]  # type: ignore[return-value]
        is_plain = isinstance(first.dtype, np.dtype) and not first.weak_type
        if is_plain and first.is_fully_addressable and first.nbytes * len(arrays) <= _SMALL_BYTES:
            joined = np.concatenate(jax.device_get(arrays))[:rows]
            is_placed = first.committed or len(first.devices()) > 1
            return jax.device_put(joined, first.sharding if is_placed else None)
        while len(arrays) > _AT_ONCE:
            starts = range(0, len(arrays), _AT_ONCE)
            arrays = [self._on_device(arrays[x : x + _AT_ONCE], None) for x in starts]
        return self._on_device(arrays, rows)


def _concatenate(placement: Placement, arrays: Sequence[jax.Array], rows: int | None) -> jax.Array:
    with placement.context():
        return jnp.concatenate(arrays)[:rows]
