"""Loops outside any trace: Python feeds blocks to programs that hold no callback."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hybrid_loader._core.requests import BlockRequest, Position, Purpose
from hybrid_loader._device.cache import HostSupply
from hybrid_loader._device.carry import Carry
from hybrid_loader._device.loops import Step, on_block, scan_block
from hybrid_loader._device.placement import REPLICATED
from hybrid_loader._device.progress import open_bar
from hybrid_loader._device.stepper import Stepper
from hybrid_loader._order.words import split_seed

StepsLeft = Callable[[int, int], int]
"""How many steps a stream has from one on, as far as a number of them."""

_LENGTHS = 1024, 32, 1
"""Any rest of a loop is made up of these, so that few programs serve every length."""
_IN_FLIGHT = 3
"""One block computes, and the next two have been sent."""


class FedLoop:
    """The programs of one step function, one for each length of block."""

    def __init__(self, stepper: Stepper, purpose: Purpose, step: Step) -> None:
        self._stepper, self._purpose = stepper, purpose
        program = functools.partial(_run_block, stepper, purpose, step)
        self._program = jax.jit(program, static_argnums=0, donate_argnums=1)
        self._one_step = jax.jit(functools.partial(_run_on_zeros, stepper, step))
        self._first_rest: int | None = None

    def run(
        self,
        carry: Carry,
        start: Position,
        steps: int,
        *,
        progress: bool,
        place: Any = None,
        steps_left: StepsLeft | None = None,
    ) -> tuple[Carry, list[Any]]:
        """The last carry, which may still be computing, and the `y`s of each block.

        `place` is where to run, for a loader with no sharding of its own. `steps_left` ends the
        loop sooner.
        """
        results = []
        running: collections.deque[tuple[int, jax.Array]] = collections.deque()

        def argument(value: np.ndarray) -> Any:
            return self._stepper.transfer.send([value], REPLICATED, device=place)[0]

        seed, number = argument(split_seed(start.seed)), argument(np.array(start.step, np.int32))
        needs_number = self._stepper.stages or not isinstance(self._stepper.supply, HostSupply)

        with open_bar(steps) if progress else contextlib.nullcontext() as bar:

            def wait(left: int) -> None:
                while len(running) > left:
                    count, done = running.popleft()
                    jax.block_until_ready(done)
                    if bar is not None:
                        bar.update(count)

            carry = self._own(carry, seed, number)
            try:
                for step, count, block in self._blocks(start, steps, steps_left):
                    if needs_number:
                        number = argument(np.array(step, np.int32))
                    if isinstance(self._stepper.supply, HostSupply):
                        block = self._stepper.transfer.send(block, 1, device=place)
                    carry, ys, done = self._program(count, carry, block, seed, number)
                    results.append(ys)
                    running.append((count, done))
                    wait(_IN_FLIGHT - 1)
            except Exception:
                wait(0)  # The steps before a bad record run to their end.
                raise
            if bar is not None:
                wait(0)
        return carry, results

    def _blocks(
        self, start: Position, steps: int, steps_left: StepsLeft | None
    ) -> Iterator[tuple[int, int, Any]]:
        """Each block's first step, its length, and its arrays or the resident data."""
        supply, taken = self._stepper.supply, 0
        # Several processes must run the same programs, whichever of them has the bad record.
        may_be_short = (
            self._purpose is Purpose.STEPS and not self._stepper.placement.spans_processes
        )
        while left := steps_left(taken, supply.cache_size) if steps_left else steps - taken:
            count = self._length(left)
            if not isinstance(supply, HostSupply):
                yield start.step + taken, count, supply.operands()
                taken += count
                continue
            request = BlockRequest(self._purpose, count, count, steps, may_be_short=may_be_short)
            position = start._replace(step=start.step + taken, taken=taken)
            for arrays in supply.feed(request, position):
                yield start.step + taken, len(arrays[-1]), arrays
                taken += len(arrays[-1])

    def _length(self, left: int) -> int:
        size = self._stepper.supply.cache_size
        if left >= size:
            return size
        # Most programs run the same number of steps again and again.
        self._first_rest = self._first_rest or left
        return max(length for length in (self._first_rest, *_LENGTHS) if length <= left)

    def _own(self, carry: Carry, seed: jax.Array, number: jax.Array) -> Carry:
        """A copy to donate, with the types and places that a block gives it.

        Else the second block would compile anew.
        """
        leaves, placement = carry.traced, self._stepper.placement
        leaves = [x.__jax_array__() if hasattr(x, "__jax_array__") else x for x in leaves]
        compiles = not jax.config.jax_disable_jit  # type: ignore[attr-defined]
        if compiles and any(jax.typeof(leaf).weak_type for leaf in leaves):
            with placement.context():
                after, _ = jax.eval_shape(self._one_step, carry, seed, number)
            leaves = list(map(_typed_like, leaves, after.traced))
        return Carry(placement.copies(leaves), carry.treedef, carry.fixed)


def _typed_like(leaf: Any, spec: jax.ShapeDtypeStruct) -> Any:
    before = jax.typeof(leaf)
    if not before.weak_type or (spec.weak_type and spec.dtype == before.dtype):
        return leaf
    dtype = jnp.result_type(leaf, spec)  # As `lax.scan` promotes it.
    return leaf.astype(dtype) if isinstance(leaf, jax.Array) else np.asarray(leaf, dtype)


def _run_on_zeros(stepper: Stepper, step: Step, carry: Carry, seed: Any, number: Any) -> Any:
    zeros = [jnp.zeros(spec.shape, spec.dtype) for spec in stepper.specs]
    return step(carry, stepper.placement.constrain(zeros), seed, number)


def _run_block(
    stepper: Stepper,
    purpose: Purpose,
    step: Step,
    count: int,
    carry: Carry,
    block: Any,
    seed: Any,
    first: Any,
) -> tuple[Carry, Any, jax.Array]:
    """The last result is only there to be waited for, since the carry gets donated."""
    with stepper.placement.context():
        if not isinstance(stepper.supply, HostSupply):
            request = BlockRequest(purpose, count, count, count)
            step = on_block(stepper, purpose, block, step)
            block, _ = stepper.supply.read(block, request, seed, first, None, None)
        carry, ys = scan_block(step, carry, block, seed, first)
        if purpose is Purpose.MAP:
            ys = jax.tree.map(lambda y: jax.lax.collapse(y, 0, 2), ys)
        return carry, ys, first + 1
