"""Batches gathered from data that is on the device already."""

import functools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from hybrid_loader._core.requests import BlockRequest, Purpose
from hybrid_loader._device.placement import REPLICATED, Placement
from hybrid_loader._device.state import State
from hybrid_loader._device.tracing import is_staging
from hybrid_loader._device.walk import walk_in_jax
from hybrid_loader._order.base import Order
from hybrid_loader._order.epochs import order_for

_SMALL_BYTES = 2**15
"""Data up to this size may be a constant in a program, which costs next to nothing."""


class ResidentSupply:
    """Computes the order's indices on the device, so it needs no cache and no callback.

    The loops call the same methods on it as on a `HostSupply`.
    """

    def __init__(
        self,
        columns: Sequence[jax.Array],
        order: Order,
        pad_values: Sequence[Any],
        placement: Placement,
        *,
        cache_size: int,
        pure: bool,
        repeats: bool,
    ) -> None:
        """With `repeats`, masked rows hold the records that the order gives, and not padding."""
        self.cache_size = cache_size
        self._order, self._pad_values, self._placement = order, pad_values, placement
        self._pure, self._repeats = pure, repeats
        self._small = sum(column.nbytes for column in columns) <= _SMALL_BYTES
        self._data = jax.device_put(
            (list(columns), order.tables), placement.sharding_of(0, REPLICATED)
        )

    def operands(self) -> Any:
        """The data, in a form that the current trace will not embed in its executable."""
        # Newer JAX passes closed-over arrays as arguments by itself. Older JAX does so only for
        # references, and it refuses those wherever it refuses `io_callback`.
        hoists = jax.config.values.get("jax_use_simplified_jaxpr_constants", True)
        # A reference is also tied to its devices, which may not be those of the caller's mesh.
        foreign_mesh = self._placement.sharding is None and jax.sharding.get_abstract_mesh().size
        as_constant = self._small or self._pure or foreign_mesh
        if not hoists and (self._placement.spans_processes or not as_constant) and is_staging():
            return jax.tree.map(lambda reference: reference[...], self._references)
        return self._data

    @functools.cached_property
    def _references(self) -> Any:
        # Create them on a new thread, outside any trace, so that no trace treats them as its own.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(jax.tree.map, jax.new_ref, self._data).result()

    def cache_spec(self) -> None:
        return None

    def empty_cache(self, steps: int | None = None, origin: None = None) -> None:
        return None

    def take(self, operands: Any, state: State, steps: int) -> tuple[list[jax.Array], None]:
        return self.locate(operands, Purpose.STEPS, state.seed, state.step, steps), None

    def read(
        self, operands: Any, request: BlockRequest, seed: Any, step: Any, taken: Any, cache: None
    ) -> tuple[list[jax.Array], None]:
        return self.locate(operands, request.purpose, seed, step, request.steps), None

    def gather(self, operands: Any, seed: Any, step: Any, steps: int | None) -> list[jax.Array]:
        """The leaves and the mask for an iterator: of one step, or of a stack of `steps`."""
        with self._placement.context():
            block = self.locate(operands, Purpose.STEPS, seed, step, steps or 1)
            return self.rows(operands, Purpose.STEPS, block if steps else [x[0] for x in block])

    def locate(
        self, operands: Any, purpose: Purpose, seed: Any, step: Any, steps: int
    ) -> list[jax.Array]:
        """A block, which here is only indices and a mask, so that no chain holds a copy of rows."""
        _, tables = operands
        # Use the mesh explicitly, since the caller's `jit` may not otherwise know its devices.
        step = self._placement.on_each_device(lambda _, step: step, (REPLICATED,), step)
        order = order_for(purpose, self._order.with_tables(tables))
        grid = (steps, order.batch_size)
        numbers = step.astype(jnp.uint32) + lax.iota(jnp.uint32, steps)
        located = order.locate(seed, numbers, lax.iota(jnp.uint32, grid[1]), walk_in_jax)
        index, mask = jnp.broadcast_to(located.indices, grid), jnp.broadcast_to(located.mask, grid)
        # If XLA fuses the hash into a concatenation, it takes exponential time to compile.
        return self._placement.constrain([lax.optimization_barrier(index), mask], 1)

    def rows(self, operands: Any, purpose: Purpose, located: Sequence[Any]) -> list[jax.Array]:
        """Gathers the leaves and the mask, for one step of a block or for the whole block."""
        (columns, _), (index, mask) = operands, located
        keeps_records = purpose is Purpose.MAP or (self._repeats and purpose is Purpose.STEPS)
        padded = not keeps_records and order_for(purpose, self._order).pads

        def gather(column: jax.Array, pad_value: Any) -> jax.Array:
            flat = column.reshape(len(column), math.prod(column.shape[1:]))
            rows = flat.at[index].get(mode="promise_in_bounds", out_sharding=split)
            rows = lax.optimization_barrier(rows)
            rows = jnp.where(mask[..., None], rows, pad_value) if padded else rows
            return rows.reshape(index.shape + column.shape[1:])

        sharding = jax.typeof(index).sharding
        split = sharding if sharding.mesh.explicit_axes else None
        arrays = [*map(gather, columns, self._pad_values), mask]
        return self._placement.constrain(arrays, index.ndim - 1)
