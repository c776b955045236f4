"""Batches from the host: the cache, and the one callback that refills it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hybrid_loader._device.callback import call_host
from hybrid_loader._device.callback_errors import CallbackErrors
from hybrid_loader._device.placement import REPLICATED, Placement
from hybrid_loader._device.refill import make_request, refilled
from hybrid_loader._device.shared_call import SharedCall
from hybrid_loader._device.state import Cache, State
from hybrid_loader._order.base import Purpose
from hybrid_loader._order.words import join_seed

Fetched = tuple[list[np.ndarray], list[int]]
Fetch = Callable[[Purpose, Sequence[tuple[int, int, int]], int, int], Fetched]
"""The blocks at some (seed, step, origin)s, out of so many chains, of so many steps: this
process's rows of the leaves and the mask as [blocks, steps, rows, ...], and the first step
that each block lacks. A block has at least its first step, or the call raises."""


class HostSupply:
    """Takes batches from a state's cache, which it refills when the step is not in it."""

    def __init__(
        self,
        fetch: Fetch,
        specs: Sequence[jax.ShapeDtypeStruct],
        placement: Placement,
        callback_errors: CallbackErrors,
        *,
        cache_size: int,
        pure: bool,
        identities: range,
    ) -> None:
        """`identities` mark the caches that it fills: one for each origin of a stream."""
        self.cache_size = cache_size
        self._fetch, self._specs, self._placement, self._callback_errors = (
            fetch,
            specs,
            placement,
            callback_errors,
        )
        self._pure, self._identities = pure, identities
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

    def origin_of(self, span: Any) -> Any:
        """The origin of a state, from its cache's span. 0 if that is another loader's."""
        if len(self._identities) == 1:
            return np.zeros(span.shape[:-1], np.uint32)
        origin = (span[..., 0] - np.int32(self._identities.start)).astype(np.uint32)
        return origin * (origin < np.uint32(len(self._identities))).astype(np.uint32)

    def empty_cache(self, steps: int | None = None, origin: Any = None) -> Cache:
        def zeros(spec: jax.ShapeDtypeStruct, lead: int) -> jax.Array:
            return self._placement.constrain(jnp.zeros(spec.shape, spec.dtype), lead)

        cache = jax.tree.map(zeros, self.cache_spec(steps), self._leads)
        if origin is None:
            return cache
        span = jnp.pad((self._identities.start + origin)[None], (0, 2))
        return cache._replace(span=self._placement.constrain(span, REPLICATED))

    def take(self, operands: None, state: State) -> tuple[list[jax.Array], Cache]:
        """The leaves and the mask at the state's step, and the cache that holds them."""

        def refill(device: Any, seed: Any, step: Any, cache: Cache) -> Cache:
            read = functools.partial(self._read, Purpose.STEPS, self.cache_size, self._pure)
            request = make_request(seed, step, device, self.origin_of(cache.span))
            return refilled(read, self._identities.start, request, cache)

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
            return self._read(
                purpose, steps, True, 1, make_request(seed, step, device, np.uint32(0))
            )

        leads = (REPLICATED, REPLICATED, self._leads)
        block = self._placement.on_each_device(read, leads, seed, step, self.empty_cache(steps))
        pairs = zip(block.arrays, self._specs, strict=True)
        arrays = [array.reshape(steps, *spec.shape) for array, spec in pairs]
        return arrays, jnp.minimum(step + steps, block.span[2])

    def _read(self, purpose: Purpose, steps: int, pure: bool, chains: int, request: Any) -> Cache:
        """One callback, for one block or for those of the request's leading axes."""

        def shard(spec: jax.ShapeDtypeStruct, lead: int) -> jax.ShapeDtypeStruct:
            shape = request.shape[:-1] + self._placement.shard_shape(spec.shape, lead)
            return jax.ShapeDtypeStruct(shape, spec.dtype)

        result = jax.tree.map(shard, self.cache_spec(steps), self._leads)
        callback = functools.partial(self._on_host, purpose, steps, chains)
        return call_host(callback, result, request, pure=pure)

    def _on_host(self, purpose: Purpose, steps: int, chains: int, request: np.ndarray) -> Cache:
        words = request.reshape(-1, 5)
        starts, device = words[:, 2].astype(np.int32).tolist(), int(words[0, 3])
        origins = words[:, 4].tolist()
        positions = tuple(zip(join_seed(words).tolist(), starts, origins, strict=True))

        def fetch() -> Fetched:
            arrays, stops = self._fetch(purpose, positions, chains, steps)
            if purpose is not Purpose.STEPS and stops[0] < starts[0] + steps:
                # A pass cannot use half a block. Asking for the bad step raises its error.
                self._fetch(purpose, [(positions[0][0], stops[0], 0)], chains, 1)
                return fetch()
            return arrays, stops

        def shard(array: np.ndarray) -> np.ndarray:
            flat = array.reshape(len(words), steps, *self._flat(array.shape[2:]))
            own = self._placement.shard(flat, 2, device)
            return own.reshape(request.shape[:-1] + own.shape[1:])

        with self._callback_errors.reporting():
            arrays, stops = self._shared((purpose, positions), device, fetch)
        identities = [self._identities[origin] for origin in origins]
        spans = np.array([*zip(identities, starts, stops, strict=True)], np.int32)
        return Cache(spans.reshape(*request.shape[:-1], 3), tuple(map(shard, arrays)))
