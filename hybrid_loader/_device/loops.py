"""Loops inside a trace: an outer loop over blocks, and a branch-free inner loop over steps."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hybrid_loader._core.requests import BlockRequest, Purpose
from hybrid_loader._device.carry import Carry, TraceScalarsError
from hybrid_loader._device.progress import Progress
from hybrid_loader._device.state import State, advanced, has_failed
from hybrid_loader._device.stepper import Stepper
from hybrid_loader._device.tracing import vary_like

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


def scan_steps(
    stepper: Stepper,
    step: Step,
    steps: int,
    options: LoopOptions,
    operands: Any,
    carry: Carry,
    state: State,
) -> tuple[Carry, Any, State]:
    """`Loader.scan` inside a trace, a block at a time."""
    bar, supply, cache = Progress(steps) if options.progress else None, stepper.supply, state.cache
    run_block = functools.partial(
        scan_block, stepper, Purpose.STEPS, step, options.unroll, operands
    )
    with stepper.placement.context():
        if not steps:
            carry, ys = scan_nothing(stepper, step, carry, state.seed, state.step)
        elif steps < supply.cache_size and not bar:
            # Use the cache. Otherwise a caller's loop over short scans would call the host in each.
            block, cache = supply.take(operands, state, steps)
            carry, ys = run_block(carry, block, steps, state.seed, state.step)
        else:
            loop = _LoopOverBlocks(stepper, Purpose.STEPS, run_block, steps, operands, state, bar)
            carry, ys, cache = loop.scan(carry, cache)
        return carry, ys, State(advanced(state.step, np.int32(steps)), state.seed, cache)


def scan_one_by_one(
    stepper: Stepper,
    fn: StepFn,
    steps: int,
    options: LoopOptions,
    operands: Any,
    carry: Carry,
    state: State,
) -> tuple[Carry, Any, State]:
    """Scans one step at a time, so that a `HostCallback` sees every batch before a failure."""
    bar = Progress(steps) if options.progress else None

    def body(carried: Any, _: None) -> tuple[Any, Any]:
        carry, state, shown = carried
        batch, mask, state = stepper.next(operands, state)
        carry, y = apply(fn, carry, batch, mask)
        return (carry, state, bar and bar.advance(shown, 1)), y

    with stepper.placement.context():
        carried, unroll = (carry, state, bar and bar.start()), min(options.unroll, steps or 1)
        (carry, state, _), ys = lax.scan(body, carried, length=steps, unroll=unroll)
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
    """Scans over all the records once. A gradient stores only one carry for each block."""
    with stepper.placement.context():
        start = State(jnp.int32(0), jnp.asarray(seed), None)
        run_block = functools.partial(scan_block, stepper, purpose, step, 1, operands)
        loop = _LoopOverBlocks(stepper, purpose, run_block, steps, operands, start, None)
        cache = stepper.supply.empty_cache(1)
        carry, ys, cache = loop.scan(carry, cache and cache._replace(arrays=()))

        def nan_if_failed(array: Any) -> Any:
            """Gives NaN if the runtime continued after an error, as there is no state to mark."""
            if cache is None or not jnp.issubdtype(array.dtype, jnp.floating):
                return array
            return jnp.where(has_failed(cache.header), jnp.nan, array)

        return jax.tree.map(nan_if_failed, (carry, ys))


@dataclasses.dataclass(frozen=True)
class _LoopOverBlocks:
    """The outer loop. It traces the inner loop twice: for whole blocks, and for the remainder."""

    stepper: Stepper
    purpose: Purpose
    run_block: Callable[..., tuple[Carry, Any]]
    steps: int
    operands: Any
    start: State
    bar: Progress | None

    def scan(self, carry: Carry, cache: Any) -> tuple[Carry, Any, Any]:
        size = min(self.stepper.supply.cache_size, self.steps)
        blocks, rest = divmod(self.steps, size)
        whole, last = (functools.partial(self._block, count) for count in (size, rest))
        if self.purpose is not Purpose.STEPS:
            whole, last = jax.checkpoint(whole, prevent_cse=False), jax.checkpoint(last)  # type: ignore[assignment]
        cache = vary_like(cache, (self.start.seed, self.start.step))
        carried = carry, cache, self.bar and self.bar.start()
        carried, ys = lax.scan(whole, carried, lax.iota(jnp.int32, blocks) * np.int32(size))
        ys = jax.tree.map(lambda y: lax.collapse(y, 0, 2), ys)
        if rest:
            carried, tail = last(carried, jnp.int32(blocks * size))
            ys = jax.tree.map(lambda *parts: jnp.concatenate(parts), ys, tail)
        return carried[0], ys, carried[1]

    def _block(self, count: int, carried: Any, taken: Any) -> tuple[Any, Any]:
        carry, cache, shown = carried
        seed, first = self.start.seed, advanced(self.start.step, taken)
        request = BlockRequest(self.purpose, count, count, self.steps)
        arrays, cache = self.stepper.supply.read(self.operands, request, seed, first, taken, cache)
        carry, ys = self.run_block(carry, arrays, count, seed, first)
        return (carry, cache, self.bar and self.bar.advance(shown, count)), ys
