"""Deciding when to call the host for a block, for one chain and under `vmap`.

`words` is the array that tells the host which block to read. Any leading axes that it has are
chains. No loop's exit condition here depends on a callback's result, since a TPU may continue with
garbage after a callback has raised.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from hybrid_loader._device.state import Cache

_JOINT_BLOCK_BYTES, _JOINT_BYTES = 2**22, 2**28
"""Chains share a callback only if each block, and all their blocks together, fit in these sizes.

A shared callback has to stack the blocks on the host. For large blocks, that takes longer than one
callback for each chain.
"""

STEP, DEVICE, TAKEN, HEADER, WORDS = 2, 3, 4, 5, 8
"""Places in a callback's argument, which is the words (the seed first) and then the header."""

Read = Callable[[int, jax.Array, jax.Array], Cache]
"""Reads blocks, given the total number of chains, their words and their current headers."""
IsStale = Callable[[jax.Array, jax.Array], jax.Array]
"""Given the words and the headers, says for each chain whether its cache lacks the step."""


def pack(seed: Any, step: Any, device: Any, taken: Any) -> jax.Array:
    """Packs these into one array, as each argument of a callback costs tens of microseconds."""
    words = seed[0], seed[1], step.astype(np.uint32), device, taken.astype(np.uint32)
    # `stack` would refuse to join words that are sharded on an Explicit axis with replicated ones.
    places = lax.iota(np.uint32, len(words))
    return functools.reduce(
        jnp.add, (jnp.where(places == n, word, 0) for n, word in enumerate(words))
    )


def step_of(words: Any) -> Any:
    return words[..., STEP].astype(np.int32)


def refilled(read: Read, is_stale: IsStale, words: jax.Array, cache: Cache) -> Cache:
    """The cache, refilled for each chain for which it is stale.

    Under `vmap`, a plain `cond` would either fail or read for every chain at every step.
    """

    def refill(words: jax.Array, cache: Cache) -> Cache:
        stale = is_stale(words, cache.header)
        if _share_callback(stale.size, cache):
            together = stale.all()
            cache = lax.cond(together, lambda: read(stale.size, words, cache.header), lambda: cache)
            if stale.size == 1:
                return cache
            stale &= ~together
        return _refill_one_by_one(read, stale, words, cache)

    return _for_chains(refill)(words, cache)


def overwritten(read: Read, words: jax.Array, cache: Cache) -> Cache:
    """The cache with a new block for every chain. The block may be shorter than the cache."""

    def overwrite(words: jax.Array, cache: Cache) -> Cache:
        everyone = jnp.ones(words.shape[:-1], bool)
        if _share_callback(everyone.size, cache):
            return _written(cache, read(everyone.size, words, cache.header), [])
        return _refill_one_by_one(read, everyone, words, cache)

    return _for_chains(overwrite)(words, cache)


def _share_callback(chains: int, cache: Cache) -> bool:
    nbytes = sum(x.size * x.dtype.itemsize for x in cache.arrays)
    return chains <= 1 or nbytes <= min(chains * _JOINT_BLOCK_BYTES, _JOINT_BYTES)


def _written(cache: Cache, block: Cache, chain: list[Any]) -> Cache:
    """Writes a block into the cache of one chain, or with `chain=[]` the blocks of all chains."""

    def write(whole: jax.Array, part: jax.Array) -> jax.Array:
        if part.shape == whole.shape:
            return part
        start = [*chain, *[np.int32(0)] * part.ndim]
        return lax.dynamic_update_slice(whole, part[(None,) * len(chain)], start)

    return jax.tree.map(write, cache, block)


def _for_chains(fn: Callable[..., Cache]) -> Callable[..., Cache]:
    """Wraps `fn` so that, under `vmap`, it gets all its arguments with a leading axis of chains."""
    wrapped = jax.custom_batching.custom_vmap(fn)

    @wrapped.def_vmap
    def _(size: int, batched: Any, *args: Any) -> tuple[Cache, Any]:
        pairs = zip(jax.tree.leaves(args), jax.tree.leaves(batched), strict=True)
        shardings = [jax.typeof(array).sharding for array, is_batched in pairs if is_batched]
        split = next((x for x in shardings if x.spec and x.spec[0]), None)

        def broadcast(array: jax.Array, is_batched: bool) -> jax.Array:
            return array if is_batched else lax.broadcast(array, (size,))

        whole = jax.tree.map(broadcast, list(args), list(batched))
        cache = _on_own_chains(split, fn, *whole) if split else _for_chains(fn)(*whole)
        return cache, jax.tree.map(lambda _: True, cache)

    return wrapped


def _on_own_chains(split: Any, fn: Callable[..., Cache], *args: Any) -> Cache:
    """For chains on an Explicit mesh axis: each device calls the host for its own chains."""
    chains = split.update(spec=PartitionSpec(split.spec[0]))
    axes = set(split.mesh.axis_names) - set(split.mesh.manual_axes)
    with jax.sharding.use_abstract_mesh(split.mesh):
        mapped = jax.shard_map(
            _for_chains(fn), out_specs=chains.spec, axis_names=axes, check_vma=False
        )
        return mapped(*jax.sharding.reshard(args, chains))


def _refill_one_by_one(read: Read, stale: jax.Array, words: jax.Array, cache: Cache) -> Cache:
    """Writes each stale chain's block in place, and leaves the other chains' blocks untouched.

    It goes in the order of their steps, so that a stream does not have to rewind for each chain.
    """
    chains, steps = stale.shape, step_of(words).reshape(-1)

    def refill_one(carry: tuple[jax.Array, Cache]) -> tuple[jax.Array, Cache]:
        left, cache = carry
        earliest = jnp.where(left, steps, steps.max()).min()
        first = lax.argmax(left & (steps == earliest), 0, jnp.int32)
        chain = [first // math.prod(chains[axis + 1 :]) % size for axis, size in enumerate(chains)]

        block = read(stale.size, words[tuple(chain)], cache.header[tuple(chain)])
        return left.at[first].set(False), _written(cache, block, chain)

    return lax.while_loop(lambda carry: carry[0].any(), refill_one, (stale.reshape(-1), cache))[1]
