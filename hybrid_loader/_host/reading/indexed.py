"""Reading a part from a source with random access."""

import time
from typing import Protocol

import numpy as np

from hybrid_loader._host.errors import MismatchError
from hybrid_loader._host.reading.indices import Found, Locator
from hybrid_loader._host.reading.plan import ReadPlan
from hybrid_loader._host.reading.rows import Gather, PartBuilder
from hybrid_loader._host.reading.task import Part, Task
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

    def __init__(self, source: Columns | Records, order: Order, plan: ReadPlan) -> None:
        self._source, self._plan = source, plan
        self._locator = Locator(order, plan)
        by_record = plan.transforms.record or plan.transforms.collate or plan.form.rows
        self._gather: Gather | None = None
        if isinstance(source, Columns) and not (by_record or source.ragged):
            self._gather = source.gather
        self._only_copies = source.in_memory and not plan.transforms

    def read(self, task: Task) -> Part:
        plan, source, found = self._plan, self._source, self._locator.find(task)
        if self._gather and self._only_copies:
            try:
                return self._copy(self._gather, task, found)
            except MismatchError:
                pass  # The builder finds the record to blame.
        builder, wanted = PartBuilder(plan, task, source.file_of), found.wanted(task.first)
        if self._gather:
            builder.add_columns(wanted, self._gather)
        else:
            builder.add_records(wanted, source.read_copies if plan.transforms else source.read)
        return builder.finish()

    def close(self) -> None:
        self._source.close()

    def _copy(self, gather: Gather, task: Task, found: Found) -> Part:
        """Gathers the masked rows too, which is cheaper than to move the others apart."""
        plan = self._plan
        batch = gather(found.indices, plan.buffers, task.into)
        leaves = [*map(np.ascontiguousarray, plan.form.schema.conform(batch, len(found.mask)))]
        real = int(np.count_nonzero(found.mask))
        if real < len(found.mask):
            plan.pad(leaves, found.mask)
        return Part(leaves, found.mask, records_read=real)
