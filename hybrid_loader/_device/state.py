"""The state of the in-jit view."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.extend
import numpy as np

from hybrid_loader._core.limits import MAX_STEPS


class Cache(NamedTuple):
    """The block on the device."""

    header: Any
    """int32[3]: the identity of its loader and origin, its first step, and its end step.

    Both steps are -1 once a refill has failed.
    """
    arrays: tuple[Any, ...]
    """The batch's leaves and then the mask, each [cache_size, batch_size, values]."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the cache as empty, since a loader in another process may have other data."""
        header = self.header
        if isinstance(header, np.ndarray | jax.Array) and is_concrete(header):
            header = header.clip(
                None, np.broadcast_to(np.array([MAX_STEPS, 0, 0], np.int32), header.shape)
            )
        return Cache, (header, self.arrays)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """A position in the loader's sequence of batches, as a pytree of fixed-shape arrays.

    Get one from `Loader.init_state`, and store it with `Loader.save_state`.

    Attributes:
        step: The number of batches taken so far, as an int32. The other fields are
            private to the loader.
    """

    step: jax.Array
    seed: jax.Array
    cache: Cache | None = dataclasses.field(repr=False)


def has_failed(header: Any) -> Any:
    return header[..., 2] < 0


def advanced(step: Any, count: Any) -> Any:
    """Adds to a step, and saturates at the limit, where the host raises and masks are false."""
    return step + jax.numpy.minimum(count, np.int32(MAX_STEPS) - jax.numpy.maximum(step, 0))


def is_tracing() -> bool:
    """True under any JAX transformation, including `grad` and `vmap` outside `jit`."""
    current = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(current != jax.extend.core.get_opaque_trace_state())


def is_staging() -> bool:
    """True inside `jit`, `scan` and the like, where even an operation with no input is traced."""
    return is_tracing() and isinstance(jax.lax.iota("int32", 0), jax.core.Tracer)


def vary_like(tree: Any, inputs: Any) -> Any:
    """Under `shard_map`, marks `tree` as varying across the same axes as `inputs`.

    JAX assumes that a callback's result is the same on all devices. A gradient that relies on this
    silently omits its sum over the devices.
    """

    def axes(array: Any) -> frozenset[Any]:
        return jax.typeof(array).manual_axis_type.varying

    def vary(array: Any) -> Any:
        missing = tuple(wanted - axes(array))
        return jax.lax.pcast(array, missing, to="varying") if missing else array

    wanted = frozenset().union(*map(axes, jax.tree.leaves(inputs)))
    return jax.tree.map(vary, tree)


def is_concrete(*values: Any) -> bool:
    return not any(isinstance(value, jax.core.Tracer) for value in values)
