"""Reading a task from a stream."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hybrid_loader._host.errors import pass_on_interrupt
from hybrid_loader._host.reading.plan import ReadPlan
from hybrid_loader._host.reading.rows import RowWriter
from hybrid_loader._host.reading.task import Indices, Parts, Task
from hybrid_loader._host.sources.copies import copy_record
from hybrid_loader._host.sources.stream import Stream


class StreamReader:
    """Reads whole batches of the global stream, and keeps this process's rows."""

    def __init__(self, stream: Stream, plan: ReadPlan, batch_size: int, pads: bool) -> None:
        self._stream, self._plan, self._batch_size, self._pads = stream, plan, batch_size, pads
        self._error: BaseException | None = None

    def read(self, task: Task, indices: Indices, out: list[np.ndarray]) -> Parts:
        stream = self._stream
        writer = RowWriter(self._plan, task, indices, out, None)
        self._error = None
        self._seek(task, self._position_of(task.first))
        records = self._records(task, indices.records[writer.slots].tolist())
        for last in writer.part_ends(task.by_batch):
            writer.add_records(records, last)
            # Every process must see the end, or a fault, whoever's row it falls in.
            if not writer.failed and not self._skip_to(task, self._position_of(last)):
                self._end(writer, task, last)
            yield writer.finish(last, count_text=True)
        if self._error:
            stream.close()  # An iterator that has raised cannot be trusted to go on.
            self._error = None

    def close(self) -> None:
        self._stream.close()

    def _end(self, writer: RowWriter, task: Task, last: int) -> None:
        position, width = self._stream.position, self._plan.slots_per_step
        steps, extra = divmod(position, self._batch_size)
        if self._error:
            slot = steps * width if task.first <= steps * width < last else task.first
            writer.fail(slot, position, self._error)
        else:
            writer.end_at((steps + (bool(extra) and self._pads)) * width)

    def _seek(self, task: Task, position: int) -> None:
        stream, origin = self._stream, task.series.origin
        try:
            if not stream.is_at(origin, position) and not stream.position % self._batch_size:
                stream.remember(left_off=True)
            stream.approach(origin, position)
            if self._skip_to(task, position) and stream.position == position:
                stream.remember()
        except BaseException as error:
            self._note(error)

    def _records(self, task: Task, positions: list[int]) -> Iterator[Any]:
        stream, copies = self._stream, bool(self._plan.transforms)
        for position in positions:
            if stream.position != position:
                self._skip_to(task, position)
            if self._error or stream.position != position:
                return
            try:
                element = stream.take()
            except BaseException as error:
                self._note(error)
                return
            yield copy_record(element) if copies else element

    def _skip_to(self, task: Task, position: int) -> bool:
        """Goes there, or to the task's end if that is lowered. False if the stream does not."""
        stream = self._stream
        try:
            while not self._error and stream.position < min(position, self._position_of(task.last)):
                stream.take()
        except BaseException as error:
            self._note(error)
            return False
        return not self._error

    def _position_of(self, slot: int) -> int:
        return slot // self._plan.slots_per_step * self._batch_size

    def _note(self, error: BaseException) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._stream.close()
            pass_on_interrupt(error)
        if not isinstance(error, StopIteration):
            self._error = error
