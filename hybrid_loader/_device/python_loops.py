"""Loops outside any trace, where Python sends blocks to programs that contain no callback."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from hybrid_loader._core.requests import BlockRequest, BlockStart, Purpose
from hybrid_loader._device import donation, loops, transfer
from hybrid_loader._device.carry import Carry
from hybrid_loader._device.compiled import Compiled
from hybrid_loader._device.host_supply import HostSupply
from hybrid_loader._device.placement import REPLICATED
from hybrid_loader._device.progress import open_bar
from hybrid_loader._device.runner import Call, Outputs, Runner, one_ahead
from hybrid_loader._device.state import State
from hybrid_loader._device.stepper import Stepper
from hybrid_loader._order.words import split_seed

StepsLeft = Callable[[int, int], int]
"""Given a step and a limit, how many steps a stream has from that step on, up to the limit."""

_LENGTHS = 1024, 32, 1
"""The end of a loop is run in blocks of these lengths, so that few programs are compiled."""


class _Start(NamedTuple):
    """Where a loop starts, on the host and on the device."""

    on_host: BlockStart
    seed: Any
    step: Any
    device: Any
    """Where the loop runs if the loader has no sharding, or None for JAX's default."""


class PythonLoop:
    """Runs one step function from Python, with a compiled program for each length of block."""

    def __init__(
        self, compiled: Compiled, purpose: Purpose, fn: loops.StepFn, step: loops.Step
    ) -> None:
        stepper = compiled.stepper
        self._compiled, self._stepper, self._purpose = compiled, stepper, purpose
        run_block = functools.partial(_run_block, stepper, purpose, step)
        self._run_block = jax.jit(run_block, static_argnums=(0, 1), donate_argnames="carry")
        self._run_step = jax.jit(functools.partial(_run_step, stepper, fn), donate_argnames="carry")
        self._next = jax.jit(functools.partial(stepper.next), donate_argnames="state")
        self._types_after = jax.jit(functools.partial(_one_step, stepper, step)).eval_shape
        self._first_remainder: int | None = None

    def scan(
        self, carry: Carry, state: State, steps: int, options: loops.LoopOptions
    ) -> tuple[Carry, Any, State]:
        """Returns the last carry, which may still be computing, the `y`s and the last state."""
        on_host = BlockStart(*map(int, self._compiled.starts_of(state)))
        is_placed = getattr(state.step, "committed", False) and not self._stepper.placement.sharding
        start = self._start(on_host, state.step.sharding if is_placed else None)

        def state_after(steps: int) -> State:
            after = on_host._replace(step=on_host.step + steps)
            return self._compiled.state_at(after, start.device)

        calls: Iterable[Call]
        if not steps:
            calls = [self._call(start, 0, 0, None, 1)]
        elif self._stepper.calls_user:
            calls = self._single_steps(state_after(0), steps)
        else:
            calls = one_ahead(self._blocks(start, steps, options.unroll))
        with open_bar(steps) if options.progress else contextlib.nullcontext() as bar:
            runner = Runner(self._own(carry, start, options.donate, state), options.donate, bar)
            try:
                carry, ys = self._run(runner, calls, None)
                return carry, ys, state_after(steps)
            except BaseException as error:
                if options.donate and not any(x.is_deleted() for x in runner.carry.traced):
                    _attach_progress(
                        error, runner.carry.tree, state_after(runner.steps), runner.steps
                    )
                raise

    def run_pass(
        self,
        on_host: BlockStart,
        steps: int,
        rows: int | None,
        steps_left: StepsLeft | None,
        carry: Carry,
    ) -> tuple[Carry, Any]:
        """Runs `map` or `reduce`. It keeps `rows` of the `y`s. `steps_left` may end it early."""
        start = self._start(on_host, None)
        calls = one_ahead(self._blocks(start, steps, 1, steps_left))
        return self._run(Runner(self._own(carry, start), False, None), calls, rows)

    def _run(self, runner: Runner, calls: Iterable[Call], rows: int | None) -> Any:
        ys = runner.run(calls)
        return runner.carry, self._compiled.joiner.join(ys, rows) if ys else None

    def _start(self, on_host: BlockStart, device: Any) -> _Start:
        arrays = split_seed(on_host.seed), np.array(on_host.step, np.int32)
        seed, step = transfer.as_arguments(self._stepper.placement, arrays, REPLICATED, device)
        return _Start(on_host, seed, step, device)

    def _own(self, carry: Carry, start: _Start, donate: bool = False, state: Any = None) -> Carry:
        """A carry that the loop may donate: the user's own with `donate`, and otherwise a copy."""
        leaves = [x.__jax_array__() if hasattr(x, "__jax_array__") else x for x in carry.traced]
        if any(isinstance(leaf, jax.Array) and leaf.is_deleted() for leaf in leaves):
            raise ValueError(
                "the carry holds an array that has been donated or deleted. Continue with the "
                "carry that scan returned or, after an error, with error.carry."
            )
        placement, types = self._stepper.placement, [jax.typeof(leaf) for leaf in leaves]
        # Tracing shows what weak types will become. It also lets a step that cannot be traced fail,
        # or be retried, before any array is donated or any batch is read.
        must_trace = donate or carry.fixed_scalars or any(x.weak_type for x in types)
        if must_trace and not jax.config.values["jax_disable_jit"]:
            with placement.context():
                types = self._types_after(carry, start.seed, start.step).traced
        home = None if placement.spans_processes else placement.sharding_of(0, REPLICATED)
        if donate:
            needed = state, self._stepper.supply.operands()
            leaves = donation.take_leaves(leaves, types, home or start.device, needed)
        else:
            leaves = donation.copy_leaves(leaves, types, home or start.device)
        return dataclasses.replace(carry, traced=leaves)

    def _blocks(
        self, start: _Start, steps: int, unroll: int, steps_left: StepsLeft | None = None
    ) -> Iterator[Call]:
        """Yields a call for each block. Each `next` reads a block and sends it to the device."""
        stepper, supply, taken = self._stepper, self._stepper.supply, 0
        # All processes must run the same programs, whichever of them has a bad record.
        may_be_short = self._purpose is Purpose.STEPS and not stepper.placement.spans_processes
        while left := steps_left(taken, supply.cache_size) if steps_left else steps - taken:
            count = self._length(left)
            if not isinstance(supply, HostSupply):
                yield self._call(start, taken, count, supply.operands(), unroll)
                taken += count
                continue
            request = BlockRequest(self._purpose, count, count, steps, may_be_short=may_be_short)
            block_start = start.on_host._replace(step=start.on_host.step + taken, taken=taken)
            for arrays in supply.blocks(request, block_start):
                block = transfer.as_arguments(stepper.placement, arrays, 1, start.device)
                yield self._call(start, taken, len(arrays[-1]), block, unroll)
                taken += len(arrays[-1])

    def _length(self, left: int) -> int:
        """The number of steps in the next block, if the loop has `left` steps to go."""
        size = self._stepper.supply.cache_size
        if left >= size:
            return size
        # Most users run the same number of steps repeatedly, so compile the first remainder's
        # length exactly.
        self._first_remainder = self._first_remainder or left
        return max(length for length in (self._first_remainder, *_LENGTHS) if length <= left)

    def _call(self, start: _Start, taken: int, count: int, data: Any, unroll: int) -> Call:
        stepper, first = self._stepper, start.step
        # Only a device transform and a resident gather use the step's number.
        if taken and (stepper.stages or not isinstance(stepper.supply, HostSupply)):
            number = np.array(start.on_host.step + taken, np.int32)
            (first,) = transfer.as_arguments(stepper.placement, [number], REPLICATED, start.device)
        program = functools.partial(self._run_block, count, unroll, data, start.seed, first)
        return Call(count, program)

    def _single_steps(self, state: State, steps: int) -> Iterator[Call]:
        """Runs a `HostCallback` in a separate program, so that its errors don't lose the carry."""
        operands = self._stepper.supply.operands()
        for _ in range(steps):
            batch, mask, state = self._compiled.errors.call(self._next, operands, state, wait=True)
            yield Call(1, functools.partial(self._run_step, batch, mask))


