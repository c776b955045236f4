"""The checks of the in-jit view: of the loader, and of the keys, steps and states that it gets."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hybrid_loader._core.arguments import integer
from hybrid_loader._core.limits import MAX_STEPS, step_limit_error
from hybrid_loader._core.requests import Purpose
from hybrid_loader._device.loops import LoopOptions
from hybrid_loader._device.state import State
from hybrid_loader._device.tracing import is_concrete
from hybrid_loader._engine import interrupts
from hybrid_loader._loader.components import NO_EPOCHS, Components
from hybrid_loader._order.epochs import order_for
from hybrid_loader._order.words import split_seed


def begin(components: Components) -> None:
    """Raises unless the in-jit view can run here, and lets Ctrl-C interrupt its callbacks."""
    components.check_open()
    components.check_for_device()
    for leaf in components.schema.leaves:
        if jax.dtypes.canonicalize_dtype(leaf.dtype) != leaf.dtype:
            raise ValueError(
                f"{leaf.name} is {leaf.dtype}, since the loader was made with jax_enable_x64 on. "
                "Keep it on, or make the loader again."
            )
    if components.options.sharding is not None and jax.sharding.get_abstract_mesh().manual_axes:
        raise ValueError(
            "a loader with a sharding places its own batches, so it cannot run inside pmap or "
            "shard_map. Take the batch outside, or leave out sharding to run chains."
        )
    if components.engine:
        interrupts.listen()


def begin_steps(components: Components, state: State, steps: int) -> None:
    """Like `begin`, for taking `steps` steps from a state."""
    begin(components)
    check_state(components, state)
    # A resident loader has no callback that could raise, so it can check only outside `jit`.
    if not components.engine and is_concrete(state.step):
        stop = int(jax.device_get(state.step)) + steps
        if stop > MAX_STEPS:
            raise step_limit_error(stop - 1)


def pass_steps(components: Components, name: str) -> int:
    """The number of steps in which `map` or `reduce` goes over all the records."""
    if components.order.num_records is None:
        raise ValueError(
            f"{name} goes over every record, but {NO_EPOCHS} has no length. Use scan with steps=, "
            "or for a stream that ends, reduce outside jit."
        )
    steps = order_for(Purpose.REDUCE, components.order).end
    if steps > MAX_STEPS:
        raise step_limit_error(steps - 1)
    return steps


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
    """Checks the `step` of `init_state`, which may be traced."""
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


def check_state(components: Components, state: Any, *, chains: bool = False) -> None:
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
    wanted = [(x.dtype, x.shape) for x in jax.tree.leaves(components.cache_spec)]
    if found != wanted:
        raise ValueError(
            f"the state is from a loader with other shapes: its cache holds {_show(found)}, but "
            f"this loader's holds {_show(wanted)}. Use this loader's init_state, or carry the "
            "position over with loader.load_state(other.save_state(state))."
        )


def _show(arrays: list[tuple[Any, tuple[int, ...]]]) -> str:
    return ", ".join(f"{dtype}{list(shape)}" for dtype, shape in arrays[1:-1]) or "nothing"
