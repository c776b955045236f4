"""Reading a task from a source with random access."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from hybrid_loader._engine.reading.plan import ReadPlan
from hybrid_loader._engine.reading.rows import RowWriter
from hybrid_loader._engine.reading.task import Indices, Part, Parts, Task
from hybrid_loader._engine.reading.turns import Turns
from hybrid_loader._sources.arrays import rows_at_once
from hybrid_loader._sources.chunks import Reading
from hybrid_loader._sources.old import Source


def gathers(source: Source, plan: ReadPlan) -> bool:
    """True if rows come in bulk, with no Python for each record."""
    return plan.gives_columns and not (plan.transforms.by_record or plan.schemas.rows)


class IndexedReader:
    """Reads the records that a task wants, on up to `threads` threads at once."""

    def __init__(self, source: Source, plan: ReadPlan, threads: int) -> None:
        self._source, self.plan = source, plan
        source.schema = plan.schemas.stacked
        self._gathers = gathers(source, plan)
        self._only_copies = source.in_memory and not plan.transforms
        self._turns = Turns(threads)

    def __reduce__(self) -> tuple[Any, ...]:
        return IndexedReader, (self._source, self.plan, self._turns.size)

    def read(self, task: Task, indices: Indices, out: list[np.ndarray]) -> Parts:
        writer = RowWriter(self.plan, task, indices, out, self._source)
        reading, first = self.plan.chunks.reading(task.series), task.first
        with self._turns.take():
            if self._gathers:
                yield from self._gather(task, writer, reading)
                return
            records = self._records(task, indices.records[writer.slots].tolist(), writer.slots)
            for last in writer.part_ends(task.by_batch and not self._only_copies):
                with reading.of(last - first):
                    writer.add_records(records, last)
                first = last
                yield writer.finish(last, count_text=not self._only_copies)

    def close(self) -> None:
        self._source.close()
        self.plan.chunks.cache.clear()

    def _gather(self, task: Task, writer: RowWriter, reading: Reading) -> Iterator[Part]:
        plan, last = self.plan, task.first
        size = rows_at_once(plan.schemas.stacked.row_bytes)
        while last < task.last and not writer.failed:
            first, last = last, min(task.last, last + size)
            with reading.of(last - first):
                writer.add_columns(self._source, last)
            yield writer.finish(last, count_text=not self._only_copies)

    def _records(self, task: Task, indices: list[int], slots: np.ndarray) -> Iterator[Any]:
        read = self._source.read_copies if self.plan.transforms else self._source.read_each
        if not self._source.reads_batches:
            return read(indices)
        steps = (task.first + slots) // self.plan.slots_per_step
        edges = [*np.unique(steps, return_index=True)[1].tolist(), len(indices)]
        batches = (indices[start:stop] for start, stop in itertools.pairwise(edges))
        return itertools.chain.from_iterable(map(read, batches))
