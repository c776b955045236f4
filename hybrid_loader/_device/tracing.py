"""Asking JAX about the current trace."""

from typing import Any

import jax
import jax.extend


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
