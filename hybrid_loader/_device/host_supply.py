"""Batches from the host: the cache on the device, and the callback that refills it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hybrid_loader._core.requests import BlockRequest, BlockStart, Purpose
from hybrid_loader._device import refill
from hybrid_loader._device.callback import call_host
from hybrid_loader._device.callback_errors import CallbackErrors
from hybrid_loader._device.placement import REPLICATED, Placement
from hybrid_loader._device.shared_call import SharedCall
from hybrid_loader._device.state import Cache, State, has_failed
from hybrid_loader._device.tracing import vary_like
from hybrid_loader._order.words import join_seed

Fetched = tuple[list[np.ndarray], list[int]]
Fetch = Callable[[BlockRequest, Sequence[BlockStart]], Fetched]
"""Reads one block from each start, and raises if a needed step fails.

It returns this process's rows of the leaves and the mask, as [blocks, steps, rows, ...], and the
first step that each block lacks.
"""


class HostSupply:
    """Supplies blocks from the host, either into a state's cache or directly to a loop."""

    def __init__(
        self,
        fetch: Fetch,
        specs: Sequence[jax.ShapeDtypeStruct],
        placement: Placement,
        errors: CallbackErrors,
        *,
        cache_size: int,
        pure: bool,
        identities: Callable[[], range],
    ) -> None:
        """`identities()` gives the numbers that mark this loader's caches, one for each origin."""
        self.cache_size = cache_size
        self._fetch, self._specs, self._placement, self._errors = fetch, specs, placement, errors
        self._pure, self._identities = pure, identities
        self._shared = SharedCall()
        self._leads = Cache(REPLICATED, (1,) * len(specs))

    def operands(self) -> None:
        """The arrays that a program must take as arguments. Only resident data has any."""
        return None

    def cache_spec(self, steps: int | None = None) -> Cache:
        shapes = ((steps or self.cache_size, *self._flat(x.shape)) for x in self._specs)
        arrays = tuple(map(jax.ShapeDtypeStruct, shapes, (x.dtype for x in self._specs)))
        return Cache(jax.ShapeDtypeStruct((3,), jnp.int32), arrays)

    def empty_cache(self, steps: int | None = None, origin: Any = None) -> Cache:
        def zeros(spec: jax.ShapeDtypeStruct, lead: int) -> jax.Array:
            return self._placement.constrain(jnp.zeros(spec.shape, spec.dtype), lead)

        cache = jax.tree.map(zeros, self.cache_spec(steps), self._leads)
        if origin is None:
            return cache
        header = jnp.pad((self._identities().start + origin)[None], (0, 2))
        return cache._replace(header=self._placement.constrain(header, REPLICATED))

    def origin_of(self, header: Any) -> Any:
        """The origin in a cache's header, or 0 if the cache belongs to another loader."""
        return self._offset(header) * self._is_own(header).astype(np.int32)

    def take(self, operands: None, state: State, steps: int) -> tuple[list[jax.Array], Cache]:
        """Returns the arrays of up to a block of steps, and the cache, refilled if necessary."""
        usable = self.cache_size // steps * steps
        request = BlockRequest(Purpose.STEPS, self.cache_size, steps, usable)

        def is_stale(words: jax.Array, header: jax.Array) -> jax.Array:
            step = refill.step_of(words)
            return ~self._is_own(header) | (step < header[..., 1]) | (step > header[..., 2] - steps)

        def update(device: Any, seed: Any, step: Any, cache: Cache) -> Cache:
            words = refill.pack(seed, step, device, np.uint32(0))
            return refill.refilled(self._reader(request), is_stale, words, cache)

        leads = (REPLICATED, REPLICATED, self._leads)
        cache = lax.stop_gradient(state.cache)
        cache = self._placement.on_each_device(update, leads, state.seed, state.step, cache)
        # Slice outside the `cond`, so that XLA passes the cache through it without a copy.
        offset = (state.step - cache.header[1]).astype(jnp.uint32)
        return [lax.dynamic_slice_in_dim(x, offset, steps) for x in cache.arrays], cache

    def read(
        self, operands: None, request: BlockRequest, seed: Any, step: Any, taken: Any, cache: Cache
    ) -> tuple[Sequence[jax.Array], Cache]:
        """Reads a block into the cache. Returns arrays that start with the block, and the cache.

        Reusing the cache's memory matters under `vmap`, where XLA would otherwise allocate a large
        buffer in every call. A cache with no arrays keeps only the header, which records a failure
        and stops XLA from reordering the reads.
        """

        def update(device: Any, seed: Any, step: Any, taken: Any, cache: Cache) -> Cache:
            words = refill.pack(seed, step, device, taken)
            return refill.overwritten(self._reader(request), words, cache)

        room = Cache(cache.header, cache.arrays or self.empty_cache(request.steps).arrays)
        leads = (*[REPLICATED] * 3, self._leads)
        room = lax.stop_gradient(room)
        block = self._placement.on_each_device(update, leads, seed, step, taken, room)
        return block.arrays, block if cache.arrays else Cache(block.header, ())

    def rows(self, operands: None, purpose: Purpose, arrays: Sequence[Any]) -> list[jax.Array]:
        """Restores the shapes of the leaves and the mask of one step of a block."""
        return [x.reshape(spec.shape) for x, spec in zip(arrays, self._specs, strict=True)]

    def blocks(self, request: BlockRequest, start: BlockStart) -> list[list[np.ndarray]]:
        """Fetches the block from `start` as NumPy arrays, and returns it in a list.

        If a bad record cuts the block short, the good steps are returned as blocks of one step
        each, so that no program has to be compiled for an unusual length.
        """
        arrays, (stop,) = self._fetch(request, [start])
        flat = [x.reshape(request.steps, *self._flat(x.shape[2:])) for x in arrays]
        if stop - start.step == request.steps:
            return [flat]
        return [[x[step : step + 1] for x in flat] for step in range(stop - start.step)]

    def _flat(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """A batch's shape inside a block. XLA copies one long axis faster than many short ones."""
        kept = self._placement.named_axes
        return (*shape[:kept], math.prod(shape[kept:])) if len(shape) > kept else shape

    def _offset(self, header: Any) -> Any:
        """The place of the header's identity among this loader's, which is its origin."""
        return header[..., 0] - np.int32(self._identities().start)

    def _is_own(self, header: Any) -> Any:
        return self._offset(header).astype(np.uint32) < np.uint32(len(self._identities()))

    def _reader(self, request: BlockRequest) -> refill.Read:
        return functools.partial(self._read, request, self._placement.devices_in_step())

    def _read(
        self, request: BlockRequest, devices: int, chains: int, words: Any, header: Any
    ) -> Cache:
        """Calls the host once, for one block or for one on each index of the leading axes.

        If the header that comes back does not match the request, the callback has raised and the
        runtime has continued anyway. The mask is then all false, and the header records the failure
        from then on.
        """

        def shard(spec: jax.ShapeDtypeStruct, lead: int) -> jax.ShapeDtypeStruct:
            shape = words.shape[:-1] + self._placement.shard_shape(spec.shape, lead)
            return jax.ShapeDtypeStruct(shape, spec.dtype)

        result = jax.tree.map(shard, self.cache_spec(request.steps), self._leads)
        callback = functools.partial(self._on_host, request._replace(chains=chains), devices)
        argument = jnp.concatenate([words, header.astype(jnp.uint32)], -1)
        pure = self._pure or request.purpose is not Purpose.STEPS
        found, (*leaves, mask) = call_host(callback, result, argument, pure=pure)

        identity, step = self._identities().start + self.origin_of(header), refill.step_of(words)
        is_block = (found[..., 0] == identity) & (found[..., 1] == step) & (found[..., 2] > step)
        failed = jnp.stack([identity, *[jnp.full_like(identity, -1)] * 2], -1)
        found = jnp.where(is_block[..., None], found, failed)
        return vary_like(Cache(found, (*leaves, mask & is_block[..., None, None])), argument)

    def _on_host(self, request: BlockRequest, devices: int, argument: np.ndarray) -> Cache:
        words, chains = argument.reshape(-1, refill.WORDS), argument.shape[:-1]
        device, headers = int(words[0, refill.DEVICE]), words[:, refill.HEADER :].astype(np.int32)
        origins, steps = self.origin_of(headers), refill.step_of(words)
        columns = join_seed(words), steps, origins, words[:, refill.TAKEN]
        starts = tuple(map(BlockStart, *(column.tolist() for column in columns)))

        def shard(array: np.ndarray) -> np.ndarray:
            flat = array.reshape(len(words), request.steps, *self._flat(array.shape[2:]))
            own = self._placement.shard(flat, 2, device)
            return own.reshape(chains + own.shape[1:])

        if has_failed(headers).any():
            raise self._errors.carried_on()
        with self._errors.reporting():
            fetch = functools.partial(self._fetch, request, starts)
            arrays, stops = self._shared((request, starts), device, devices, fetch)
        headers = np.stack([self._identities().start + origins, steps, stops], 1).astype(np.int32)
        return Cache(headers.reshape(*chains, 3), tuple(map(shard, arrays)))
