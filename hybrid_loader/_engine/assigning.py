"""Working out which records a task has to read. This always runs in the main process."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hybrid_loader._core.failures import Failure
from hybrid_loader._core.requests import Purpose, Series
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.repeats import RowRepeats
from hybrid_loader._engine.tasks import Assignment, Stop, Task
from hybrid_loader._order.base import Order, OrderError
from hybrid_loader._order.epochs import order_for
from hybrid_loader._order.words import split_seed


class _OrderSlice(NamedTuple):
    """The output of the order for some steps, flattened to one entry for each position."""

    series: Series
    steps: range
    indices: np.ndarray
    mask: np.ndarray
    counters: np.ndarray | None
    worker_keys: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class ChunkOwners:
    """Assigns each record to a worker, so that only one worker decodes each chunk."""

    workers: int
    shuffled_records: int | None
    """The source's length if the loader shuffles, and otherwise None."""
    edges: np.ndarray | None
    """The chunk boundaries, if the workers take turns with the chunks when reading in order."""

    def of(self, series: Series, indices: np.ndarray, keys: np.ndarray | None) -> np.ndarray | None:
        """The worker for each of these records, or None if any worker may read them.

        `keys` are the order's `Located.worker_key`s, if it has any.
        """
        if series.purpose is Purpose.STEPS and self.shuffled_records:
            keys = indices / self.shuffled_records if keys is None else keys
            return (keys * self.workers).astype(np.intp).clip(None, self.workers - 1)
        if self.edges is None:
            return None
        return self.edges.searchsorted(indices, side="right") % self.workers


class Assigner:
    """Finds the indices of a task's records. It is thread-safe."""

    def __init__(
        self,
        order: Order,
        plan: ReadPlan,
        owners: ChunkOwners | None = None,
        epoch_of: Callable[[int], int] | None = None,
        chunks_from: Callable[[Task], list[tuple[int, int]]] | None = None,
    ) -> None:
        """`epoch_of` maps an origin of a stream to the number of its pass.

        `chunks_from` gives the remote chunks that a task and the following ones will need.
        """
        self._order, self._plan, self._owners, self._epoch_of = order, plan, owners, epoch_of
        self._chunks_from = chunks_from
        self._repeats = RowRepeats(order, plan)
        self._last: _OrderSlice | None = None

    def assign(self, task: Task) -> Assignment:
        """The task's records. If the user's sampler fails, the task is cut short at that step."""
        series, steps, width = task.series, task.steps, self._plan.width
        try:
            located = self._slice_covering(series, steps)
        except OrderError as error:
            good = task._replace(steps=range(steps.start, max(steps.start, error.step)))
            failure = Failure(str(error), cause=error.__cause__, kind=ValueError)
            return self.assign(good)._replace(stop=Stop(failure))

        start = (steps.start - located.steps.start) * width
        own = slice(start, start + len(steps) * width)
        wanted = located.mask[own] | self._repeats.borrowed(series, steps)
        if task.shares > 1:
            wanted = wanted & (self._share_of_each(task, located, own) == task.share)
        places = np.flatnonzero(wanted)
        which = own if len(places) == len(wanted) else start + places
        counters = None if located.counters is None else located.counters[which]
        positions, indices = steps.start * width + places, located.indices[which]
        ahead = self._chunks_from(task) if self._chunks_from else ()
        return Assignment(task, positions, indices, counters, chunks_ahead=ahead)

    def _share_of_each(self, task: Task, located: _OrderSlice, own: slice) -> np.ndarray:
        """The share that reads each position. Each worker has a consecutive range of shares."""
        width = self._plan.width
        positions = np.arange(task.steps.start * width, task.steps.stop * width)
        in_turn = positions // max(1, width // task.shares)
        if self._owners:
            keys = None if located.worker_keys is None else located.worker_keys[own]
            workers = self._owners.of(task.series, located.indices[own], keys)
            if workers is not None:
                threads = task.shares // self._owners.workers
                return workers * threads + in_turn % threads
        return in_turn % task.shares

    def _slice_covering(self, series: Series, steps: range) -> _OrderSlice:
        """Evaluates the order for at least these steps, and keeps the result for later tasks.

        While reads are sequential, each evaluation covers twice as many steps as the one before. An
        evaluation makes a few hundred NumPy calls however few the steps are, and each call passes
        the GIL to the training loop and back.
        """
        last, most = self._last, self._order.positions_ahead // self._plan.width
        if last and last.series == series and steps.start >= last.steps.start:
            if steps.stop <= last.steps.stop:
                return last
            if steps.start <= last.steps.stop:
                stop = steps.start + min(2 * len(last.steps), most)
                if self._order.runs_user_code and (epoch := self._order.steps_per_epoch):
                    stop = min(stop, -(-steps.stop // epoch) * epoch)
                steps = range(steps.start, max(steps.stop, stop))
        located = self._locate(series, steps)
        self._last = located if len(steps) <= most else None
        return located

    def _locate(self, series: Series, steps: range) -> _OrderSlice:
        order, rows = order_for(series.purpose, self._order), self._plan.order_rows
        numbers = np.arange(steps.start, steps.stop, dtype=np.uint32)
        index, mask, counter, key = order.locate(split_seed(series.seed), numbers, rows)
        if series.purpose is Purpose.MAP:
            mask = (numbers < order.end)[:, None]  # `map` reads real records into masked rows too.

        def flat(grid: np.ndarray, dtype: type) -> np.ndarray:
            whole: np.ndarray = np.empty((len(steps), len(rows)), dtype)
            whole[...] = grid
            return whole.reshape(-1)

        counters = None
        if self._plan.transforms.is_random:
            counters = np.stack([flat(x, np.int64) for x in counter], 1)
            if self._epoch_of:
                counters[:, 0] = self._epoch_of(series.origin)
        keys = None if key is None else flat(key, float)
        return _OrderSlice(series, steps, flat(index, np.int64), flat(mask, bool), counters, keys)
