"""The state of the in-jit view."""

import dataclasses
from typing import Any, NamedTuple

import jax


class Cache(NamedTuple):
    """The block on the device."""

    span: Any
    """int32[3]: the loader that filled it, its first step, and the first that it lacks."""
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


def is_concrete(*values: Any) -> bool:
    return not any(isinstance(value, jax.core.Tracer) for value in values)
