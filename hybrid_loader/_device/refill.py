"""When to refill a cache, for one chain and under `vmap`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hybrid_loader._device.state import Cache

_JOINT_BYTES = 2**28
"""Chains that all need a block share one callback, unless the host would need more than this."""

_Read = Callable[[int, jax.Array], Cache]


def make_request(seed: Any, step: Any, device: Any, origin: Any) -> jax.Array:
    """One array, since JAX spends tens of microseconds on each argument of a callback."""
    return jnp.stack([seed[0], seed[1], step.astype(jnp.uint32), device, origin])


def _is_stale(identity: int, request: jax.Array, span: jax.Array) -> jax.Array:
    step, origin = request[..., 2].astype(jnp.int32), request[..., 4].astype(jnp.int32)
    return (span[..., 0] != identity + origin) | (step < span[..., 1]) | (step >= span[..., 2])


def refilled(read: _Read, identity: int, request: jax.Array, cache: Cache) -> Cache:
    """The cache, refilled where it is stale. Any leading axes of `request` are chains.

    A plain `cond` would fail under `vmap`, or else read for every chain on every step.
    """

    @jax.custom_batching.custom_vmap
    def refill(request: jax.Array, cache: Cache) -> Cache:
        stale = _is_stale(identity, request, cache.span)
        if request.ndim > 1 and sum(x.size * x.dtype.itemsize for x in cache.arrays) > _JOINT_BYTES:
            return _refill_one_by_one(read, identity, request, cache)
        cache = lax.cond(stale.all(), lambda: read(stale.size, request), lambda: cache)
        return _refill_one_by_one(read, identity, request, cache) if stale.size > 1 else cache

    @refill.def_vmap
    def _(size: int, batched: Any, *args: Any) -> tuple[Cache, Any]:
        def broadcast(array: jax.Array, is_batched: bool) -> jax.Array:
            return array if is_batched else lax.broadcast(array, (size,))

        cache = refilled(read, identity, *jax.tree.map(broadcast, list(args), list(batched)))
        return cache, jax.tree.map(lambda _: True, cache)

    return refill(request, cache)


def _refill_one_by_one(read: _Read, identity: int, request: jax.Array, cache: Cache) -> Cache:
    """Writes each stale chain's block in place, and leaves the others' untouched."""
    chains = request.shape[:-1]

    def stale(cache: Cache) -> jax.Array:
        return _is_stale(identity, request, cache.span)

    def refill_one(cache: Cache) -> Cache:
        first = lax.argmax(stale(cache).reshape(-1), 0, jnp.int32)
        chain = [first // math.prod(chains[axis + 1 :]) % size for axis, size in enumerate(chains)]

        def write(whole: jax.Array, block: jax.Array) -> jax.Array:
            start: list[Any] = [*chain, *[np.int32(0)] * block.ndim]
            return lax.dynamic_update_slice(whole, block[(None,) * len(chains)], start)

        return jax.tree.map(write, cache, read(math.prod(chains), request[tuple(chain)]))

    return lax.while_loop(lambda cache: stale(cache).any(), refill_one, cache)
