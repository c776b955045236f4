"""The iterator view."""

import dataclasses
import threading
from typing import Any

import grain
import numpy as np

from hybrid_loader._core.limits import MAX_STEPS, step_limit_error
from hybrid_loader._core.requests import Purpose, Series
from hybrid_loader._device.state import State
from hybrid_loader._engine.prefetch.span import Span
from hybrid_loader._loader.components import Components
from hybrid_loader._loader.feeds import HostFeed, ResidentFeed, Taken
from hybrid_loader._order.words import split_seed

_NO_END = 2**62


class StepIterator(grain.DatasetIterator[Any]):
    """Gives `(batch, mask)` for each step up to `stop`. An error leaves it at that step."""

    _masks = True

    def __init__(self, components: Components, series: Series, step: int, stop: int | None) -> None:
        super().__init__()
        self._components = components
        self._series, self._step, self._stop = series, step, _NO_END if stop is None else stop
        self._feed: HostFeed | ResidentFeed | None = ResidentFeed(components)
        if components.server:
            self._feed = HostFeed(components, components.server)
        self._on_device = components.on_device
        self._unflatten = components.schema.treedef.unflatten
        self._lock = threading.Lock()
        self._restored = False
        self._built: tuple[Span, dict[int, Any]] | None = None

    def __next__(self) -> Any:
        with self._lock:
            if (built := self._built) and self._feed and (server := self._components.server):
                step, (span, results) = self._step, built
                if step in results and not server.closed:
                    with server.lock:
                        if span.hand_over(step):
                            self._step = step + 1
                            return results.pop(step)
                del span, results  # Their memory may serve for what is read next.
            self._built = built = None
            # Not in `set_state`, which Orbax may call beside collectives of its own.
            if self._restored:
                self._components.agree_on_position(self._series.seed, self._step)
                self._restored = False
            return self._advance()

    def _advance(self) -> Any:
        result = self._finish(self._take())
        if self._on_device:
            result = self._components.placement.deliver(result)
        self._move_on()
        return result

    def _move_on(self) -> None:
        if isinstance(feed := self._feed, HostFeed):
            # The last step is left to the feed, which then lets go of its span.
            self._built = feed.build(self._step, self._stop - 1, self._masks)
        self._step += 1

    def _open_feed(self) -> HostFeed | ResidentFeed:
        """The feed, if there is a step left to take from it."""
        feed = self._feed  # Another thread may close it.
        if feed is None:
            raise ValueError("the iterator is closed. Get a new one from the loader.")
        self._components.check_open()
        if self._step >= self._stop:
            raise StopIteration
        if self._step >= MAX_STEPS:
            raise step_limit_error(self._step)
        return feed

    def _take(self) -> Taken:
        taken = self._open_feed().one(self._series, self._step, min(self._stop, MAX_STEPS))
        if taken is None:
            raise StopIteration
        return taken

    def _finish(self, taken: Taken) -> tuple[Any, Any]:
        if not self._on_device:
            return self._unflatten(taken.arrays[:-1]), taken.arrays[-1]
        try:
            return self._components.compiled.finish(taken.arrays, self._series.seed, self._step)
        except StopIteration as error:  # It would end the user's loop without a word.
            raise RuntimeError("a HostCallback raised StopIteration.") from error

    @property
    def state(self) -> State:
        """A state from which `loader.next` gives the batch that this would give next."""
        self._components.check_for_device()
        seed, origin = self._series.seed, self._series.origin
        return self._components.compiled.init(split_seed(seed), np.int32(self._step), origin)

    def get_state(self) -> dict[str, Any]:
        """The checkpoint of the next batch, as `Loader.save_state` gives it."""
        return self._components.checkpoints.save(self._series.seed, self._step, self._series.origin)

    def set_state(self, state: dict[str, Any], *, rebatch: bool = False) -> None:
        """Goes to a checkpoint from either view. The step at which it stops stays."""
        seed, step, origin = self._components.checkpoints.load(state, rebatch)
        if step.ndim:
            raise ValueError(
                "the checkpoint holds several chains, but an iterator follows one. Use "
                "loader.load_state."
            )
        with self._lock:
            self._series = self._series._replace(seed=int(seed), origin=origin)
            self._step, self._restored, self._built = int(step), True, None
            if feed := self._feed:
                feed.seek(self._series, self._step)

    def close(self) -> None:
        """Stops what was being read ahead for it. The loader stays open."""
        feed, self._feed, self._built = self._feed, None, None
        if feed:
            feed.close()

    def __del__(self) -> None:
        """Unlike Grain's, it does not close: the next epoch's loop wants what is read ahead."""


