"""The jitted entry points of one loader."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.limits import MAX_ORIGINS
from hybrid_loader._core.requests import BlockStart
from hybrid_loader._device.callback_errors import CallbackErrors
from hybrid_loader._device.host_supply import HostSupply
from hybrid_loader._device.joining import Joiner
from hybrid_loader._device.placement import REPLICATED, Placement
from hybrid_loader._device.resident import ResidentSupply
from hybrid_loader._device.state import State, has_failed
from hybrid_loader._device.stepper import Stepper
from hybrid_loader._device.tracing import is_concrete, is_staging
from hybrid_loader._device.transfer import as_arguments, passing_arguments, send
from hybrid_loader._device.transforms import MapStage
from hybrid_loader._order.words import join_seed, split_seed


class Compiled:
    """Each method works inside a user's `jit`. Outside one, it compiles only once."""

    def __init__(self, stepper: Stepper, errors: CallbackErrors) -> None:
        self.stepper, self.errors = stepper, errors
        self.placement = stepper.placement
        self.joiner = Joiner(stepper.placement)
        self._operands = stepper.supply.operands
        # Each partial belongs to this object alone, so JAX frees its traces with this object.
        self._init = jax.jit(functools.partial(stepper.init))
        self._next = jax.jit(functools.partial(stepper.next))
        self._finish_stack = jax.jit(functools.partial(stepper.finish_stack))
        self._pick = jax.jit(functools.partial(_pick_rows, stepper.placement))
        if isinstance(stepper.supply, ResidentSupply):
            self._gather = jax.jit(functools.partial(stepper.supply.gather), static_argnums=3)

    def init(self, seed: Any, step: Any, origin: int = 0) -> State:
        """A state for a uint32[..., 2] seed and a step. Leading axes are chains."""
        if origin >= MAX_ORIGINS:
            raise ValueError(
                f"this loader's stream has reached the limit of {MAX_ORIGINS} passes and "
                "checkpoints for which it can make a State. Make a new loader, or use the "
                "iterator's get_state and set_state."
            )
        given = self._put(np.int32(origin)) if origin else None
        init: Callable[..., State] = functools.partial(self._init, given)
        for _ in range(np.ndim(step)):
            init = jax.vmap(init)
        if not is_staging():
            place = functools.partial(as_arguments, self.placement, lead=REPLICATED)
            seed, step = (place([np.asarray(x)])[0] if is_concrete(x) else x for x in (seed, step))
        with passing_arguments():
            return init(seed, step)

    def state_at(self, start: BlockStart, device: Any = None) -> State:
        """A state for one chain. `device` is where it goes if the loader has no sharding."""
        state = self.init(split_seed(start.seed), np.int32(start.step), start.origin)
        return state if device is None else jax.device_put(state, device)

    def starts_of(self, state: State) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The seeds, steps and origins of a state's chains, on the host."""
        if not is_concrete(state.seed, state.step):
            raise TypeError(
                "checkpoints and iterators need a state's values. Call this outside jit."
            )
        header = state.cache and state.cache.header
        seed, step, header = jax.device_get((state.seed, state.step, header))
        supply, origin = self.stepper.supply, np.zeros(np.shape(step), np.int32)
        if isinstance(supply, HostSupply):
            if has_failed(header).any():
                raise self.errors.carried_on()
            origin = supply.origin_of(header)
        return join_seed(seed), np.asarray(step), np.asarray(origin)

    def batch_spec(self) -> Any:
        """The spec of a batch after the device transforms."""

        def placed(spec: Any, delivered: bool = False) -> jax.ShapeDtypeStruct:
            sharding = self.placement.sharding_of(spec.ndim, delivered=delivered)
            return jax.ShapeDtypeStruct(spec.shape, spec.dtype, sharding=sharding)

        *leaves, mask = map(placed, self.stepper.specs)
        batch = self.stepper.treedef.unflatten(leaves)
        for stage in self.stepper.stages:
            if isinstance(stage, MapStage):
                shapes, _ = jax.eval_shape(stage.eager, batch, mask, split_seed(0), np.int32(0))
                batch = jax.tree.map(placed, shapes)
        return jax.tree.map(lambda spec: placed(spec, True), batch)

    def next(self, state: State) -> tuple[Any, jax.Array, State]:
        return self.errors.call(self._next, self._operands(), state, wait=False)

    def gather(self, seed: int, step: int, steps: int | None = None) -> list[jax.Array]:
        """Gathers resident data, untransformed, for one step or for a stack of `steps`."""
        return self._gather(self._operands(), *self._send_seed_and_step(seed, step), steps)

    def finish(self, arrays: Sequence[jax.Array], seed: int, step: int) -> tuple[Any, jax.Array]:
        """Applies the device transforms for an iterator. A `HostCallback` runs in this thread."""
        batch, mask = self.stepper.treedef.unflatten(arrays[:-1]), arrays[-1]
        if self.stepper.stages:
            seed_and_step = self._send_seed_and_step(seed, step)
            for stage in self.stepper.stages:
                batch, _ = stage.eager(batch, mask, *seed_and_step)
        return batch, mask

    def finish_stack(self, arrays: Sequence[jax.Array], seed: int, step: int) -> tuple[Any, Any]:
        if not self.stepper.stages:
            return self.finish(arrays, seed, step)
        return self._finish_stack(arrays, *self._send_seed_and_step(seed, step))

    def pick(self, batch: Any, rows: np.ndarray) -> Any:
        """Selects these rows of a batch on the device."""
        return self._pick(batch, self._put(rows.astype(np.int32)))

    def _send_seed_and_step(self, seed: int, step: int) -> list[jax.Array]:
        return send(self.placement, [split_seed(seed), np.array(step, np.int32)], REPLICATED)

    def _put(self, value: Any) -> jax.Array:
        return send(self.placement, [np.asarray(value)], REPLICATED)[0]


def _pick_rows(placement: Placement, batch: Any, rows: jax.Array) -> Any:
    with placement.context():
        whole = placement.constrain(batch, REPLICATED)
        return placement.constrain(jax.tree.map(lambda leaf: leaf[rows], whole))
