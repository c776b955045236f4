"""Loops inside a trace, where an outer loop fetches each block through a callback."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hybrid_loader._core.requests import BlockRequest, Purpose
from hybrid_loader._device.carry import Carry
from hybrid_loader._device.loops import LoopOptions, Step, StepFn, apply, scan_block, scan_nothing
from hybrid_loader._device.progress import Progress
from hybrid_loader._device.state import State, advanced, has_failed
from hybrid_loader._device.stepper import Stepper
from hybrid_loader._device.tracing import vary_like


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
        # Carry only the cache's header, or a gradient would store every block.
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
