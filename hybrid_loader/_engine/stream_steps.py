"""Taking the elements of a task's steps from a stream."""

from collections.abc import Iterator
from typing import Any

from hybrid_loader._core.errors import Failure, pass_on_interrupt
from hybrid_loader._core.requests import Purpose
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.tasks import Assignment, Job, Stop, StoppedError
from hybrid_loader._streams.stream import Stream


class StreamSteps:
    """Reads whole global batches, so that every process sees the end or a failure at one step.

    One thread at a time may use it.
    """

    def __init__(
        self, stream: Stream, plan: ReadPlan, batch_size: int, pads: bool, bookmark_steps: int
    ) -> None:
        self._stream, self._batch_size, self._pads = stream, batch_size, pads
        self._bookmark_steps = bookmark_steps
        self._own_rows = None if plan.width == batch_size else plan.order_rows.tolist()

    def elements(self, job: Job) -> Iterator[list[Any]]:
        """This process's elements for each step, read when they are asked for."""
        series, size = job.task.series, self._batch_size
        for step in job.task.steps:
            elements = self._read(job, step)
            is_short = len(elements) < size
            if not is_short or (elements and (self._pads or series.purpose is not Purpose.STEPS)):
                rows = self._own_rows
                yield elements if rows is None else [elements[x] for x in rows if x < len(elements)]
            if is_short:
                raise StoppedError(Stop(None))

    def filled(self, job: Job, assignment: Assignment) -> Assignment:
        """The assignment with its elements read, so that another thread or a worker can take it."""
        steps, elements, stop = job.task.steps, [], None
        try:
            for batch in self.elements(job):
                elements.append(batch)
        except StoppedError as stopped:
            stop = stopped.stop
        task = job.task._replace(steps=steps[: len(elements)])
        return assignment._replace(task=task, elements=elements, stop=stop)

    def close(self) -> None:
        self._stream.close()

    def _read(self, job: Job, step: int) -> list[Any]:
        stream, position = self._stream, step * self._batch_size
        try:
            if not stream.seek(job.task.series.origin, position, job):
                elements = []
            else:
                if not step % self._bookmark_steps:
                    stream.remember()
                elements = stream.read(self._batch_size, job)
        except BaseException as error:
            failed_at = stream.position
            stream.close()  # An iterator that has raised cannot be trusted to go on.
            pass_on_interrupt(error)
            raise StoppedError(Stop(Failure.of_record(error, failed_at, None))) from None
        if job.cancelled:
            raise StoppedError
        return elements
