"""Reading a part from a source with random access."""

import time
from typing import Protocol

import numpy as np

from hybrid_loader._host.block import Part, Task
from hybrid_loader._host.builder import Gather, PartBuilder
from hybrid_loader._host.errors import MismatchError
from hybrid_loader._host.locator import Found, Locator
from hybrid_loader._host.recipe import Recipe
from hybrid_loader._host.sources.columns import Columns
from hybrid_loader._host.sources.records import Records
from hybrid_loader._order.base import Order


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


class IndexedReader:
    """Reads the records that a task wants, in bulk where it can."""

    def __init__(self, source: Columns | Records, order: Order, recipe: Recipe) -> None:
        self._source, self._recipe = source, recipe
        self._locator = Locator(order, recipe)
        by_record = recipe.transforms.record or recipe.transforms.collate or recipe.form.rows
        self._gather: Gather | None = None
        if isinstance(source, Columns) and not (by_record or source.ragged):
            self._gather = source.gather
        self._only_copies = source.in_memory and not recipe.transforms

    def read(self, task: Task) -> Part:
        recipe, source, found = self._recipe, self._source, self._locator.find(task)
        if self._gather and self._only_copies:
            try:
                return self._copy(self._gather, task, found)
            except MismatchError:
                pass  # The builder finds the record to blame.
        builder, wanted = PartBuilder(recipe, task, source.file_of), found.wanted(task.first)
        if self._gather:
            builder.add_columns(wanted, self._gather)
        else:
            builder.add_records(wanted, source.read_copies if recipe.transforms else source.read)
        return builder.finish()

    def close(self) -> None:
        self._source.close()

    def _copy(self, gather: Gather, task: Task, found: Found) -> Part:
        """Gathers the masked rows too, which is cheaper than to move the others apart."""
        recipe = self._recipe
        batch = gather(found.indices, recipe.buffers, task.into)
        leaves = [*map(np.ascontiguousarray, recipe.form.layout.conform(batch, len(found.mask)))]
        real = int(np.count_nonzero(found.mask))
        if real < len(found.mask):
            recipe.pad(leaves, found.mask)
        return Part(leaves, found.mask, records_read=real)
