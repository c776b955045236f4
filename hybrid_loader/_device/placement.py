"""Where batches live: on JAX's default device, on a given one, or across a mesh."""

import collections
import contextlib
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

REPLICATED = -1
"""A value of `lead`, the number of axes before an array's rows, that means no axis is split."""


class Placement:
    """Places batches on one device, or with `sharding=None` on JAX's default device."""

    row_shards = 1
    named_axes = 1
    """How many leading axes of a leaf the sharding's spec covers."""
    spans_processes = False

    def __init__(self, sharding: jax.sharding.Sharding | None, batch_size: int) -> None:
        self._given = sharding
        self.sharding = sharding and sharding.with_memory_kind(_default_kind(sharding))
        """The sharding in default memory, where JAX computes. `deliver` moves batches out of it."""
        self.batch_size = batch_size
        self.row_ranges = [range(batch_size)]
        """The rows that this process's devices hold."""
        self.most_rows = batch_size
        """The most rows that any one process holds."""

    def sharding_of(self, ndim: int, lead: int = 0, *, delivered: bool = False) -> Any:
        """The sharding of an array that has `lead` axes before its rows."""
        return self._given if delivered else self.sharding

    def deliver(self, tree: Any, lead: int = 0) -> Any:
        """Moves a batch to the memory kind of the user's sharding, inside a trace or outside."""
        if (
            self._given is None
            or self.sharding is None
            or self._given.memory_kind == self.sharding.memory_kind
        ):
            return tree
        shardings = jax.tree.map(lambda x: self.sharding_of(x.ndim, lead, delivered=True), tree)
        return jax.device_put(tree, shardings)

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        """Refuses a leaf of a batch that the sharding cannot split."""

    def shard_shape(self, shape: tuple[int, ...], lead: int) -> tuple[int, ...]:
        return shape

    def shard(self, array: np.ndarray, lead: int, number: int) -> np.ndarray:
        """The shard of device `number`, from an array that holds this process's rows."""
        return array

    def whole(self, array: np.ndarray, lead: int) -> tuple[int, ...]:
        """The global shape of an array of this process's rows."""
        return array.shape

    def cut(self, array: np.ndarray, lead: int, index: Any) -> np.ndarray:
        """Applies an index into the global array to an array that holds this process's rows."""
        return array[(*index, ...)]

    def constrain(self, tree: Any, lead: int = 0) -> Any:
        """Constrains traced arrays to this placement's sharding."""
        if self.sharding is None:
            return tree
        return jax.lax.with_sharding_constraint(tree, self.sharding)

    def on_each_device(self, fn: Callable[..., Any], leads: Any, *args: Any) -> Any:
        """Calls `fn(device_number, *shards)` on each device, with its shards of `args`.

        `leads` gives the `lead` of each array in `args`. The result is sharded like the last
        argument.
        """
        return fn(np.uint32(0), *args)

    def devices_in_step(self) -> int:
        """How many local devices want the same batches. Call it inside `on_each_device`."""
        return 1

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """The context in which to trace, which sets the mesh if there is one."""
        return contextlib.nullcontext()


