"""The only place that sends batches from the host to a device.

The host reuses an array's memory as soon as nothing refers to it (see `_core/buffers.py`), but JAX
keeps reading that memory after `device_put` returns. So `Transfer` holds a reference to each array
until its copy is done. On a CPU, JAX may not copy at all. The result then refers to the array for
its whole life, so a batch that the user keeps never changes.
"""

import contextlib
import threading
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from hybrid_loader._device.placement import Placement


def passing_arguments() -> contextlib.AbstractContextManager[Any]:
    """Lets a program take the output of `Transfer.as_arguments`, despite any transfer guard."""
    return jax.transfer_guard_host_to_device("allow")


class _InFlight(NamedTuple):
    source: np.ndarray
    result: weakref.ref[Any]
    """The reference is weak, so that a batch which the user drops frees its device memory."""

    def is_done(self) -> bool:
        """True if the copy is done, or if its result was dropped or donated.

        Such a result cannot be queried, and JAX's own reference keeps the source alive.
        """
        result = self.result()
        try:
            return result is None or result.is_ready()
        except jax.errors.JaxRuntimeError:  # It was donated, perhaps just now by another thread.
            return True


class Transfer:
    """Starts copies to the devices of a placement, and does not wait for them.

    The caller must not write to an array that it has sent. The array may be read-only.
    """

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._in_flight: list[_InFlight] = []
        self._lock = threading.Lock()

    def send(
        self, arrays: Sequence[np.ndarray], lead: int = 0, *, device: Any = None
    ) -> list[jax.Array]:
        """Sends arrays that hold this process's rows, with `lead` axes before those rows.

        `device` is where they go if the loader has no sharding.
        """
        placement = self._placement
        if placement.spans_processes:
            results = [self._send_own_rows(array, lead) for array in arrays]
        elif placement.sharding is None:
            results = jax.device_put(list(arrays), device)
        else:
            shardings = [placement.sharding_of(array.ndim, lead) for array in arrays]
            results = jax.device_put(list(arrays), shardings)
        self._hold(arrays, results)
        return results

    def as_arguments(
        self, arrays: Sequence[np.ndarray], lead: int, *, device: Any = None
    ) -> list[Any]:
        """Like `send`, for arrays that go only to a program called under `passing_arguments`.

        On a CPU there is no copy to start early, so the program is given the NumPy arrays
        themselves. That costs a tenth as much as `device_put`, which would slow a loop of short
        steps by 10%.
        """
        if self._placement.sharding is None and device is None and jax.default_backend() == "cpu":
            return list(arrays)
        return self.send(arrays, lead, device=device)

    def send_tree(self, batch: Any) -> Any:
        """Sends the numeric NumPy leaves of any pytree, and keeps its other leaves as they are.

        The arrays go directly to the memory kind of the user's sharding.
        """
        placement = self._placement
        if placement.most_rows < placement.batch_size:
            raise ValueError(
                "collate gives batches whose shapes vary, but the sharding divides the rows among "
                "processes, which cannot know each other's shapes. Have collate pad to one fixed "
                "shape, or give each process a sharding of its own devices."
            )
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
        self._hold(sources, results)
        for number, result in zip(arrays, results, strict=True):
            leaves[number] = result
        return jax.tree.unflatten(treedef, leaves)

    def release(self) -> None:
        """Drops the references to arrays whose copies are done. Every send does this too."""
        self._hold([], [])

    def close(self) -> None:
        """Drops the references to all arrays.

        It does not wait, since a copy may be queued behind a long step. JAX's own reference keeps
        such an array alive until its copy is done.
        """
        self._in_flight = []

    def _send_own_rows(self, array: np.ndarray, lead: int) -> jax.Array:
        placement = self._placement
        sharding, shape = placement.sharding_of(array.ndim, lead), placement.whole(array, lead)
        indices = sharding.addressable_devices_indices_map(shape)
        shards = [placement.cut(array, lead, index) for index in indices.values()]
        placed = jax.device_put(shards, list(indices))
        return jax.make_array_from_single_device_arrays(shape, sharding, placed)

    def _hold(self, sources: Sequence[np.ndarray], results: Sequence[jax.Array]) -> None:
        started = map(_InFlight, sources, map(weakref.ref, results))
        with self._lock:
            self._in_flight = [x for x in (*self._in_flight, *started) if not x.is_done()]


def _holds_numbers(leaf: Any) -> bool:
    if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype.kind == "m":
        return False  # NumPy counts a duration as an integer, but JAX has no such dtype.
    return leaf.dtype.kind == "b" or jnp.issubdtype(leaf.dtype, jnp.number)
