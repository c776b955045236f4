"""The transforms that run on each batch as it is taken from the cache."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hybrid_loader._device.callback import call_host
from hybrid_loader._device.callback_errors import CallbackErrors
from hybrid_loader._device.placement import REPLICATED, Placement
from hybrid_loader._device.shared_call import SharedCall
from hybrid_loader._device.transfer import send
from hybrid_loader._order.words import device_map_key


@dataclasses.dataclass(frozen=True)
class DeviceMap:
    """A JAX transform that runs on the device, on each padded global batch.

    `fn(batch, mask, key) -> batch` may change anything but the number of rows. The key
    is derived from the seed, the step and the transform's position in `transforms`.

    >>> to_float = DeviceMap(lambda batch, mask, key: batch / 255)
    """

    fn: Callable[[Any, jax.Array, jax.Array], Any]


@dataclasses.dataclass(frozen=True)
class HostCallback:
    """A Python function that sees each batch when it is taken, inside `jit` too.

    `fn(batch, mask) -> batch` gets NumPy arrays, and must return the same shapes. It runs in
    step order for each chain, and again if a step is replayed. It never runs for a batch that was
    only read ahead.

    >>> log = HostCallback(lambda batch, mask: print(mask.sum()) or batch)
    """

    fn: Callable[[Any, np.ndarray], Any]


class MapStage:
    """A `DeviceMap`, bound to its position in `transforms`.

    Like a `CallbackStage`, it has a function for use in a trace and one for use outside. Each takes
    `(batch, mask, seed, step)` and returns `(batch, step)`.
    """

    def __init__(self, transform: DeviceMap, position: int, placement: Placement) -> None:
        self.traced = functools.partial(_map, transform.fn, position, placement)
        self.eager = jax.jit(self.traced)


def _map(
    fn: Callable[..., Any],
    position: int,
    placement: Placement,
    batch: Any,
    mask: Any,
    seed: Any,
    step: Any,
) -> tuple[Any, Any]:
    with placement.context():
        high, low = device_map_key(seed, step.astype(jnp.uint32)[None], position)
        # If XLA fuses the hash into a concatenation, it takes exponential time to compile.
        words = jax.lax.optimization_barrier(jnp.where(np.array([True, False]), high, low))
        # A batch from `collate`, such as a padded graph, may have no row axis to preserve.
        has_rows = all(jnp.shape(leaf)[:1] == mask.shape for leaf in jax.tree.leaves(batch))
        batch = fn(batch, mask, jax.random.wrap_key_data(words, impl="threefry2x32"))
        leaves = jax.tree.leaves_with_path(batch)
        if not leaves:
            raise ValueError(f"transforms[{position}], a DeviceMap, must return the batch.")
        for path, leaf in leaves:
            name = f"leaf {jax.tree_util.keystr(path)} from transforms[{position}], a DeviceMap,"
            if has_rows and jnp.shape(leaf)[:1] != mask.shape:
                raise ValueError(
                    f"{name} has shape {jnp.shape(leaf)}, but must keep the batch's {len(mask)} "
                    "rows on its first axis."
                )
            placement.check(name, jnp.shape(leaf))
        return placement.constrain(batch), step


class CallbackStage:
    """A `HostCallback`, bound to its position in `transforms`."""

    def __init__(
        self, transform: HostCallback, position: int, placement: Placement, errors: CallbackErrors
    ) -> None:
        self._fn, self._position = transform.fn, position
        self._placement, self._errors = placement, errors
        self._shared = SharedCall()

    def eager(self, batch: Any, mask: Any, seed: Any, step: Any) -> tuple[Any, Any]:
        leaves, treedef = jax.tree.flatten(self._run(*jax.device_get((batch, mask))))
        return jax.tree.unflatten(treedef, send(self._placement, leaves)), step

    def traced(self, batch: Any, mask: Any, seed: Any, step: Any) -> tuple[Any, Any]:
        """Passes the step through the callback, so that the next call must wait for this one.

        An ordered `io_callback` is not used, because it fails under `vmap`, and fails permanently
        after any error.
        """

        def call(device: Any, mask: Any, seed: Any, passed: Any) -> Any:
            specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), passed)
            on_host = functools.partial(self._on_host, self._placement.devices_in_step())
            return call_host(on_host, specs, (device, mask, seed, passed))

        args = mask, seed, (batch, step)
        leads = jax.tree.map(lambda _: REPLICATED, args)
        batch, passed = self._placement.on_each_device(call, leads, *args)
        # `passed` is garbage if the runtime continued after an error, so clip it to `step`.
        return self._placement.constrain(batch), jnp.clip(passed, step, step)

    def _on_host(self, devices: int, argument: Any) -> tuple[Any, Any]:
        device, mask, seed, (batch, step) = argument
        with self._errors.reporting():
            key = seed.tobytes(), int(step)
            return self._shared(key, int(device), devices, lambda: self._run(batch, mask)), step

    def _run(self, batch: Any, mask: np.ndarray) -> Any:
        result = self._fn(jax.tree.map(np.array, batch), np.array(mask))
        name = f"transforms[{self._position}], a HostCallback,"
        found: Any
        found, wanted = map(jax.tree.structure, (result, batch))
        if found != wanted:
            raise ValueError(
                f"{name} returned {found}, but must return a batch like the one it got: {wanted}."
            )

        def conform(path: Any, new: Any, old: np.ndarray) -> np.ndarray:
            new = np.asarray(new)
            if new.shape == old.shape and np.can_cast(new.dtype, old.dtype, "same_kind"):
                cast = new.astype(old.dtype)
                if old.dtype.kind not in "iu" or (cast == new).all():
                    return cast
            raise ValueError(
                f"{name} made leaf {jax.tree_util.keystr(path)} {new.dtype}{list(new.shape)}, "
                f"which does not fit {old.dtype}{list(old.shape)}. Use a DeviceMap to change "
                "shapes or dtypes."
            )

        return jax.tree.map_with_path(conform, result, batch)


def make_stages(
    transforms: Sequence[tuple[int, DeviceMap | HostCallback]],
    placement: Placement,
    errors: CallbackErrors,
) -> list[MapStage | CallbackStage]:
    return [
        MapStage(transform, position, placement)
        if isinstance(transform, DeviceMap)
        else CallbackStage(transform, position, placement, errors)
        for position, transform in transforms
    ]
