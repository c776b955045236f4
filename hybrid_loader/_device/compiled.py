"""The jitted entry points of one loader."""

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._device import loops
from hybrid_loader._device.cache import HostSupply
from hybrid_loader._device.callback_errors import CallbackErrors
from hybrid_loader._device.placement import REPLICATED, Placement
from hybrid_loader._device.state import State, is_concrete, is_staging
from hybrid_loader._device.stepper import Stepper
from hybrid_loader._device.transforms import MapStage
from hybrid_loader._order.words import join_seed, split_seed


class Compiled:
    """Each method works inside a user's `jit`, and outside it compiles once."""

    def __init__(self, stepper: Stepper, callback_errors: CallbackErrors) -> None:
        self.stepper = stepper
        self.placement = stepper.placement
        self._operands = stepper.supply.operands
        self._callback_errors = callback_errors
        # A partial is this object's alone, so JAX drops the traces along with it.
        self._init = jax.jit(functools.partial(stepper.init))
        self._next = jax.jit(functools.partial(stepper.next))
        self._gather = jax.jit(functools.partial(stepper.gather), static_argnums=3)
        self._finish_stack = jax.jit(functools.partial(stepper.finish_stack))
        self._pick = jax.jit(functools.partial(_pick_rows, stepper.placement))
        self._scans = _ByFunction()

    def init(self, seed: Any, step: Any, origin: int = 0) -> State:
        """A state for a uint32[..., 2] seed and a step. Leading axes are chains."""
        given = self._put(np.int32(origin)) if origin else None
        init: Callable[..., State] = functools.partial(self._init, given)
        for _ in range(np.ndim(step)):
            init = jax.vmap(init)
        if not is_staging():
            seed, step = (self._put(x) if is_concrete(x) else x for x in (seed, step))
        return init(seed, step)

    def position(self, state: State) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The seeds, steps and origins of a state's chains, on the host."""
        if not is_concrete(state.seed, state.step):
            raise TypeError(
                "checkpoints and iterators need a state's values. Call this outside jit."
            )
        seed, step = jax.device_get((state.seed, state.step))
        supply, origin = self.stepper.supply, np.zeros(np.shape(step), np.uint32)
        if isinstance(supply, HostSupply) and state.cache:
            origin = supply.origin_of(jax.device_get(state.cache.span))
        return join_seed(seed), np.asarray(step), np.asarray(origin)

    def batch_spec(self, arrays: Sequence[jax.ShapeDtypeStruct]) -> Any:
        """The spec of a batch after the device transforms, from its leaves and mask before."""

        def placed(spec: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            sharding = self.placement.sharding_of(spec.ndim)
            return jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=sharding)

        *leaves, mask = map(placed, arrays)
        batch = self.stepper.treedef.unflatten(leaves)
        for stage in self.stepper.stages:
            if isinstance(stage, MapStage):
                shapes, _ = jax.eval_shape(stage.eager, batch, mask, split_seed(0), np.int32(0))
                batch = jax.tree.map(placed, shapes)
        return batch

    def next(self, state: State) -> tuple[Any, jax.Array, State]:
        return self._callback_errors.call(self._next, self._operands(), state, wait=False)

    def scan(
        self, fn: loops.StepFn, carry: Any, state: State, steps: int, progress: bool
    ) -> tuple[Any, Any, State]:
        stepper = self.stepper

        def compile_scan(fn: loops.StepFn) -> Callable[..., Any]:
            return jax.jit(functools.partial(loops.scan_steps, stepper, fn), static_argnums=(0, 1))

        # Inside a trace, `fn` may hold tracers, which a kept program would leak.
        scan = compile_scan(fn) if is_staging() else self._scans.get(fn, compile_scan)
        return self._run_loop(scan, steps, progress, self._operands(), carry, state)

    # These two trace on every call. Their `fn` can take a model only from its closure,
    # and a kept trace would go on using the old one.
    def map(self, fn: Callable[[Any], Any], count: int, seed: int) -> Any:
        run = functools.partial(loops.map_records, self.stepper, fn, count, split_seed(seed))
        return self._run_loop(jax.jit(run), self._operands())

    def reduce(self, fn: Callable[..., Any], init: Any, steps: int, seed: int) -> Any:
        run = functools.partial(loops.reduce_records, self.stepper, fn, steps, split_seed(seed))
        return self._run_loop(jax.jit(run), self._operands(), init)

    def _run_loop(self, compiled: Callable[..., Any], *args: Any) -> Any:
        return self._callback_errors.call(
            compiled, *args, wait=isinstance(self.stepper.supply, HostSupply)
        )

    def gather(self, seed: int, step: int, steps: int | None = None) -> list[jax.Array]:
        return self._gather(self._operands(), *self._position(seed, step), steps)

    def finish(self, arrays: Sequence[jax.Array], seed: int, step: int) -> tuple[Any, jax.Array]:
        """An iterator's batch and mask. A `HostCallback` runs in the caller's thread."""
        batch, mask = self.stepper.treedef.unflatten(arrays[:-1]), arrays[-1]
        if self.stepper.stages:
            position = self._position(seed, step)
            for stage in self.stepper.stages:
                batch, _ = stage.eager(batch, mask, *position)
        return batch, mask

    def finish_stack(self, arrays: Sequence[jax.Array], seed: int, step: int) -> tuple[Any, Any]:
        if not self.stepper.stages:
            return self.finish(arrays, seed, step)
        return self._finish_stack(arrays, *self._position(seed, step))

    def pick(self, batch: Any, rows: np.ndarray) -> Any:
        """These rows of a batch on the device."""
        return self._pick(batch, self._put(rows.astype(np.int32)))

    def _position(self, seed: int, step: int) -> list[jax.Array]:
        return self.placement.put([split_seed(seed), np.array(step, np.int32)], REPLICATED)

    def _put(self, value: Any) -> jax.Array:
        return self.placement.put([np.asarray(value)], REPLICATED)[0]


def _pick_rows(placement: Placement, batch: Any, rows: jax.Array) -> Any:
    with placement.context():
        whole = placement.constrain(batch, REPLICATED)
        return placement.constrain(jax.tree.map(lambda leaf: leaf[rows], whole))


class _ByFunction:
    """What was made for a function, kept only while the user keeps that function."""

    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[weakref.ref[Any], Any]] = {}

    def get(self, fn: Any, make: Callable[[Any], Any]) -> Any:
        for key, (reference, _) in list(self._made.items()):
            if reference() is None:
                self._made.pop(key, None)
        # `model.step` is a new object each time, so a method goes by its two parts.
        is_method = hasattr(fn, "__self__") and hasattr(fn, "__func__")
        key = (id(fn.__self__), id(fn.__func__)) if is_method else id(fn)
        if key not in self._made:
            try:
                weak: Any = weakref.WeakMethod(fn) if is_method else weakref.ref(fn)
            except TypeError:
                weak = lambda: fn  # noqa: E731  (a named tuple, say, has no weak references)
            self._made[key] = weak, make(lambda *args: weak()(*args))
        return self._made[key][1]
