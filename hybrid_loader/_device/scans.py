"""`scan`, `map` and `reduce`. In a trace, callbacks fetch the blocks. Outside, Python does."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from hybrid_loader._core.requests import BlockStart, Purpose
from hybrid_loader._device import loops, traced_loops
from hybrid_loader._device.carry import Carry, TraceScalarsError
from hybrid_loader._device.compiled import Compiled
from hybrid_loader._device.host_supply import HostSupply
from hybrid_loader._device.placement import REPLICATED, Placement
from hybrid_loader._device.python_loops import PythonLoop, StepsLeft
from hybrid_loader._device.state import State
from hybrid_loader._device.tracing import is_staging, is_tracing
from hybrid_loader._order.words import split_seed


class _Programs:
    """The traced and compiled programs of one step function."""

    def __init__(self, compiled: Compiled, purpose: Purpose, fn: Any) -> None:
        stepper = compiled.stepper
        self.step = loops.make_step(stepper, fn)
        self.from_python = PythonLoop(compiled, purpose, fn, self.step)
        traced = functools.partial(traced_loops.scan_steps, stepper, self.step)
        if stepper.calls_user:
            traced = functools.partial(traced_loops.scan_one_by_one, stepper, fn)
        self.traced = jax.jit(traced, static_argnums=(0, 1))
        self._changing: set[int] = set()

    def with_carry(self, tree: Any, run: Callable[[Carry], Any]) -> Any:
        """Calls `run` on `tree` as a `Carry`, and unwraps the carry that is its first result.

        It retries with more scalars traced for as long as `run` raises `TraceScalarsError`.
        """
        changing, cause = set(self._changing), None
        while True:
            try:
                carry, *rest = run(Carry.of(tree, changing))
            except TraceScalarsError as error:
                changing |= error.numbers
                cause = cause or error.__cause__
                continue
            except jax.errors.JAXTypeError as error:  # Tracing those scalars does not help either.
                raise cause or error from None
            self._changing = changing
            return carry.tree, *rest


class Scans:
    """The loops of one loader."""

    def __init__(self, compiled: Compiled) -> None:
        self._compiled, self._stepper = compiled, compiled.stepper
        self._make = functools.partial(_Programs, compiled)
        self._kept = _ByFunction()

    def scan(
        self, fn: loops.StepFn, carry: Any, state: State, steps: int, options: loops.LoopOptions
    ) -> tuple[Any, Any, State]:
        make, supply = functools.partial(self._make, Purpose.STEPS), self._stepper.supply
        # Inside a trace, `fn` may close over tracers, which a cached program would leak.
        programs = make(fn) if is_staging() else self._kept.get(fn, make)

        def traced(carry: Carry) -> Any:
            arguments = steps, options, supply.operands(), carry, state
            wait = isinstance(supply, HostSupply)
            return self._compiled.errors.call(programs.traced, *arguments, wait=wait)

        # With a `HostCallback` a single program is faster, but an error in it loses a donated
        # carry.
        if is_tracing() or (self._stepper.calls_user and not options.donate):
            return programs.with_carry(carry, traced)
        return programs.with_carry(
            carry, lambda x: programs.from_python.scan(x, state, steps, options)
        )

    # `map` and `reduce` trace on every call. Their `fn` can get a model only from its closure, and
    # a cached trace would keep using the old model.
    def map(self, fn: Callable[[Any], Any], count: int, steps: int, seed: int) -> Any:
        step = functools.partial(_map_step, self._stepper.placement, fn)
        return self._pass(Purpose.MAP, step, None, BlockStart(seed, 0), steps, rows=count)[1]

    def reduce(
        self,
        fn: Callable[..., Any],
        init: Any,
        start: BlockStart,
        steps: int,
        steps_left: StepsLeft | None = None,
    ) -> Any:
        """`steps_left` ends the loop with its stream. It works only outside a trace."""

        def step(*arguments: Any) -> tuple[Any, None]:
            return fn(*arguments), None

        return self._pass(Purpose.REDUCE, step, init, start, steps, steps_left=steps_left)[0]

    def _pass(
        self,
        purpose: Purpose,
        fn: Any,
        init: Any,
        start: BlockStart,
        steps: int,
        *,
        rows: int | None = None,
        steps_left: StepsLeft | None = None,
    ) -> tuple[Any, Any]:
        programs, stepper = self._make(purpose, fn), self._stepper
        if not is_tracing():
            run = functools.partial(programs.from_python.run_pass, start, steps, rows, steps_left)
            return programs.with_carry(init, run)

        @jax.jit
        def traced(operands: Any, carry: Carry) -> tuple[Carry, Any]:
            words = split_seed(start.seed)
            carry, ys = traced_loops.scan_pass(
                stepper, purpose, programs.step, steps, words, operands, carry
            )
            with stepper.placement.context():
                flat = jax.tree.map(lambda y: jax.lax.collapse(y, 0, 2)[:rows], ys)
                return carry, stepper.placement.constrain(flat, REPLICATED)

        call = functools.partial(self._compiled.errors.call, wait=False)
        return programs.with_carry(init, lambda x: call(traced, stepper.supply.operands(), x))


def _map_step(
    placement: Placement, fn: Any, carry: None, batch: Any, mask: Any
) -> tuple[None, Any]:
    result, rows = fn(batch), placement.batch_size
    for path, leaf in jax.tree.leaves_with_path(result):
        if jnp.shape(leaf)[:1] != (rows,):
            raise ValueError(
                f"map's fn must give one result for each of the {rows} rows, but its result"
                f"{jax.tree_util.keystr(path)} has shape {jnp.shape(leaf)}. For a total, "
                "use loader.reduce."
            )
    # The number of records need not divide among the shards, so the result is replicated.
    return None, placement.constrain(result, REPLICATED)


class _ByFunction:
    """Caches a value for each function, for only as long as the user keeps that function."""

    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[weakref.ref[Any], Any]] = {}

    def get(self, fn: Any, make: Callable[[Any], Any]) -> Any:
        for key, (reference, _) in list(self._made.items()):
            if reference() is None:
                self._made.pop(key, None)
        # `model.step` is a new object on each access, so key a method by its object and function.
        is_method = hasattr(fn, "__self__") and hasattr(fn, "__func__")
        key = (id(fn.__self__), id(fn.__func__)) if is_method else id(fn)
        if key not in self._made:
            try:
                weak: Any = weakref.WeakMethod(fn) if is_method else weakref.ref(fn)
            except TypeError:
                weak = lambda: fn  # noqa: E731  (a named tuple, say, has no weak references)
            self._made[key] = weak, make(lambda *args: weak()(*args))
        return self._made[key][1]
