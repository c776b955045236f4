"""Loops inside a trace: an outer one over blocks, and an inner one with no branch in it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hybrid_loader._core.requests import BlockRequest, Purpose
from hybrid_loader._device.carry import Carry, TraceScalarsError
from hybrid_loader._device.progress import Progress
from hybrid_loader._device.state import State, advanced, has_failed, vary_like
from hybrid_loader._device.stepper import Stepper

StepFn = Callable[[Any, Any, jax.Array], tuple[Any, Any]]
Step = Callable[[Carry, Sequence[Any], Any, Any], tuple[Carry, Any]]
"""`(carry, y)` from a carry, a step's arrays, the seed and the step's number."""


def make_step(stepper: Stepper, fn: StepFn) -> Step:
    """Jitted, so that `fn` is traced once for all the loops and programs that hold it."""

    def step(carry: Carry, arrays: Sequence[Any], seed: Any, number: Any) -> tuple[Carry, Any]:
        with stepper.placement.context():
            return _apply(fn, carry, *stepper.finish(arrays, seed, number)[:2])

    return jax.jit(step)


def _apply(fn: StepFn, carry: Carry, batch: Any, mask: jax.Array) -> tuple[Carry, Any]:
    try:
        result = fn(carry.tree, batch, mask)
    except (ArithmeticError, AttributeError, TypeError) as error:
        if carry.fixed_scalars:
            raise TraceScalarsError(carry.fixed_scalars) from error
        raise
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError("scan's fn must return (carry, y). With no y, return (carry, None).")
    return carry.followed_by(result[0]), result[1]


def on_block(stepper: Stepper, purpose: Purpose, operands: Any, step: Step) -> Step:
    """The step, taking its part of what the supply calls a block."""
    rows = functools.partial(stepper.supply.rows, operands, purpose)
    return lambda carry, arrays, seed, number: step(carry, rows(arrays), seed, number)


def scan_block(step: Step, carry: Carry, arrays: Sequence[Any], seed: Any, first: Any) -> Any:
    def body(carry: Carry, offset: jax.Array) -> tuple[Carry, Any]:
        # Not as the scan's `xs`, which `vmap` would transpose in a copy of the whole block.
        own = [lax.dynamic_index_in_dim(x, offset, keepdims=False) for x in arrays]
        return step(carry, own, seed, advanced(first, offset.astype(jnp.int32)))

    return lax.scan(body, carry, lax.iota(jnp.uint32, len(arrays[-1])))


def scan_steps(
    stepper: Stepper,
    step: Step,
    steps: int,
    progress: bool,
    operands: Any,
    carry: Carry,
    state: State,
) -> tuple[Carry, Any, State]:
    bar, supply, cache = Progress(steps) if progress else None, stepper.supply, state.cache
    with stepper.placement.context():
        if not steps:
            none = [jnp.zeros((0, *x.shape), x.dtype) for x in stepper.specs]
            carry, ys = lax.scan(lambda c, x: step(c, x, state.seed, state.step), carry, none)
        elif steps < supply.cache_size and not bar:
            # Through the cache, or a caller's loop over short scans would call the host in each.
            arrays, cache = supply.take(operands, state, steps)
            step = on_block(stepper, Purpose.STEPS, operands, step)
            carry, ys = scan_block(step, carry, arrays, state.seed, state.step)
        else:
            blocks = _Blocks(stepper, Purpose.STEPS, step, steps, operands, state, bar)
            carry, ys, span = blocks.scan(carry, cache and cache.span)
            cache = cache and cache._replace(span=span)
        return carry, ys, State(advanced(state.step, np.int32(steps)), state.seed, cache)


def scan_one_by_one(
    stepper: Stepper,
    fn: StepFn,
    steps: int,
    progress: bool,
    operands: Any,
    carry: Carry,
    state: State,
) -> tuple[Carry, Any, State]:
    """For a `HostCallback`, which must see each batch before the one that fails."""
    bar = Progress(steps) if progress else None

    def body(carried: Any, _: None) -> tuple[Any, Any]:
        carry, state, shown = carried
        batch, mask, state = stepper.next(operands, state)
        carry, y = _apply(fn, carry, batch, mask)
        return (carry, state, bar and bar.advance(shown, 1)), y

    with stepper.placement.context():
        (carry, state, _), ys = lax.scan(body, (carry, state, bar and bar.start()), length=steps)
    return carry, ys, state


def scan_pass(
    stepper: Stepper,
    purpose: Purpose,
    step: Step,
    steps: int,
    seed: np.ndarray,
    operands: Any,
    carry: Carry,
) -> tuple[Carry, Any]:
    """Goes over all the records once. A gradient keeps one carry for each block."""
    with stepper.placement.context():
        start = State(jnp.int32(0), jnp.asarray(seed), None)
        blocks = _Blocks(stepper, purpose, step, steps, operands, start, None)
        cache = stepper.supply.empty_cache(1)
        carry, ys, span = blocks.scan(carry, cache and cache.span)

        def spoil(array: Any) -> Any:
            """There is no state to note a failure in, where the runtime has carried on."""
            if span is None or not jnp.issubdtype(array.dtype, jnp.floating):
                return array
            return jnp.where(has_failed(span), jnp.nan, array)

        return jax.tree.map(spoil, (carry, ys))


@dataclasses.dataclass(frozen=True)
class _Blocks:
    """The step stands twice in it: for the whole blocks, and for the rest."""

    stepper: Stepper
    purpose: Purpose
    step: Step
    steps: int
    operands: Any
    start: State
    bar: Progress | None

    def scan(self, carry: Carry, span: Any) -> tuple[Carry, Any, Any]:
        size = min(self.stepper.supply.cache_size, self.steps)
        blocks, rest = divmod(self.steps, size)
        whole, last = (functools.partial(self._block, count) for count in (size, rest))
        if self.purpose is not Purpose.STEPS:
            whole, last = jax.checkpoint(whole, prevent_cse=False), jax.checkpoint(last)  # type: ignore[assignment]
        span = vary_like(span, (self.start.seed, self.start.step))
        carried = carry, span, self.bar and self.bar.start()
        carried, ys = lax.scan(whole, carried, lax.iota(jnp.int32, blocks) * np.int32(size))
        ys = jax.tree.map(lambda y: lax.collapse(y, 0, 2), ys)
        if rest:
            carried, tail = last(carried, jnp.int32(blocks * size))
            ys = jax.tree.map(lambda *parts: jnp.concatenate(parts), ys, tail)
        return carried[0], ys, carried[1]

    def _block(self, count: int, carried: Any, taken: Any) -> tuple[Any, Any]:
        carry, span, shown = carried
        seed, first = self.start.seed, advanced(self.start.step, taken)
        request = BlockRequest(self.purpose, count, count, self.steps)
        arrays, span = self.stepper.supply.read(self.operands, request, seed, first, taken, span)
        step = on_block(self.stepper, self.purpose, self.operands, self.step)
        carry, ys = scan_block(step, carry, arrays, seed, first)
        return (carry, span, self.bar and self.bar.advance(shown, count)), ys
