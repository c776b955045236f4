"""Batches from the host: the cache, and the one callback that refills it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hybrid_loader._device.callback import call_host
from hybrid_loader._device.faults import Faults
from hybrid_loader._device.placement import REPLICATED, Placement
from hybrid_loader._device.shared_call import SharedCall
from hybrid_loader._device.state import Cache, State
from hybrid_loader._order.schedule import Purpose
from hybrid_loader._order.words import join_seed


class Block(Protocol):
    """This process's rows as [cache_size, rows, ...] arrays, good up to step `stop`."""

    stop: int
    leaves: list[np.ndarray]
    mask: np.ndarray


Fetch = Callable[[Purpose, int, int, int], Block]
"""The block at (purpose, seed, step), for one of so many chains. It has at least that
step, or the call raises."""


class HostSupply:
    """Takes batches from a state's cache, which it refills when the step is not in it."""

    def __init__(
        self,
        fetch: Fetch,
        specs: Sequence[jax.ShapeDtypeStruct],
        placement: Placement,
        faults: Faults,
        *,
        cache_size: int,
        pure: bool,
        identity: int,
    ) -> None:
        self.cache_size = cache_size
        self._fetch, self._specs, self._placement, self._faults = fetch, specs, placement, faults
        self._pure, self._identity = pure, identity
        self._shared = SharedCall(placement.local_devices)
        self._leads = Cache(REPLICATED, (1,) * len(specs))

    def operands(self) -> None:
        return None

    def cache_spec(self, steps: int | None = None) -> Cache:
        shapes = ((steps or self.cache_size, *self._flat(x.shape)) for x in self._specs)
        arrays = tuple(map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in self._specs)))
        return Cache(jax.ShapeDtypeStruct((3,), jnp.int32), arrays)

    def _flat(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A batch's shape in the cache. XLA copies one long axis faster than many short."""
        kept = self._placement.named_axes
        return (*shape[:kept], math.prod(shape[kept:])) if len(shape) > kept else shape

    def empty_cache(self, steps: int | None = None) -> Cache:
        def zeros(spec: jax.ShapeDtypeStruct, lead: int) -> jax.Array:
            return self._placement.constrain(jnp.zeros(spec.shape, spec.dtype), lead)

        return jax.tree.map(zeros, self.cache_spec(steps), self._leads)

    def take(self, operands: None, state: State) -> tuple[list[jax.Array], Cache]:
        """The leaves and the mask at the state's step, and the cache that holds them."""

        def refill(device: Any, seed: Any, step: Any, cache: Cache) -> Cache:
            read = functools.partial(self._read, Purpose.STEPS, self.cache_size, self._pure)
            return _refill(read, self._identity, _request(seed, step, device), cache)

        leads = (REPLICATED, REPLICATED, self._leads)
        cache = lax.stop_gradient(state.cache)
        cache = self._placement.on_each_device(refill, leads, state.seed, state.step, cache)
        # Outside the `cond`, so that XLA passes the cache through it without a copy.
        offset = (state.step - cache.span[1]).astype(jnp.uint32)
        taken = (lax.dynamic_index_in_dim(x, offset, keepdims=False) for x in cache.arrays)
        return [x.reshape(spec.shape) for x, spec in zip(taken, self._specs, strict=True)], cache

    def read(
        self, operands: None, purpose: Purpose, seed: Any, step: Any, steps: int
    ) -> tuple[list[jax.Array], jax.Array]:
        """The leaves and the mask of at most a block of a pass, and the step after them.

        That step comes from the callback, or XLA might read a later block first.
        """

        def read(device: Any, seed: Any, step: Any, _: Cache) -> Cache:
            return self._read(purpose, steps, True, 1, _request(seed, step, device))

        leads = (REPLICATED, REPLICATED, self._leads)
        block = self._placement.on_each_device(read, leads, seed, step, self.empty_cache(steps))
        pairs = zip(block.arrays, self._specs, strict=True)
        arrays = [array.reshape(steps, *spec.shape) for array, spec in pairs]
        return arrays, jnp.minimum(step + steps, block.span[2])

    def _read(self, purpose: Purpose, steps: int, pure: bool, chains: int, request: Any) -> Cache:
        def shard(spec: jax.ShapeDtypeStruct, lead: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(self._placement.shard_shape(spec.shape, lead), spec.dtype)

        result = jax.tree.map(shard, self.cache_spec(steps), self._leads)
        callback = functools.partial(self._on_host, purpose, steps, chains)
        return call_host(callback, result, request, pure=pure)

    def _on_host(self, purpose: Purpose, steps: int, chains: int, words: np.ndarray) -> Cache:
        seed, step, device = int(join_seed(words)), int(words.view(np.int32)[2]), int(words[3])

        def fetch() -> Block:
            block = self._fetch(purpose, seed, step, chains)
            if purpose is not Purpose.STEPS and block.stop < step + steps:
                # A pass cannot use half a block. Asking for the bad step raises its error.
                self._fetch(purpose, seed, block.stop, chains)
                return fetch()
            return block

        with self._faults.reporting():
            block = self._shared((purpose, seed, step), device, fetch)
        flat = (
            x[:steps].reshape(steps, *self._flat(x.shape[1:])) for x in [*block.leaves, block.mask]
        )
        shards = (self._placement.shard(array, 1, device) for array in flat)
        return Cache(np.array([self._identity, step, block.stop], np.int32), tuple(shards))


_Read = Callable[[int, jax.Array], Cache]


def _request(seed: Any, step: Any, device: Any) -> jax.Array:
    """One array, since JAX spends tens of microseconds on each argument of a callback."""
    return jnp.stack([seed[0], seed[1], step.astype(jnp.uint32), device])


def _is_stale(identity: int, request: jax.Array, span: jax.Array) -> jax.Array:
    step = request[..., 2].astype(jnp.int32)
    return (span[..., 0] != identity) | (step < span[..., 1]) | (step >= span[..., 2])


def _refill(read: _Read, identity: int, request: jax.Array, cache: Cache) -> Cache:
    """The cache, refilled where it is stale. Any leading axes of `request` are chains.

    A plain `cond` would fail under `vmap`, or else read for every chain on every step.
    """

    @jax.custom_batching.custom_vmap
    def refill(request: jax.Array, cache: Cache) -> Cache:
        if request.ndim > 1:
            return _refill_chains(read, identity, request, cache)
        stale = _is_stale(identity, request, cache.span)
        return lax.cond(stale, lambda: read(1, request), lambda: cache)

    @refill.def_vmap
    def _(size: int, batched: Any, *args: Any) -> tuple[Cache, Any]:
        def broadcast(array: jax.Array, is_batched: bool) -> jax.Array:
            return array if is_batched else lax.broadcast(array, (size,))

        cache = _refill(read, identity, *jax.tree.map(broadcast, list(args), list(batched)))
        return cache, jax.tree.map(lambda _: True, cache)

    return refill(request, cache)


def _refill_chains(read: _Read, identity: int, request: jax.Array, cache: Cache) -> Cache:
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
