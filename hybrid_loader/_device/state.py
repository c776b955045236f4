"""The state of the in-jit view."""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from hybrid_loader._core.limits import MAX_STEPS
from hybrid_loader._device.tracing import is_concrete


class Cache(NamedTuple):
    """The block on the device."""

    header: Any
    """int32[3]: the identity of its loader and origin, its first step, and the first that it lacks.

    Both steps are -1 once a refill has failed.
    """
    arrays: tuple[Any, ...]
    """The batch's leaves and then the mask, each [cache_size, batch_size, values]."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the cache as empty, since a loader in another process may have other data.

        The header keeps its identity and any failure, and its steps become 0.
        """
        header = self.header
        if isinstance(header, np.ndarray | jax.Array) and is_concrete(header):
            header = header.clip(
                None, np.broadcast_to(np.array([MAX_STEPS, 0, 0], np.int32), header.shape)
            )
        return Cache, (header, self.arrays)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class State:
    """A position in the loader's sequence of batches, as a pytree of fixed-shape arrays.

    Get one from `Loader.init_state`, and store it with `Loader.save_state`.

    Attributes:
        step: The number of batches taken so far, as an int32. The other fields are
            private to the loader.
    """

    step: jax.Array
    seed: jax.Array
    cache: Cache | None = dataclasses.field(repr=False)


def has_failed(header: Any) -> Any:
    return header[..., 2] < 0


def advanced(step: Any, count: Any) -> Any:
    """Adds to a step, and saturates at the limit, where the host raises and masks are false."""
    return step + jax.numpy.minimum(count, np.int32(MAX_STEPS) - jax.numpy.maximum(step, 0))
