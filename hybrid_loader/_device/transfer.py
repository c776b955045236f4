"""The only place that sends batches from the host to a device. No function waits for its copies.

The caller must not write to an array that it has sent, but may drop it. The host reuses an array's
memory only when nothing refers to the array (see `_core/buffers.py`), and JAX keeps a reference
until its copy is done. On a CPU, JAX may not copy at all. The result then refers to the array for
its whole life, so a batch that the user keeps never changes.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hybrid_loader._device.placement import Placement


def send(
    placement: Placement, arrays: Sequence[np.ndarray], lead: int = 0, device: Any = None
) -> list[jax.Array]:
    """Sends arrays that hold this process's rows, with `lead` axes before those rows.

    `device` is where they go if the loader has no sharding.
    """
    if placement.spans_processes:
        return [_send_own_rows(placement, array, lead) for array in arrays]
    if placement.sharding is None:
        return jax.device_put(list(arrays), device)
    return jax.device_put(list(arrays), [placement.sharding_of(x.ndim, lead) for x in arrays])


def as_arguments(
    placement: Placement, arrays: Sequence[np.ndarray], lead: int, device: Any = None
) -> list[Any]:
    """Like `send`, for arrays that go only to a program called under `passing_arguments`.

    On a CPU there is no copy to start early, so the program is given the NumPy arrays themselves.
    That costs a tenth as much as `device_put`, which would slow a loop of short steps by 10%.
    """
    if placement.sharding is None and device is None and jax.default_backend() == "cpu":
        return list(arrays)
    return send(placement, arrays, lead, device)


def passing_arguments() -> contextlib.AbstractContextManager[Any]:
    """Lets a program take the output of `as_arguments`, despite any transfer guard."""
    return jax.transfer_guard_host_to_device("allow")


def send_tree(placement: Placement, batch: Any) -> Any:
    """Sends the numeric NumPy leaves of a loose batch, and keeps its other leaves as they are.

    This process must hold all the rows. They go directly to the memory kind of the user's sharding.
    """
    pairs, treedef = jax.tree.flatten_with_path(batch)
    leaves = [leaf for _, leaf in pairs]
    arrays = {n: np.asarray(leaf) for n, leaf in enumerate(leaves) if _holds_numbers(leaf)}
    for number, array in arrays.items():
        path = jax.tree_util.keystr(pairs[number][0])
        placement.check(f"leaf {path} from collate" if path else "collate's batch", array.shape)
    sources = list(arrays.values())
    shardings = [placement.sharding_of(array.ndim, delivered=True) for array in sources]
    if placement.spans_processes:  # Here `device_put` would compare all processes' values.
        results = [
            jax.make_array_from_callback(array.shape, sharding, array.__getitem__)
            for array, sharding in zip(sources, shardings, strict=True)
        ]
    else:
        results = jax.device_put(sources, shardings)
    for number, result in zip(arrays, results, strict=True):
        leaves[number] = result
    return jax.tree.unflatten(treedef, leaves)


def _send_own_rows(placement: Placement, array: np.ndarray, lead: int) -> jax.Array:
    sharding, shape = placement.sharding_of(array.ndim, lead), placement.whole(array, lead)
    indices = sharding.addressable_devices_indices_map(shape)
    shards = [placement.cut(array, lead, index) for index in indices.values()]
    placed = jax.device_put(shards, list(indices))
    return jax.make_array_from_single_device_arrays(shape, sharding, placed)


def _holds_numbers(leaf: Any) -> bool:
    if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype.kind == "m":
        return False  # NumPy counts a duration as an integer, but JAX has no such dtype.
    return leaf.dtype.kind == "b" or jnp.issubdtype(leaf.dtype, jnp.number)
