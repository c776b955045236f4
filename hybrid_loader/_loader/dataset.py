"""A loader's batches as a Grain dataset."""

import operator
import pickle
import warnings
from typing import Any

import grain
import numpy as np

from hybrid_loader._core import notices
from hybrid_loader._core.limits import MAX_STEPS, step_limit_error
from hybrid_loader._core.requests import Purpose, Series
from hybrid_loader._engine.reading.indexed import IndexedReader
from hybrid_loader._engine.reading.indices import Locator
from hybrid_loader._engine.reading.task import Task
from hybrid_loader._engine.skips import skip_warning
from hybrid_loader._order.base import Order
from hybrid_loader._sources import pickling
from hybrid_loader._transforms.host import jax_on_cpu


class StepDataset(grain.MapDataset[tuple[Any, np.ndarray]]):
    """Element s is the batch and mask of step s, read by whoever asks for it."""

    def __init__(self, reader: IndexedReader, order: Order, seed: int) -> None:
        super().__init__()
        self._reader, self._order, self._series = reader, order, Series(Purpose.STEPS, seed)
        self._locator = Locator(order, reader.plan)
        self._has_skipped = False
        self._warned: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """Grain's own pickler would copy a memmap whole, and refuse an HDF5 file."""
        return _unpickle, (pickling.dumps((self._reader, self._order, self._series.seed)),)

    def __str__(self) -> str:
        return "hybrid_loader.Loader.dataset()"

    def __len__(self) -> int:
        return self._order.steps_per_epoch or 0

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.slice(index)
        step, plan = operator.index(index), self._reader.plan
        step = step % len(self) if step < 0 else step
        if step >= MAX_STEPS:
            raise step_limit_error(step)
        width = plan.slots_per_step
        task = Task(self._series, step * width, (step + 1) * width, by_batch=True)
        indices = self._locator.find(self._series, range(step, step + 1))
        out = plan.empty(len(plan.rows))
        with jax_on_cpu(), notices.collected() as messages:
            parts = list(self._reader.read(task, indices, out))
        for part in parts:
            if part.failure:
                raise part.failure.to_error()
            if part.skipped and not self._has_skipped:
                self._has_skipped = True
                messages.add(skip_warning(part.skipped[0][1]))
        for message in messages - self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=2)
        return plan.schemas.batch.treedef.unflatten(out[:-1]), out[-1]


def _unpickle(data: bytes) -> StepDataset:
    return StepDataset(*pickle.loads(data))