class StackIterator(StepIterator):
    """Gives `(batches, masks)` of `size` steps at a time."""

    def __init__(
        self, components: Components, series: Series, step: int, stop: int | None, size: int
    ) -> None:
        super().__init__(components, series, step, stop)
        self._size = size

    def _advance(self) -> Any:
        count = min(self._size, min(self._stop, MAX_STEPS) - self._step)
        arrays = self._open_feed().stack(self._series, self._step, count)
        if arrays is None:
            raise StopIteration
        result = self._components.compiled.finish_stack(arrays, self._series.seed, self._step)
        self._step += len(arrays[-1])
        return self._components.placement.deliver(result, 1)


@dataclasses.dataclass
class Epochs:
    """What the next `for` loop over a loader gets."""

    seed: int
    epoch: int = 0
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)


class EpochIterator(StepIterator):
    """Gives the batches of one epoch, with the masked rows left out."""

    _masks = False

    def __init__(self, components: Components, epochs: Epochs) -> None:
        loose = bool(components.options.host.collate) and not components.on_device
        super().__init__(components, Series(Purpose.STEPS, epochs.seed, 0, loose), 0, None)
        self._epochs = epochs
        order, shards = components.order, components.placement.row_shards
        last_rows = order.real_rows((order.steps_per_epoch or 1) - 1)
        if shards > 1 and components.has_holes:
            raise self._unshardable("may be short")
        if order.pads and last_rows % shards:
            raise self._unshardable(f"has {last_rows} rows at the end of an epoch")
        with epochs.lock:
            self._step = epochs.epoch * (order.steps_per_epoch or 0)
            if stream := components.stream:
                self._series = self._series._replace(origin=stream.new_pass(epochs.epoch))
            self._enter(epochs.epoch)

    def _enter(self, epoch: int) -> None:
        self._epochs.seed, self._epochs.epoch = self._series.seed, epoch + 1
        if length := self._components.order.steps_per_epoch:
            self._stop = (epoch + 1) * length

    def set_state(self, state: dict[str, Any], *, rebatch: bool = False) -> None:
        """Goes to a checkpoint, to give the rest of its epoch. Later loops follow on."""
        super().set_state(state, rebatch=rebatch)
        stream, length = self._components.stream, self._components.order.steps_per_epoch
        with self._epochs.lock:
            epoch = self._step // (length or _NO_END)
            self._enter(stream.epoch_of(self._series.origin) if stream else epoch)

    def _advance(self) -> Any:
        while True:
            taken = self._take()
            rows = self._real_rows(taken)
            if rows is None or len(rows):
                break
            self._step += 1
        if taken.loose is not None:
            self._move_on()
            return taken.loose
        if rows is not None and not self._on_device:
            taken = Taken([array[rows] for array in taken.arrays], None)
        batch, _ = self._finish(taken)
        if rows is not None and self._on_device:
            batch = self._components.compiled.pick(batch, rows)
        self._move_on()
        return self._components.placement.deliver(batch) if self._on_device else batch

    def _real_rows(self, taken: Taken) -> np.ndarray | None:
        """The rows of the global batch that hold a record, or None for all."""
        placement, order = self._components.placement, self._components.order
        if placement.most_rows < placement.batch_size:
            # This process sees only its own rows, so it must go by the order alone.
            count = order.real_rows(self._step) if order.pads else placement.batch_size
            held = sum(len(range(r.start, min(r.stop, count))) for r in placement.row_ranges)
            if taken.holes is not None and taken.holes.sum() < held:
                raise self._unshardable(f"is short at step {self._step}")
            return None if count == placement.batch_size else np.arange(count)
        if taken.holes is None:
            return None
        rows = np.flatnonzero(taken.holes)
        if len(rows) % placement.row_shards:
            raise self._unshardable(f"has {len(rows)} rows at step {self._step}")
        return rows

    def _unshardable(self, how: str) -> ValueError:
        return ValueError(
            f"`for batch in loader` has no mask, so its batch {how}, which cannot be split into "
            f"{self._components.placement.row_shards} shards. Use loader.iterate(), which pads and "
            "gives a mask; or remainder='drop' or 'wrap', with no filter and no on_error='skip'."
        )
