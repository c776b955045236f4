"""The components that a loader shares with its iterators."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from hybrid_loader._core.requests import Series
from hybrid_loader._device import agreement
from hybrid_loader._device.compiled import Compiled
from hybrid_loader._device.placement import Placement
from hybrid_loader._device.state import State
from hybrid_loader._engine.engine import Engine, closed_error
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.read_limit import ReadLimit
from hybrid_loader._loader.checkpoint import Checkpoints
from hybrid_loader._loader.options import Options
from hybrid_loader._order.base import Order
from hybrid_loader._order.words import split_seed
from hybrid_loader._schema.loose import NEEDS_ONE_FORM
from hybrid_loader._schema.schema import Schema
from hybrid_loader._sources.source import Source
from hybrid_loader._streams.stream import Stream

NO_EPOCHS = "a stream, a mixture or an endless dataset"


def check_one_form(formless: str | None) -> None:
    """Raises if the batches have no fixed structure and shapes. See `Schemas.formless`."""
    if formless:
        raise ValueError(f"collate gives batches with no fixed shape: {formless} {NEEDS_ONE_FORM}")


def loops_are_loose(options: Options, placement: Placement) -> bool:
    """True if a `for` loop gets each batch as `collate` made it, with any structure and shapes."""
    has_all_rows = placement.most_rows == placement.batch_size
    return bool(options.host.collate) and not options.device and has_all_rows


@dataclasses.dataclass(eq=False)
class Components:
    options: Options
    order: Order
    plan: ReadPlan
    engine: Engine | None
    """None if the data is resident on the device."""
    stream: Stream | None
    host_source: Callable[[], Source]
    """Returns the source, or None for a stream. Resident data is first copied to the host."""
    read_limit: ReadLimit
    compiled: Compiled
    checkpoints: Checkpoints
    may_mask_any_row: bool
    """True if rows may be masked anywhere, and not only at the end of an epoch."""
    _closed: bool = False

    @property
    def schema(self) -> Schema:
        return self.plan.schemas.batch

    @property
    def formless(self) -> str | None:
        return self.plan.schemas.formless

    @property
    def loops_are_loose(self) -> bool:
        return loops_are_loose(self.options, self.placement)

    @property
    def placement(self) -> Placement:
        return self.compiled.placement

    @functools.cached_property
    def cache_spec(self) -> Any:
        return self.compiled.stepper.supply.cache_spec()

    @property
    def on_device(self) -> bool:
        """True if the iterators give `jax.Array`s."""
        return bool(not self.engine or self.options.device or self.options.sharding is not None)

    def device_seed(self, series: Series) -> int:
        """The seed for device transforms, which for a stream differs in each pass."""
        return series.seed ^ (self.stream.salt_of(series.origin) if self.stream else 0)

    def state_at(self, seed: Any, step: Any, origin: int) -> State:
        """A state for one chain's seed and step, or for arrays of them."""
        salt = np.uint64(self.stream.salt_of(origin) if self.stream else 0)
        state = self.compiled.init(split_seed(np.asarray(seed, np.uint64) ^ salt), step, origin)
        if self.stream:
            self.stream.bookmarks.keep(origin)
        return state

    def position_of(self, state: State) -> tuple[Any, Any, Any]:
        """A state's seed, step and origin, as ints, or as nested lists of them for chains."""
        seed, step, origin = self.compiled.starts_of(state)
        if self.stream:
            seed = seed ^ np.vectorize(self.stream.salt_of, [np.uint64])(origin)
        return seed.tolist(), step.tolist(), origin.tolist()

    def agree_on_position(self, seed: Any, step: Any) -> None:
        """Raises in every process if they are about to take different batches."""
        agreement.require_agreement(self.options.sharding, {"seed": seed, "step": step})

    def check_has_masks(self) -> None:
        """Raises unless the loader can give padded batches of one shape, with their masks."""
        check_one_form(self.formless)
        self.check_open()

    def check_for_device(self) -> None:
        check_one_form(self.formless)
        self.schema.refuse_host_only("the in-jit view")

    def check_open(self) -> None:
        if self.engine:
            self.engine.check_open()
        elif self._closed:
            raise closed_error()

    def close(self) -> None:
        self._closed = True
        if self.engine:
            self.engine.close()
