"""The state of the in-jit view."""

import dataclasses
from typing import Any, NamedTuple

import jax


class Cache(NamedTuple):
    """The block on the device."""

    span: Any
    """int32[3]: whose it is (loader and origin), its first step, and the first that it lacks."""
    arrays: tuple[Any, ...]
    """The batch's leaves and then the mask, each [cache_size, batch_size, values]."""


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


def is_staging() -> bool:
    """True inside `jit` and its kin, where even an operation with no input is traced."""
    return isinstance(jax.lax.iota("int32", 0), jax.core.Tracer)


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
