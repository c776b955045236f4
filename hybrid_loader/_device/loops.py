"""The user's step, and the branch-free loop over a block's steps that every scan is built on."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hybrid_loader._core.requests import Purpose
from hybrid_loader._device.carry import Carry, TraceScalarsError
from hybrid_loader._device.state import advanced
from hybrid_loader._device.stepper import Stepper

StepFn = Callable[[Any, Any, jax.Array], tuple[Any, Any]]
Step = Callable[[Carry, Sequence[Any], Any, Any], tuple[Carry, Any]]
"""Computes `(carry, y)` from a carry, a step's arrays, the seed and the step's number."""


class LoopOptions(NamedTuple):
    """The arguments of `Loader.scan` that do not change its result."""

    progress: bool = False
    donate: bool = False
    unroll: int = 1


def make_step(stepper: Stepper, fn: StepFn) -> Step:
    """Jits the step, so that `fn` is traced only once for all the programs that contain it."""

    def step(carry: Carry, arrays: Sequence[Any], seed: Any, number: Any) -> tuple[Carry, Any]:
        with stepper.placement.context():
            return apply(fn, carry, *stepper.finish(arrays, seed, number)[:2])

    return jax.jit(step)


def apply(fn: StepFn, carry: Carry, batch: Any, mask: jax.Array) -> tuple[Carry, Any]:
    """Calls the user's step, and checks what it returns."""
    try:
        result = fn(carry.tree, batch, mask)
    except (ArithmeticError, AttributeError, TypeError) as error:
        if carry.fixed_scalars:
            raise TraceScalarsError(carry.fixed_scalars) from error
        raise
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("scan's fn must return (carry, y). With no y, return (carry, None).")
    return carry.followed_by(result[0]), result[1]


def scan_block(
    stepper: Stepper,
    purpose: Purpose,
    step: Step,
    unroll: int,
    operands: Any,
    carry: Carry,
    block: Sequence[Any],
    count: int,
    seed: Any,
    first: Any,
) -> tuple[Carry, Any]:
    """Runs the first `count` steps of a block. `first` is the number of its first step."""

    def body(carry: Carry, offset: jax.Array) -> tuple[Carry, Any]:
        # The block is not passed as the scan's `xs`, which `vmap` would copy to transpose.
        own = [lax.dynamic_index_in_dim(x, offset, keepdims=False) for x in block]
        arrays = stepper.supply.rows(operands, purpose, own)
        return step(carry, arrays, seed, advanced(first, offset.astype(jnp.int32)))

    return lax.scan(body, carry, lax.iota(jnp.uint32, count), unroll=min(unroll, count))


def scan_nothing(stepper: Stepper, step: Step, carry: Carry, seed: Any, first: Any) -> Any:
    """A loop of no steps, which still gives the carry and the empty `y`s their types."""

    def body(carry: Carry, _: None) -> tuple[Carry, Any]:
        return step(carry, stepper.zeros(), seed, first)

    with stepper.placement.context():
        return lax.scan(body, carry, length=0)
