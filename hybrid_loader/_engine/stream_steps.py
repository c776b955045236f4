"""Taking the elements of a task's steps from a stream."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hybrid_loader._core.errors import pass_on_interrupt
from hybrid_loader._core.failures import Failure
from hybrid_loader._core.requests import Purpose
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.tasks import Assignment, Job, Stop, StoppedError
from hybrid_loader._streams.stream import Stream


class StreamSteps:
    """Reads a stream step by step. Only one thread at a time may use it.

    Every process reads the whole global batch and keeps its own rows, so that all processes see the
    stream end or fail at the same step.
    """

    def __init__(
        self, stream: Stream, plan: ReadPlan, batch_size: int, pads: bool, bookmark_steps: int
    ) -> None:
        self._stream, self._batch_size, self._pads = stream, batch_size, pads
        self._bookmark_steps = bookmark_steps
        self._failed: tuple[Job, Stop] | None = None
        self._is_own = np.isin(np.arange(batch_size), plan.order_rows).tolist()
        self._owns_all = all(self._is_own)
        # A record transform must get each element before the stream advances, because advancing may
        # close the element's file.
        self._is_lazy = bool(plan.transforms.record)
        only_stacks = not (plan.transforms.by_record or plan.schemas.rows)
        self._may_flatten = self._owns_all and only_stacks

    def elements(self, job: Job) -> Iterator[Iterable[Any]]:
        """Yields this process's elements of each step, as a sequence or as a lazy iterator."""
        # A job that was queued behind a failed one would reread the stream only to fail again, so
        # stop it. Once the loop has seen the failure, the failed job is cancelled and a retry is
        # allowed.
        failed, stop = self._failed or (job, None)
        is_behind = (
            failed.task.series == job.task.series and failed.task.steps.stop <= job.task.steps.start
        )
        if stop and is_behind and not failed.cancelled:
            raise StoppedError(stop)
        for step in job.task.steps:
            yield self._one_by_one(job, step) if self._is_lazy else self._at_once(job, step)

    def with_elements(self, job: Job, assignment: Assignment) -> Assignment:
        """Reads the job's elements now, so that another thread or a worker can process them."""
        steps, elements, stop = job.task.steps, [], None
        try:
            for batch in self.elements(job):
                elements.append(list(batch) if self._is_lazy else batch)
        except StoppedError as stopped:
            stop = stopped.stop
        task = job.task._replace(steps=steps[: len(elements)])
        return assignment._replace(task=task, elements=elements, stop=stop)

    def close(self) -> None:
        self._stream.close()

    def _at_once(self, job: Job, step: int) -> Sequence[Any]:
        elements = self._read(job, step, 0, self._batch_size)
        if len(elements) < self._batch_size:
            self._end_unless_padded(job, len(elements))
        return elements if self._owns_all else list(itertools.compress(elements, self._is_own))

    def _one_by_one(self, job: Job, step: int) -> Iterator[Any]:
        for count, is_own in enumerate(self._is_own):
            if not (elements := self._read(job, step, count, 1)):
                self._end_unless_padded(job, count)
                return
            if is_own:
                yield elements[0]

    def _end_unless_padded(self, job: Job, count: int) -> None:
        """Ends the task at a step that has only `count` elements, unless it makes a short batch."""
        if not (count and (self._pads or job.task.series.purpose is not Purpose.STEPS)):
            raise StoppedError(Stop(None))

    def _read(self, job: Job, step: int, count: int, most: int) -> Sequence[Any]:
        """Reads up to `most` elements of a step, of which `count` have already been read."""
        stream, position = self._stream, step * self._batch_size
        try:
            is_there = count or stream.seek(job.task.series.origin, position, job)
            if is_there and not count and not step % self._bookmark_steps:
                stream.remember()
            elements = stream.read(most, job, may_flatten=self._may_flatten) if is_there else []
        except BaseException as error:
            failed_at = stream.position
            stream.close()  # An iterator that has raised cannot be trusted to go on.
            pass_on_interrupt(error)
            self._failed = job, Stop(Failure.of_record(error, failed_at, None))
            raise StoppedError(self._failed[1]) from None
        if job.cancelled:
            raise StoppedError
        return elements