class MeshPlacement(Placement):
    """Places batches by a `NamedSharding`, whose spec is truncated to each array's rank."""

    def __init__(self, sharding: NamedSharding, batch_size: int) -> None:
        super().__init__(sharding, batch_size)
        self.mesh: Any = sharding.mesh
        self._named = sharding
        self._devices = list(self.mesh.devices.flat)
        self.spans_processes = not sharding.is_fully_addressable
        self.row_shards = self._shards(0)
        self.named_axes = max(1, len(sharding.spec))
        if batch_size % self.row_shards:
            below = batch_size - batch_size % self.row_shards
            sizes = " or ".join(str(size) for size in (below, below + self.row_shards) if size)
            raise ValueError(
                f"batch_size {batch_size} cannot be split into the {self.row_shards} equal "
                f"shards of {sharding.spec}. Use {sizes}."
            )
        if not sharding.addressable_devices:
            raise ValueError("sharding has no device in this process. Build it on jax.devices().")
        held = collections.defaultdict(set)
        indices: Any = self.sharding_of(1).devices_indices_map((batch_size,))
        for device, (rows,) in indices.items():
            held[device.process_index].add(range(batch_size)[rows])
        self.row_ranges = sorted(held[jax.process_index()], key=lambda rows: rows.start)
        self.most_rows = max(map(len, held.values())) * batch_size // self.row_shards
        self._holds_all_rows = len(self.row_ranges) == self.row_shards
        self._local_starts = {
            rows.start: number * len(rows) for number, rows in enumerate(self.row_ranges)
        }

    def _shards(self, axis: int) -> int:
        spec = tuple(self._named.spec)
        names = _axis_names(spec[axis]) if axis < len(spec) else ()
        return math.prod(self.mesh.shape[name] for name in names)

    def sharding_of(self, ndim: int, lead: int = 0, *, delivered: bool = False) -> NamedSharding:
        spec = () if lead == REPLICATED else (None,) * lead + tuple(self._named.spec)
        kind = super().sharding_of(ndim, delivered=delivered).memory_kind
        return NamedSharding(self.mesh, PartitionSpec(*spec[:ndim]), memory_kind=kind)

    def check(self, name: str, shape: tuple[int, ...]) -> None:
        for axis, size in enumerate(shape):
            if size % self._shards(axis):
                raise ValueError(
                    f"{name} has shape {shape}, whose axis {axis} cannot be split into the "
                    f"{self._shards(axis)} equal shards of {self._named.spec}. Pad that axis, "
                    "or leave it out of the spec."
                )

    def shard_shape(self, shape: tuple[int, ...], lead: int) -> tuple[int, ...]:
        return self.sharding_of(len(shape), lead).shard_shape(shape)

    def shard(self, array: np.ndarray, lead: int, number: int) -> np.ndarray:
        indices = self.sharding_of(array.ndim, lead).devices_indices_map(self.whole(array, lead))
        return self.cut(array, lead, indices[self._devices[number]])

    def whole(self, array: np.ndarray, lead: int) -> tuple[int, ...]:
        if lead == REPLICATED or self._holds_all_rows:
            return array.shape
        return (*array.shape[:lead], self.batch_size, *array.shape[lead + 1 :])

    def cut(self, array: np.ndarray, lead: int, index: Any) -> np.ndarray:
        if lead == REPLICATED or self._holds_all_rows:
            return super().cut(array, lead, index)
        start = self._local_starts[index[lead].start or 0]
        rows = slice(start, start + self.batch_size // self.row_shards)
        return array[(*index[:lead], rows, *index[lead + 1 :])]

    def constrain(self, tree: Any, lead: int = 0) -> Any:
        types = dict(zip(self.mesh.axis_names, self.mesh.axis_types, strict=True))
        moves: dict[AxisType, Callable[..., Any]] = {
            AxisType.Explicit: jax.sharding.reshard,
            AxisType.Auto: jax.lax.with_sharding_constraint,
        }

        def constrain_one(array: Any) -> Any:
            spec = self.sharding_of(np.ndim(array), lead).spec
            for kind, move in moves.items():  # Each call takes the axes of one type only.
                if kind in types.values():
                    kept = (tuple(n for n in _axis_names(x) if types[n] == kind) for x in spec)
                    part = PartitionSpec(*(names or None for names in kept))
                    array = move(array, NamedSharding(self.mesh, part))
            return array

        return jax.tree.map(constrain_one, tree)

    def on_each_device(self, fn: Callable[..., Any], leads: Any, *args: Any) -> Any:
        def local(*shards: Any) -> Any:
            number: Any = np.int32(0)
            for name, size in self.mesh.shape.items():
                index = jax.lax.axis_index(name) if name in _manual_axes() else 0
                number = number * size + index
            return fn(number.astype("uint32"), *shards)

        args = jax.tree.map(self.constrain, args, leads)
        specs = jax.tree.map(lambda x, lead: self.sharding_of(x.ndim, lead).spec, args, leads)
        mapped = jax.shard_map(
            local, mesh=self.mesh, in_specs=specs, out_specs=specs[-1], check_vma=False
        )
        return mapped(*args)

    def devices_in_step(self) -> int:
        local = np.vectorize(lambda x: x.process_index == jax.process_index())(self.mesh.devices)
        axes = tuple(self.mesh.axis_names.index(name) for name in _manual_axes())
        return int(local.sum(axes).max())

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh)


def _manual_axes() -> tuple[Any, ...]:
    """The current `shard_map`'s axes. It omits an Explicit axis on which `vmap` has put chains."""
    return jax.sharding.get_abstract_mesh().manual_axes


def _default_kind(sharding: jax.sharding.Sharding) -> Any:
    device = next(iter(sharding.addressable_devices), None)
    return device.default_memory().kind if device else sharding.memory_kind


def _axis_names(entry: Any) -> tuple[Any, ...]:
    if entry is None:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def place(sharding: jax.sharding.Sharding | None, batch_size: int) -> Placement:
    if isinstance(sharding, NamedSharding) and sharding.mesh.axis_names:
        return MeshPlacement(sharding, batch_size)
    return Placement(sharding, batch_size)
