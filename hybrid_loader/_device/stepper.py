"""One step of the in-jit view, as functions to be traced."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from hybrid_loader._device.cache import HostSupply
from hybrid_loader._device.placement import REPLICATED, Placement
from hybrid_loader._device.resident import ResidentSupply
from hybrid_loader._device.state import State, vary_like
from hybrid_loader._device.transforms import CallbackStage, MapStage
from hybrid_loader._order.base import MAX_STEPS, Purpose


@dataclasses.dataclass(frozen=True, eq=False)
class Stepper:
    """Joins a supply of batches to the device transforms.

    It must not own the jitted form of any function that holds a refill. JAX caches a
    trace for as long as its function lives, and the trace refers back to the supply:
    with such a cycle a dropped loader would never be freed.
    """

    supply: HostSupply | ResidentSupply
    treedef: Any
    stages: Sequence[MapStage | CallbackStage]
    placement: Placement

    def init(self, origin: Any, seed: Any, step: Any) -> State:
        with self.placement.context():
            seed, step = self.placement.constrain((seed, step.astype(jnp.int32)), REPLICATED)
            # Copies, so that donating the state deletes nothing of the caller's.
            state = State(jnp.copy(step), jnp.copy(seed), self.supply.empty_cache(origin=origin))
            return vary_like(state, (seed, step))

    def next(self, operands: Any, state: State) -> tuple[Any, jax.Array, State]:
        with self.placement.context():
            arrays, cache = self.supply.take(operands, state)
            batch, mask, step = self.finish(arrays, state.seed, state.step)
            # The counter stops at the limit, where the host raises and a mask is all false.
            step = step + (step < MAX_STEPS).astype(jnp.int32)
            return batch, mask, State(step, state.seed, cache)

    def finish(self, arrays: Sequence[Any], seed: Any, step: Any) -> tuple[Any, jax.Array, Any]:
        """The batch after the device transforms, its mask, and the step."""
        *leaves, mask = self.placement.constrain(list(arrays))
        batch = self.treedef.unflatten(leaves)
        for stage in self.stages:
            batch, step = stage.traced(batch, mask, seed, step)
        return batch, mask, step

    def finish_stack(self, arrays: Sequence[Any], seed: Any, step: Any) -> tuple[Any, jax.Array]:
        """`finish` for consecutive steps, stacked on the first axis."""
        with self.placement.context():
            steps = step + jnp.arange(len(arrays[-1]), dtype=jnp.int32)
            stacked = jax.lax.map(lambda x: self.finish(x[0], seed, x[1])[:2], (arrays, steps))
            return self.placement.constrain(stacked, 1)

    def gather(self, operands: Any, seed: Any, step: Any, steps: int | None) -> list[jax.Array]:
        """Resident arrays before the transforms: of one step, or of a stack of them."""
        with self.placement.context():
            arrays, _ = self.supply.read(operands, Purpose.STEPS, seed, step, steps or 1)
            return arrays if steps else self.placement.constrain([x[0] for x in arrays])
