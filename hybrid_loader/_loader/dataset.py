"""A loader's batches as a Grain dataset."""

import operator
import pickle
import warnings
from typing import Any

import grain
import numpy as np

from hybrid_loader._core.limits import MAX_STEPS, step_limit_error
from hybrid_loader._core.requests import Purpose, Series
from hybrid_loader._engine.assigning import Assigner
from hybrid_loader._engine.executors import LocalExecutor
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.read_limit import ReadLimit
from hybrid_loader._engine.repeats import RowRepeats
from hybrid_loader._engine.skips import skip_warning
from hybrid_loader._engine.tasks import Job, Task
from hybrid_loader._loader.components import NO_EPOCHS, Components
from hybrid_loader._order.base import Order
from hybrid_loader._sources import pickling
from hybrid_loader._sources.source import Source


def make_dataset(components: Components) -> "StepDataset":
    components.check_has_masks()
    options, order = components.options, components.order
    if order.num_records is None:
        raise ValueError(
            f"dataset() is one epoch, but {NO_EPOCHS} has none. Use loader.iterate(), or go on "
            "with the Grain pipeline itself."
        )
    if options.sharding is not None or options.device:
        raise ValueError(
            "dataset() gives NumPy batches, so it cannot be used with a sharding, a DeviceMap or a "
            "HostCallback. Make a loader without them, and apply them after the pipeline."
        )
    source = components.host_source()
    return StepDataset(source, components.plan, order, options.seed, components.read_limit)


class StepDataset(grain.MapDataset[tuple[Any, np.ndarray]]):
    """Element s is the batch and mask of step s. It is read in the thread that asks for it."""

    def __init__(
        self, source: Source, plan: ReadPlan, order: Order, seed: int, limit: ReadLimit
    ) -> None:
        super().__init__()
        self._arguments = source, plan, order, seed, limit
        self._plan, self._order, self._series = plan, order, Series(Purpose.STEPS, seed)
        self._executor = LocalExecutor(Assigner(order, plan), source, None, plan, 0, limit)
        self._has_skipped = False
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """Uses our own pickler, as Grain's would copy a whole memmap and refuse an HDF5 file."""
        return _unpickle, (pickling.dumps(self._arguments),)

    def __str__(self) -> str:
        return "hybrid_loader.Loader.dataset()"

    def __len__(self) -> int:
        return self._order.steps_per_epoch or 0

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        step = operator.index(index)
        step = step % len(self) if step < 0 else step
        if step >= MAX_STEPS:
            raise step_limit_error(step)
        self._executor.submit(job := Job(Task(self._series, range(step, step + 1)), lambda _: None))
        while job.advance:
            job.advance()
        if job.stop and job.stop.failure:
            raise job.stop.failure.to_error()

        (result,) = job.results
        RowRepeats(self._order, self._plan).fill(self._series, result)
        messages = set(result.notices)
        if result.skipped and not self._has_skipped:
            self._has_skipped = True
            messages.add(skip_warning(result.skipped[0][1]))
        for message in messages - self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)
        *leaves, mask = (array[0] for array in result.arrays)
        return self._plan.schemas.batch.treedef.unflatten(leaves), mask


def _unpickle(data: bytes) -> StepDataset:
    return StepDataset(*pickle.loads(data))
