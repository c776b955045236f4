"""Preparing a carry's arrays, so that a loop can donate them from one block to the next.

The arrays are given the types and the shardings that they will have after a block. Otherwise the
program would be compiled again for the second block.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def copy_leaves(leaves: Sequence[Any], types: Sequence[Any], home: Any) -> list[jax.Array]:
    """Copies the leaves, so that the user's arrays stay valid.

    `types` are the leaves' types after a step. `home` is the sharding for leaves that have
    no place of their own, or None.
    """
    places = [x.sharding if _stays(x, home) else home for x in leaves]
    placed = jax.device_put(list(map(_typed_copy, leaves, types)), places)
    # Even with `may_alias=False`, a resharded array may share memory on one of its devices.
    return [
        _copy(new) if isinstance(old, jax.Array) else new
        for old, new in zip(leaves, placed, strict=True)
    ]


def take_leaves(
    leaves: Sequence[Any], types: Sequence[Any], home: Any, needed: Any
) -> list[jax.Array]:
    """Like `copy_leaves`, but takes over the user's arrays, which become invalid.

    A leaf is still copied if it is on the host, or if it shares memory with an earlier leaf or with
    the pytree `needed`, which must stay valid.
    """
    seen = set().union(*map(_addresses, jax.tree.leaves(needed)))
    owned = {}
    for number, leaf in enumerate(leaves):
        addresses = _addresses(leaf)
        if addresses and seen.isdisjoint(addresses):
            seen |= addresses
        else:
            (owned[number],) = copy_leaves([leaf], [types[number]], home)
    # Make the copies first, since taking over an array may delete it.
    return [owned[n] if n in owned else _take(x, types[n], home) for n, x in enumerate(leaves)]


def _stays(leaf: Any, home: Any) -> bool:
    """True if the leaf was placed on purpose. Otherwise it moves to `home`.

    A leaf on one device cannot be used with a mesh of several, so it moves even if it is committed.
    Orbax restores a checkpoint into such leaves.
    """
    if not getattr(leaf, "committed", False):
        return False
    return home is None or leaf.sharding.num_devices > 1 or home.num_devices == 1


def _copy(array: jax.Array) -> jax.Array:
    """Prefers `device_put`, which compiles nothing, but cannot copy keys or multi-host arrays."""
    if isinstance(array.dtype, np.dtype) and array.is_fully_addressable:
        return jax.device_put(array, may_alias=False)
    return array.copy()


def _addresses(leaf: Any) -> set[tuple[jax.Device, int]]:
    """The addresses of a leaf's buffers. Two different array objects may share memory."""
    shards = leaf.addressable_shards if isinstance(leaf, jax.Array) else []
    return {(shard.device, shard.data.unsafe_buffer_pointer()) for shard in shards}


def _take(leaf: jax.Array, after: Any, home: Any) -> jax.Array:
    if (dtype := _promoted(leaf, after)) is not None:
        leaf = _strongly_typed(leaf) if dtype == leaf.dtype else _replace(leaf, leaf.astype(dtype))
    if home is not None and not _stays(leaf, home):
        leaf = _replace(leaf, jax.device_put(leaf, home))
    return leaf


def _replace(old: jax.Array, new: jax.Array) -> jax.Array:
    """Frees `old` at once, so that at most one leaf exists twice."""
    if _addresses(old).isdisjoint(_addresses(new)):
        old.delete()
    return new


@functools.partial(jax.jit, donate_argnums=0)
def _strongly_typed(leaf: jax.Array) -> jax.Array:
    return leaf.astype(leaf.dtype)


def _typed_copy(leaf: Any, after: Any) -> Any:
    dtype = _promoted(leaf, after)
    if isinstance(leaf, jax.Array):
        return leaf if dtype is None else leaf.astype(dtype)
    return np.array(leaf, dtype) if isinstance(leaf, np.ndarray) or dtype is not None else leaf


def _promoted(leaf: Any, after: Any) -> np.dtype | None:
    """The dtype that `lax.scan` would promote a weakly typed leaf to, or None if it would not."""
    before = jax.typeof(leaf)
    if not before.weak_type or (after.weak_type and after.dtype == before.dtype):
        return None
    return jnp.result_type(leaf, after)
