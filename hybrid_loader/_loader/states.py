"""Checking the keys, steps, states and options that a user hands to the in-jit view."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hybrid_loader._core.arguments import integer
from hybrid_loader._core.limits import MAX_STEPS
from hybrid_loader._device.loops import LoopOptions
from hybrid_loader._device.state import State
from hybrid_loader._device.tracing import is_concrete
from hybrid_loader._order.words import split_seed


def seed_words(key: Any, default: int) -> Any:
    """The uint32[2] seed of one typed or raw PRNG key, or of `default` if the key is None."""
    if key is None:
        return split_seed(default)
    dtype = getattr(key, "dtype", None)
    typed = dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)
    if not typed and (dtype != np.uint32 or not key.ndim):
        raise TypeError(f"key must be a JAX PRNG key, but is {key!r}. Use jax.random.key(seed).")
    words = jax.random.key_data(key) if typed else key
    if words.shape not in ((2,), (4,)):
        raise ValueError(
            f"key must be one key, but has shape {key.shape}. For chains, use "
            "jax.vmap(loader.init_state)(keys)."
        )
    return (jax.device_get(words) if is_concrete(words) else words)[:2]


def first_step(step: Any) -> Any:
    if is_concrete(step):
        return np.int32(integer("step", jax.device_get(step), 0))
    if step.ndim or not jnp.issubdtype(step.dtype, jnp.integer):
        raise TypeError(f"step must be one integer, but is {step}. For chains, use jax.vmap.")
    if jnp.iinfo(step.dtype).max > np.iinfo(np.int32).max:
        # A step that is too large must not wrap around to a valid one. -1 is refused later.
        fits = step.astype(jnp.int32).astype(step.dtype) == step
        return jnp.where(fits, step.astype(jnp.int32), -1)
    return step


def loop_options(progress: Any, donate: Any, unroll: Any) -> LoopOptions:
    if not isinstance(donate, bool | np.bool_):
        raise TypeError(f"donate must be True or False, for the whole carry, but is {donate!r}.")
    if isinstance(unroll, bool | np.bool_):  # As in `lax.scan`, True unrolls the whole loop.
        unroll = MAX_STEPS if unroll else 1
    return LoopOptions(bool(progress), bool(donate), integer("unroll", unroll, 1))


def check_state(state: Any, cache_spec: Any, *, chains: bool = False) -> None:
    """Raises unless `state` has this loader's shapes. With `chains`, it may be stacked states."""
    if not isinstance(state, State):
        raise TypeError(
            f"state must come from loader.init_state or loader.load_state, but is a "
            f"{type(state).__name__}."
        )
    lead = np.ndim(state.step)
    if lead and not chains:
        raise ValueError(
            f"the state holds chains of shape {np.shape(state.step)}, but this call needs a single "
            "chain. Call it under jax.vmap, or pick a chain with jax.tree.map."
        )
    found = [(x.dtype, x.shape[lead:]) for x in jax.tree.leaves(state.cache)]
    wanted = [(x.dtype, x.shape) for x in jax.tree.leaves(cache_spec)]
    if found != wanted:
        raise ValueError(
            f"the state is from a loader with other shapes: its cache holds {_show(found)}, but "
            f"this loader's holds {_show(wanted)}. Use this loader's init_state, or carry the "
            "position over with loader.load_state(other.save_state(state))."
        )


def _show(arrays: list[tuple[Any, tuple[int, ...]]]) -> str:
    return ", ".join(f"{dtype}{list(shape)}" for dtype, shape in arrays[1:-1]) or "nothing"