def _attach_progress(error: Any, carry: Any, state: State, steps: int) -> None:
    error.carry, error.state = carry, state
    error.add_note(
        f"scan ran {steps} steps on the donated carry. To continue from there, use this error's "
        "attributes `carry` and `state`."
    )


def _one_step(stepper: Stepper, step: loops.Step, carry: Carry, seed: Any, number: Any) -> Carry:
    return step(carry, stepper.zeros(), seed, number)[0]


def _run_block(
    stepper: Stepper,
    purpose: Purpose,
    step: loops.Step,
    count: int,
    unroll: int,
    data: Any,
    seed: Any,
    first: Any,
    carry: Carry,
) -> Outputs:
    """`data` is a block from the host, or all the data of a resident loader."""
    if not count:
        return *loops.scan_nothing(stepper, step, carry, seed, first), first + 1
    with stepper.placement.context():
        operands, block = None, data
        if not isinstance(stepper.supply, HostSupply):
            operands, block = data, stepper.supply.locate(data, purpose, seed, first, count)
        carry, ys = loops.scan_block(
            stepper, purpose, step, unroll, operands, carry, block, count, seed, first
        )
        if purpose is Purpose.MAP:
            ys = jax.tree.map(lambda y: jax.lax.collapse(y, 0, 2), ys)
        return carry, ys, first + 1


def _run_step(stepper: Stepper, fn: loops.StepFn, batch: Any, mask: Any, carry: Carry) -> Outputs:
    with stepper.placement.context():
        carry, ys = jax.lax.scan(lambda c, _: loops.apply(fn, c, batch, mask), carry, length=1)
        return carry, ys, mask.any()
