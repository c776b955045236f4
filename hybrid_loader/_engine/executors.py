"""Running tasks in this process, on threads or in the caller's thread."""

import abc
import functools
from collections.abc import Callable

from hybrid_loader._core import notices
from hybrid_loader._core.errors import pass_on_interrupt
from hybrid_loader._core.failures import Failure
from hybrid_loader._engine.assigning import Assigner
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.read_limit import ReadLimit
from hybrid_loader._engine.reading import TaskReading
from hybrid_loader._engine.stream_steps import StreamSteps
from hybrid_loader._engine.tasks import Assignment, Job, Stop
from hybrid_loader._engine.threads import Threads
from hybrid_loader._sources.source import Source
from hybrid_loader._transforms.host import jax_on_cpu


class Executor(abc.ABC):
    """Runs jobs in the order of their submission, and makes sure that each one is finished."""

    @property
    def starting(self) -> bool:
        """True while workers are starting. That time does not count towards `timeout`."""
        return False

    @property
    @abc.abstractmethod
    def closed(self) -> bool: ...

    @abc.abstractmethod
    def submit(self, job: Job) -> None: ...

    @abc.abstractmethod
    def close(self) -> None:
        """Stops, and returns promptly even if a read is stuck."""

    def check(self) -> None:  # noqa: B027
        """If a worker has died, raises its error once and resets, so that a retry can succeed."""

    def restart(self) -> None:  # noqa: B027
        """Abandons the reads that may be stuck, if this kind of executor can."""


class LocalExecutor(Executor):
    """Runs jobs on threads. With `threads=0`, the thread that waits for a job runs it."""

    def __init__(
        self,
        assigner: Assigner,
        source: Source | None,
        stream: StreamSteps | None,
        plan: ReadPlan,
        threads: int,
        limit: ReadLimit,
    ) -> None:
        self._assigner, self._source, self._stream, self._plan = assigner, source, stream, plan
        self._num_threads, self._limit = threads, limit
        self._callers: set[object] = set()
        """One token for each of the user's threads that is reading now, if `threads` is 0."""
        self._stream_thread = None
        close = functools.partial(_close_source, source, plan)
        if stream and threads > 1:  # One thread iterates, and the others share the transforms.
            self._stream_thread = Threads(1, stream.close)
        self._threads = Threads(threads, stream.close if stream and threads <= 1 else close)

    @property
    def closed(self) -> bool:
        return self._threads.closed

    def submit(self, job: Job) -> None:
        if self._stream_thread:
            take = functools.partial(
                assign_and_read, job, self._assigner, self._stream, self._queue_read
            )
            self._stream_thread.submit(job, take)
        elif self._num_threads:
            self._threads.submit(
                job, functools.partial(assign_and_read, job, self._assigner, None, self._read)
            )
        else:
            assign_and_read(job, self._assigner, None, self._read)

    def close(self) -> None:
        self._threads.stop()
        if self._stream_thread:
            self._stream_thread.close()
        if not self._callers:  # Otherwise the source is closed when `_advance` has ended its read.
            self._threads.close()

    def _queue_read(self, job: Job, assignment: Assignment) -> None:
        self._threads.submit(job, functools.partial(self._read, job, assignment))

    def _read(self, job: Job, assignment: Assignment) -> None:
        if self._stream and assignment.elements is None:
            assignment = assignment._replace(elements=self._stream.elements(job))
        reading = TaskReading(job, assignment, self._source, self._plan)
        if self._num_threads:
            with self._limit.taken():
                reading.run()
        else:
            job.advance = functools.partial(self._advance, reading.stepwise())

    def _advance(self, read_one: Callable[[], None]) -> None:
        self._callers.add(caller := object())
        try:
            with self._limit.taken():
                read_one()
        finally:
            self._callers.discard(caller)
        if self.closed:  # Another thread has closed the loader during this read.
            self.close()


def assign_and_read(
    job: Job,
    assigner: Assigner,
    stream: StreamSteps | None,
    read: Callable[[Job, Assignment], None],
) -> None:
    """Finds a job's records and passes them to `read`. An error finishes the job with a failure.

    If `stream` is given, the job's elements are first read from it, in this thread.
    """
    try:
        with notices.collected() as messages, jax_on_cpu():
            assignment = assigner.assign(job.task)
            assignment = stream.with_elements(job, assignment) if stream else assignment
        read(job, assignment._replace(notices=frozenset(messages)))
    except BaseException as error:
        pass_on_interrupt(error)
        job.finish(Stop(Failure.of_loader(error)))


def _close_source(source: Source | None, plan: ReadPlan) -> None:
    if source is not None:
        source.close()
    plan.chunks.cache.clear()
