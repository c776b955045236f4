"""Reading a part from a source with random access."""

import time
from typing import Protocol

from hybrid_loader._host.block import Part, Task
from hybrid_loader._host.builder import PartBuilder
from hybrid_loader._host.locator import Locator
from hybrid_loader._host.recipe import Recipe
from hybrid_loader._host.sources.columns import Columns
from hybrid_loader._host.sources.records import Records
from hybrid_loader._order.schedule import Order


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

    def read(self, task: Task) -> Part:
        recipe, source = self._recipe, self._source
        builder = PartBuilder(recipe, task, source.file_of)
        wanted = self._locator.wanted(task)
        by_record = recipe.transforms.record or recipe.transforms.collate or recipe.form.rows
        if isinstance(source, Columns) and not (by_record or source.ragged):
            builder.add_columns(wanted, source.gather)
        else:
            builder.add_records(wanted, source.read_copies if recipe.transforms else source.read)
        return builder.finish()

    def close(self) -> None:
        self._source.close()
