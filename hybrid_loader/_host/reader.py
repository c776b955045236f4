"""Reading a part from a source with random access."""

import dataclasses
import time
from typing import Protocol

import numpy as np

from hybrid_loader._host.block import Part, Task
from hybrid_loader._host.builder import PartBuilder, Wanted
from hybrid_loader._host.recipe import Recipe
from hybrid_loader._host.sources.columns import Columns
from hybrid_loader._host.sources.records import Records
from hybrid_loader._order.schedule import Order, Purpose
from hybrid_loader._order.words import split_seed


class Reader(Protocol):
    """Reads parts. It reports a bad record in the part, and does not raise."""

    def read(self, task: Task) -> Part: ...

    def close(self) -> None: ...


def timed_read(reader: Reader, task: Task) -> Part:
    """The part, with the time that it took."""
    started, cpu_started = time.perf_counter(), time.thread_time()
    part = reader.read(task)
    part.seconds = time.perf_counter() - started
    part.cpu_seconds = time.thread_time() - cpu_started
    return part


@dataclasses.dataclass
class IndexedReader:
    """Works out a task's record indices, and reads them in bulk where it can."""

    source: Columns | Records
    order: Order
    recipe: Recipe

    def read(self, task: Task) -> Part:
        recipe, source = self.recipe, self.source
        builder = PartBuilder(recipe, task, source.file_of)
        wanted = self._wanted(task)
        by_record = recipe.transforms.record or recipe.transforms.collate or recipe.form.rows
        if isinstance(source, Columns) and not (by_record or source.ragged):
            builder.add_columns(wanted, source.gather)
        else:
            builder.add_records(wanted, source.read_copies if recipe.transforms else source.read)
        return builder.finish()

    def close(self) -> None:
        self.source.close()

    def _wanted(self, task: Task) -> Wanted:
        order, rows = self.order.for_purpose(task.purpose), self.recipe.slot_rows
        first, last = task.first // len(rows), -(-task.last // len(rows))
        steps = np.arange(task.step + first, task.step + last, dtype=np.uint32)
        index, mask, epoch = order.locate(split_seed(task.seed), steps, rows)
        if task.purpose is Purpose.MAP:
            mask = (steps < order.end)[:, None]  # Masked rows get copies of the last record.
        cells = slice(task.first - first * len(rows), task.last - first * len(rows))

        def flat(grid: np.ndarray, dtype: type) -> np.ndarray:
            whole: np.ndarray = np.empty((len(steps), len(rows)), dtype)
            whole[...] = grid
            return whole.reshape(-1)[cells]

        indices = flat(index, np.intp)
        counters = indices, indices
        if self.recipe.transforms.record:
            major, minor = (steps[:, None], rows) if order.replace else (epoch, index)
            counters = flat(major, np.intp), flat(minor, np.intp)
        wanted = Wanted(np.arange(task.first, task.last), indices, counters)
        return wanted if mask.all() else wanted.cut(flat(mask, bool))
