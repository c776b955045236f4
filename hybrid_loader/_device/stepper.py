"""One step of the in-jit view, as functions to be traced."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hybrid_loader._core.requests import Purpose
from hybrid_loader._device.host_supply import HostSupply
from hybrid_loader._device.placement import REPLICATED, Placement
from hybrid_loader._device.resident import ResidentSupply
from hybrid_loader._device.state import State, advanced
from hybrid_loader._device.tracing import vary_like
from hybrid_loader._device.transforms import CallbackStage, MapStage


@dataclasses.dataclass(frozen=True, eq=False)
class Stepper:
    """Connects a supply of batches to the device transforms.

    It must not own a jitted function that contains a refill. JAX caches a trace for as long as its
    function lives, and the trace refers back to the supply. With that cycle, a dropped loader would
    never be freed.
    """

    supply: HostSupply | ResidentSupply
    treedef: Any
    specs: Sequence[jax.ShapeDtypeStruct]
    """The leaves of a batch before the device transforms, and then its mask."""
    stages: Sequence[MapStage | CallbackStage]
    placement: Placement

    @property
    def calls_user(self) -> bool:
        """True if there is a `HostCallback`."""
        return any(isinstance(stage, CallbackStage) for stage in self.stages)

    def zeros(self) -> list[jax.Array]:
        """The leaves and the mask of a step, all zero, for tracing without reading."""
        return self.placement.constrain([jnp.zeros(x.shape, x.dtype) for x in self.specs])

    def init(self, origin: Any, seed: Any, step: Any) -> State:
        with self.placement.context():
            seed, step = self.placement.constrain((seed, step.astype(jnp.int32)), REPLICATED)
            # Copy, so that donating the state does not delete the caller's arrays.
            state = State(jnp.copy(step), jnp.copy(seed), self.supply.empty_cache(origin=origin))
            return vary_like(state, (seed, step))

    def next(self, operands: Any, state: State) -> tuple[Any, jax.Array, State]:
        with self.placement.context():
            arrays, cache = self.supply.take(operands, state, 1)
            rows = self.supply.rows(operands, Purpose.STEPS, [x[0] for x in arrays])
            batch, mask, step = self.finish(rows, state.seed, state.step)
            return batch, mask, State(advanced(step, np.int32(1)), state.seed, cache)

    def finish(self, arrays: Sequence[Any], seed: Any, step: Any) -> tuple[Any, jax.Array, Any]:
        """Applies the device transforms. Returns the user's batch, its mask and the step."""
        batch, mask, step = self._transform(arrays, seed, step)
        return *self.placement.deliver((batch, mask)), step

    def _transform(self, arrays: Sequence[Any], seed: Any, step: Any) -> tuple[Any, jax.Array, Any]:
        *leaves, mask = self.placement.constrain(list(arrays))
        batch = self.treedef.unflatten(leaves)
        for stage in self.stages:
            batch, step = stage.traced(batch, mask, seed, step)
        return batch, mask, step

    def finish_stack(self, arrays: Sequence[Any], seed: Any, step: Any) -> tuple[Any, jax.Array]:
        """`finish` for consecutive steps, stacked on the first axis."""
        with self.placement.context():
            steps = step + jnp.arange(len(arrays[-1]), dtype=jnp.int32)
            stacked = jax.lax.map(lambda x: self._transform(x[0], seed, x[1])[:2], (arrays, steps))
            return self.placement.constrain(stacked, 1)
