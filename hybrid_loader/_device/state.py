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
    """int32[3]: whose it is (loader and origin), its first step, and the first that it lacks.

    The steps are -1 once a refill has failed.
    """
    arrays: tuple[Any, ...]
    """The batch's leaves and then the mask, each [cache_size, batch_size, values]."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled cache counts as empty, since another process's loader may have other data."""
        header = self.header
        if isinstance(header, np.ndarray | jax.Array) and is_concrete(header):
            header = header.clip(
                None, np.broadcast_to(np.array([MAX_STEPS, 0, 0], np.int32), header.shape)
            )
        return Cache, (header, self.arrays)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """Where a program is in the loader's batches: a pytree of arrays of fixed shapes.

    Get one from `Loader.init_state`, and store it with `Loader.save_state`.

    Attributes:
        step: The number of batches taken so far, as an int32. The other fields are
            the loader's own.
    """

    step: jax.Array
    seed: jax.Array
    cache: Cache | None = dataclasses.field(repr=False)


def has_failed(header: Any) -> Any:
    return header[..., 2] < 0


def advanced(step: Any, count: Any) -> Any:
    """The counter stops at the limit, where the host raises and a mask is all false."""
    return step + jax.numpy.minimum(count, np.int32(MAX_STEPS) - jax.numpy.maximum(step, 0))


def is_tracing() -> bool:
    """True under any transformation, `grad` and `vmap` outside `jit` included."""
    current = jax.extend.core.get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(current != jax.extend.core.get_opaque_trace_state())


def is_staging() -> bool:
    """True inside `jit` and its kin, where even an operation with no input is traced."""
    return is_tracing() and isinstance(jax.lax.iota("int32", 0), jax.core.Tracer)


def vary_like(tree: Any, inputs: Any) -> Any:
    """Under `shard_map`, marks `tree` as differing between devices wherever `inputs` do.

    JAX takes a callback's result to be the same on all, and a gradient that trusts that
    silently lacks its sum over the devices.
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
