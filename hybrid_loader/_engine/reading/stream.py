"""Reading a task from a stream: at once, or by way of an excerpt that any reader can take."""

import collections
import pickle
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from hybrid_loader._core.copies import copy_record
from hybrid_loader._core.errors import Failure, pass_on_interrupt
from hybrid_loader._core.requests import Purpose
from hybrid_loader._engine.reading.plan import ReadPlan
from hybrid_loader._engine.reading.rows import RowWriter
from hybrid_loader._engine.reading.task import Indices, Part, Parts, Task
from hybrid_loader._streams.excerpt import Excerpt
from hybrid_loader._streams.stream import Stream


class StreamReader:
    """Reads whole batches of the global stream, and keeps this process's rows."""

    def __init__(
        self, stream: Stream | Excerpt, plan: ReadPlan, batch_size: int, pads: bool
    ) -> None:
        self._stream, self._plan, self._batch_size, self._pads = stream, plan, batch_size, pads
        self._error: BaseException | None = None

    def read(self, task: Task, indices: Indices, out: list[np.ndarray]) -> Parts:
        if task.excerpt:
            yield from ExcerptReader(self._plan).read(task, indices, out)
        else:
            yield from self.fill(task, indices, out)

    def fill(self, task: Task, indices: Indices, out: list[np.ndarray]) -> Parts:
        writer = RowWriter(self._plan, task, indices, out, None)
        self._seek(task)
        copies = self._stream.needs_copies and bool(self._plan.transforms)
        records = self._records(task, indices.records[writer.slots].tolist(), copies)
        for last in writer.part_ends(task.by_batch):
            writer.add_records(records, last)
            # Every process must see the end, or a fault, whoever's row it falls in.
            if not writer.failed and not self._skip_to(task, self._position_of(last)):
                self._end(writer, task, last)
            yield writer.finish(last, count_text=True)
        self._finish()

    def take_excerpt(self, task: Task) -> Part:
        """Gives the task its elements. The part has no slots, and reports a stream's failure."""
        stream, size, started = self._stream, self._batch_size, time.perf_counter()
        self._seek(task)
        task.excerpt = excerpt = Excerpt(stream.position, collections.deque(), size, self._pads)
        is_own = np.isin(np.arange(size), self._plan.slot_rows).tolist()
        try:
            while not self._error and task.first < task.last:
                if (position := stream.position) >= self._position_of(task.last):
                    break
                element = stream.take()
                element = element if is_own[position % size] else None
                excerpt.elements.append(copy_record(element) if stream.needs_copies else element)
        except BaseException as error:
            self._note(error)
        slot = max(task.first, stream.position // size * self._plan.slots_per_step)
        failure = Failure.of_record(self._error, stream.position, None) if self._error else None
        self._finish()
        return Part(slot, slot, failure, seconds=time.perf_counter() - started)

    def close(self) -> None:
        self._stream.close()

    def _finish(self) -> None:
        if self._error:
            self._stream.close()  # An iterator that has raised cannot be trusted to go on.
            self._error = None

    def _end(self, writer: RowWriter, task: Task, last: int) -> None:
        position, width = self._stream.position, self._plan.slots_per_step
        steps, extra = divmod(position, self._batch_size)
        if self._error:
            slot = steps * width if task.first <= steps * width < last else task.first
            writer.fail(slot, position, self._error)
        else:
            pads = self._pads or task.series.purpose is not Purpose.STEPS
            writer.end_at((steps + (bool(extra) and pads)) * width)

    def _seek(self, task: Task) -> None:
        stream, origin, position = self._stream, task.series.origin, self._position_of(task.first)
        self._error = None
        if isinstance(stream, Excerpt) or task.last <= task.first:
            return
        try:
            if not stream.is_at(origin, position) and not stream.position % self._batch_size:
                stream.remember(left_off=True)
            stream.approach(origin, position)
            if self._skip_to(task, position) and stream.position == position and task.starts_span:
                stream.remember()
        except BaseException as error:
            self._note(error)

    def _records(self, task: Task, positions: list[int], copies: bool) -> Iterator[Any]:
        stream = self._stream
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
            while not self._error and task.first < task.last:
                if stream.position >= min(position, self._position_of(task.last)):
                    break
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


class ExcerptReader:
    """Reads tasks that bring their elements along, as they are or pickled."""

    def __init__(self, plan: ReadPlan) -> None:
        self._plan = plan

    def read(self, task: Task, indices: Indices, out: list[np.ndarray]) -> Parts:
        excerpt, task.excerpt = task.excerpt, None
        excerpt = pickle.loads(excerpt) if isinstance(excerpt, bytes) else excerpt
        reader = StreamReader(excerpt, self._plan, excerpt.batch_size, excerpt.pads)
        yield from reader.fill(task, indices, out)

    def close(self) -> None:
        pass
