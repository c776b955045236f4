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
"""XLA is slow to compile a concatenation of more."""


class Joiner:
    """Small results, such as losses, go through the host, which compiles nothing for a new
    number of steps."""

    def __init__(self, placement: Placement) -> None:
        self._on_device = jax.jit(functools.partial(_concatenate, placement), static_argnums=1)

    def join(self, results: Sequence[Any], rows: int | None) -> Any:
        """The pytrees, concatenated leaf by leaf, and cut to `rows`."""
        return jax.tree.map(lambda *pieces: self._join_leaf(pieces, rows), *results)

    def _join_leaf(self, pieces: Sequence[jax.Array], rows: int | None) -> jax.Array:
        first = pieces[0]
        if len(pieces) == 1 and rows in (None, len(first)):
            return first
        if first.dtype == jax.dtypes.float0:  # JAX keeps these on the host.
            return np.concatenate(pieces)[:rows]  # type: ignore[return-value]
        is_plain = isinstance(first.dtype, np.dtype) and not first.weak_type
        if is_plain and first.is_fully_addressable and first.nbytes * len(pieces) <= _SMALL_BYTES:
            joined = np.concatenate(jax.device_get(pieces))[:rows]
            is_placed = first.committed or len(first.devices()) > 1
            return jax.device_put(joined, first.sharding if is_placed else None)
        while len(pieces) > _AT_ONCE:
            starts = range(0, len(pieces), _AT_ONCE)
            pieces = [self._on_device(pieces[x : x + _AT_ONCE], None) for x in starts]
        return self._on_device(pieces, rows)


def _concatenate(placement: Placement, pieces: Sequence[jax.Array], rows: int | None) -> jax.Array:
    with placement.context():
        return jnp.concatenate(pieces)[:rows]
