"""The iterator view."""

import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import grain
import numpy as np

from hybrid_loader._core.arguments import integer
from hybrid_loader._core.limits import MAX_STEPS, step_limit_error
from hybrid_loader._core.requests import Purpose, Series
from hybrid_loader._device.state import State
from hybrid_loader._loader import generators, in_jit
from hybrid_loader._loader.components import Components

_NO_END = 2**62


def step_range(
    components: Components, state: State | None, steps: int | None
) -> tuple[Series, int, int | None]:
    """The series, the first step and the stop of an iterator that starts at `state`."""
    components.check_has_masks()
    seed, step, origin = components.options.seed, 0, 0
    if state is not None:
        in_jit.check_state(components, state)
        seed, step, origin = components.position_of(state)
    stop = None if steps is None else step + integer("steps", steps, 0)
    return Series(Purpose.STEPS, seed, origin), step, stop


class StepIterator(grain.DatasetIterator[Any]):
    """Yields `(batch, mask)` for each step up to `stop`. After an error, it retries that step."""

    def __init__(self, components: Components, series: Series, step: int, stop: int | None) -> None:
        super().__init__()
        self._components = components
        self._series, self._step, self._stop = series, step, _NO_END if stop is None else stop
        self._generator: Iterator[Any] | None = None
        self._reading: Any = None
        """The stream's `Origin` for this pass, which is freed once nothing refers to it."""
        self._owner, self._lock = object(), threading.Lock()
        self._is_restored = self._is_closed = False

    def __next__(self) -> Any:
        with self._lock:
            item = None
            while item is None:  # Skip any batch that has no records.
                if self._is_closed:
                    raise ValueError("the iterator is closed. Get a new one from the loader.")
                self._components.check_open()
                if self._step >= self._stop:
                    self._generator = None  # Free the last batches, to which it refers.
                    raise StopIteration
                if self._step >= MAX_STEPS:
                    raise step_limit_error(self._step)
                try:
                    item = next(self._generator or self._new_generator())
                    self._step += self._steps_in(item)
                except BaseException:
                    self._generator = None
                    raise
            return item

    def _new_generator(self) -> Iterator[Any]:
        # This collective is not in `set_state`, which Orbax may call while it runs collectives of
        # its own.
        if self._is_restored:
            self._components.agree_on_position(self._series.seed, self._step)
            self._is_restored = False
        stop = min(self._stop, MAX_STEPS)
        steps = generators.Steps(self._components, self._series, self._step, stop, self._owner)
        self._generator = generator = self._generator_of(steps)
        return generator

    def _generator_of(self, steps: generators.Steps) -> Iterator[Any]:
        return generators.masked_batches(steps)

    def _steps_in(self, item: Any) -> int:
        return 1

    @property
    def state(self) -> State:
        """The `State` from which `loader.next` gives this iterator's next batch."""
        self._components.check_for_device()
        return self._components.state_at(
            self._series.seed, np.int32(self._step), self._series.origin
        )

    def get_state(self) -> dict[str, Any]:
        """A checkpoint that resumes at the next batch, in the format of `Loader.save_state`."""
        return self._components.checkpoints.save(self._series.seed, self._step, self._series.origin)

    def set_state(
        self, state: dict[str, Any], *, rebatch: bool = False, check_data: bool = True
    ) -> None:
        """Moves to a checkpoint from either view. The iterator still stops at the same step."""
        seed, step, origin = self._components.checkpoints.load(state, rebatch, check_data)
        if step.ndim:
            raise ValueError(
                "the checkpoint holds several chains, but an iterator follows one. Use "
                "loader.load_state."
            )
        with self._lock:
            series = self._series._replace(seed=int(seed), origin=origin)
            if (series, step) != (self._series, self._step):
                self._release()
            self._series, self._step, self._generator, self._is_restored = (
                series,
                int(step),
                None,
                True,
            )
            if stream := self._components.stream:
                self._reading = stream.bookmarks.origin(origin)

    def close(self) -> None:
        """Stops reading ahead for this iterator. The loader stays open."""
        self._is_closed, self._generator = True, None
        self._release()

    def _release(self) -> None:
        if self._components.engine:
            self._components.engine.release(self._owner)

    def __del__(self) -> None:
        """Does not close, unlike Grain's, because the next epoch's loop can use the read-ahead."""


class StackIterator(StepIterator):
    """Gives `(batches, masks)` of `size` steps at a time."""

    def __init__(
        self, components: Components, series: Series, step: int, stop: int | None, size: int
    ) -> None:
        super().__init__(components, series, step, stop)
        self._size = size

    def _generator_of(self, steps: generators.Steps) -> Iterator[Any]:
        return generators.stacks(steps, self._size)

    def _steps_in(self, item: Any) -> int:
        return len(item[1])


@dataclasses.dataclass
class Epochs:
    """The seed and the epoch that the next `for` loop over a loader will use."""

    seed: int
    epoch: int = 0
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class EpochIterator(StepIterator):
    """Gives the batches of one epoch, with the masked rows left out."""

    def __init__(self, components: Components, epochs: Epochs) -> None:
        series = Series(Purpose.STEPS, epochs.seed, 0, components.loops_are_loose)
        super().__init__(components, series, 0, None)
        self._epochs = epochs
        order, shards = components.order, components.placement.row_shards
        last_rows = order.real_rows((order.steps_per_epoch or 1) - 1)
        # A loose batch is checked later, when it is sent, since `collate` may pad it.
        if not series.loose and shards > 1 and components.may_mask_any_row:
            raise generators.unshardable(components, "may be short")
        if not series.loose and order.pads and last_rows % shards:
            raise generators.unshardable(components, f"has {last_rows} rows at the end of an epoch")
        with epochs.lock:
            self._step = epochs.epoch * (order.steps_per_epoch or 0)
            if stream := components.stream:
                self._series = self._series._replace(origin=stream.new_pass(epochs.epoch))
                self._reading = stream.bookmarks.origin(self._series.origin)
            self._enter(epochs.epoch)

    def _generator_of(self, steps: generators.Steps) -> Iterator[Any]:
        return generators.plain_batches(steps)

    def _enter(self, epoch: int) -> None:
        self._epochs.seed, self._epochs.epoch = self._series.seed, epoch + 1
        if length := self._components.order.steps_per_epoch:
            self._stop = (epoch + 1) * length

    def set_state(
        self, state: dict[str, Any], *, rebatch: bool = False, check_data: bool = True
    ) -> None:
        """Moves to a checkpoint, and ends with its epoch. The next `for` loop gets the next one."""
        super().set_state(state, rebatch=rebatch, check_data=check_data)
        stream, length = self._components.stream, self._components.order.steps_per_epoch
        with self._epochs.lock:
            epoch = self._step // (length or _NO_END)
            self._enter(stream.epoch_of(self._series.origin) if stream else epoch)
