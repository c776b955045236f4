"""Compiled loops: over a state's steps, and over all the records once."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hybrid_loader._device.placement import REPLICATED
from hybrid_loader._device.progress import Progress
from hybrid_loader._device.state import State
from hybrid_loader._device.stepper import Stepper
from hybrid_loader._order.base import Purpose

StepFn = Callable[[Any, Any, jax.Array], tuple[Any, Any]]


def scan_steps(
    stepper: Stepper,
    fn: StepFn,
    steps: int,
    progress: bool,
    operands: Any,
    carry: Any,
    state: State,
) -> tuple[Any, Any, State]:
    bar = Progress(steps) if progress else None

    def body(carried: Any, _: None) -> tuple[Any, Any]:
        carry, state, shown = carried
        batch, mask, state = stepper.next(operands, state)
        result = fn(carry, batch, mask)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise TypeError("scan's fn must return (carry, y). With no y, return (carry, None).")
        return (result[0], state, bar and bar.advance(shown)), result[1]

    with stepper.placement.context():
        (carry, state, _), ys = lax.scan(body, (carry, state, bar and bar.start()), length=steps)
    return carry, ys, state


def reduce_records(
    stepper: Stepper, fn: Callable[..., Any], steps: int, seed: np.ndarray, operands: Any, init: Any
) -> Any:
    def step(carry: Any, batch: Any, mask: jax.Array) -> tuple[Any, None]:
        return fn(carry, batch, mask), None

    with stepper.placement.context():
        return _scan_pass(stepper, Purpose.REDUCE, step, steps, seed, operands, init)[0]


def map_records(
    stepper: Stepper, fn: Callable[[Any], Any], count: int, seed: np.ndarray, operands: Any
) -> Any:
    rows = stepper.placement.batch_size

    def step(carry: None, batch: Any, mask: jax.Array) -> tuple[None, Any]:
        result = fn(batch)
        for path, leaf in jax.tree.leaves_with_path(result):
            if jnp.shape(leaf)[:1] != (rows,):
                raise ValueError(
                    f"map's fn must give one result for each of the {rows} rows, but its result"
                    f"{jax.tree_util.keystr(path)} has shape {jnp.shape(leaf)}. For a total, "
                    "use loader.reduce."
                )
        # N need not be a multiple of the shards, so the result is on every device.
        return None, stepper.placement.constrain(result, REPLICATED)

    with stepper.placement.context():
        _, results = _scan_pass(stepper, Purpose.MAP, step, -(-count // rows), seed, operands, None)
        flat = jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:count], results)
        return stepper.placement.constrain(flat, REPLICATED)


def _scan_pass(
    stepper: Stepper,
    purpose: Purpose,
    fn: StepFn,
    steps: int,
    seed: np.ndarray,
    operands: Any,
    carry: Any,
) -> tuple[Any, Any]:
    """Scans `fn` over the steps of a pass. A gradient keeps one carry for each block."""
    size = min(stepper.supply.cache_size, steps)
    blocks, rest = divmod(steps, size)
    words = jnp.asarray(seed)

    def step(carry: Any, taken: Any) -> tuple[Any, Any]:
        return fn(carry, *stepper.finish(taken[0], words, taken[1])[:2])

    def block(count: int, carried: Any, _: None) -> tuple[Any, Any]:
        carry, start = carried
        arrays, stop = stepper.supply.read(operands, purpose, words, start, count)
        carry, ys = lax.scan(step, carry, (arrays, start + jnp.arange(count, dtype=jnp.int32)))
        return (carry, stop), ys

    whole = jax.checkpoint(functools.partial(block, size), prevent_cse=False)
    carried, ys = lax.scan(whole, (carry, jnp.int32(0)), length=blocks)
    ys = jax.tree.map(lambda y: lax.collapse(y, 0, 2), ys)
    if rest:
        last = jax.checkpoint(functools.partial(block, rest))
        carried, tail = last(carried, None)
        ys = jax.tree.map(lambda *parts: jnp.concatenate(parts), ys, tail)
    return carried[0], ys
