"""Reading ahead for one loop."""

import collections
import contextlib
from collections.abc import Callable
from typing import NamedTuple

from hybrid_loader._core.requests import Series
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.repeats import RowRepeats
from hybrid_loader._engine.results import Result, from_shares
from hybrid_loader._engine.sizes import Request, TaskSizes
from hybrid_loader._engine.tasks import Job, Stop, Task


class CursorContext(NamedTuple):
    """The objects that all the cursors of a loader share."""

    plan: ReadPlan
    sizes: TaskSizes
    repeats: RowRepeats
    submit: Callable[[Task], Job]


class Cursor:
    """One loop's read position, with the results that are ready and the jobs that follow them.

    It needs no lock, because only the thread that has taken it from `Cursors` uses it. The one
    thing that it shares is the deque that `take` returns, whose pops are atomic.
    """

    def __init__(self, series: Series, step: int, context: CursorContext) -> None:
        self.series = series
        self._plan, self._sizes, self._repeats, self._submit = context
        self._first_step = step
        self.start = step
        """The first step whose result the cursor still holds."""
        self.ready = step
        """The steps from `start` up to this one have results."""
        self.planned = step
        """The steps from `ready` up to this one have jobs."""
        self.stop: Stop | None = None
        """Why the step `ready` will never have a batch: a failure, or the end of a stream."""
        self.expected = step
        """The step that its loop will probably ask for next."""
        self.owner: object = None
        """The iterator that used this cursor last."""
        self._results: collections.deque[Result] = collections.deque()
        self._taken: collections.deque[Result] = collections.deque()
        """The results from the last `take` that its caller has not popped yet."""
        self._jobs: collections.deque[list[Job]] = collections.deque()
        """The jobs in each inner list read different shares of the same steps."""

    def take_back(self, step: int) -> None:
        """Gets the results from this step on back from the last `take`, if none has been popped."""
        taken = self._taken
        if taken and step < self.start:
            with contextlib.suppress(IndexError):  # Another thread may be popping from the left.
                while taken[0].steps.start <= step < self.start == taken[-1].steps.stop:
                    self._results.appendleft(taken.pop())
                    self.start = self.expected = self._results[0].steps.start

    def plan_tasks(self, request: Request, stop: int) -> None:
        """Submits tasks for the steps up to `stop`."""
        while self.planned < min(stop, request.end) and not self.stop:
            shares, result_steps = self._sizes.shares, self._sizes.result_steps(request)
            steps = self._sizes.task_steps(request, self.planned, self.planned - self._first_step)
            tasks = (Task(self.series, steps, result_steps, x, shares) for x in range(shares))
            self._jobs.append(list(map(self._submit, tasks)))
            self.planned = steps.stop

    def collect(self) -> Job | None:
        """Collects the jobs' results. Returns the job that the next step is waiting for, if any."""
        while self._jobs:
            jobs = self._jobs[0]
            # Read `done` before `reached`, so that a job seen as done has added all its results.
            progress = [(job, job.done.is_set(), job.reached) for job in jobs]
            reached = min(step for _, _, step in progress)
            if reached > self.ready:
                self._move_results(jobs, reached)
            slowest = [(job, is_done) for job, is_done, step in progress if step == reached]
            for job, is_done in slowest:
                if not is_done:
                    return job
            stops = [job.stop for job, _ in slowest if job.stop]
            if stops or reached < jobs[0].task.steps.stop:
                # A job has ended early. If nothing has failed, its steps will be planned again.
                self.stop = min(stops, key=lambda stop: stop.position, default=None)
                self.cancel()
            else:
                self._jobs.popleft()
        return None

    def drop_before(self, step: int) -> None:
        while self._results and self._results[0].steps.stop <= step:
            self._results.popleft()
        self.start = self._results[0].steps.start if self._results else self.ready

    def take(self, start: int, stop: int, by_step: bool) -> collections.deque[Result]:
        """Removes and returns the ready results for these steps. See `Engine.take`."""
        self.drop_before(start)
        self._taken = collections.deque()
        while self._results and self.start < stop:
            result = self._results.popleft()
            if stop < result.steps.stop:
                self._results.appendleft(result.cut(stop, result.steps.stop))
            result = result.cut(start, stop)
            if result.arrays and not result.arrays[-1].flags.writeable:  # It has been lent.
                result = result._replace(arrays=[array.copy() for array in result.arrays])
            # Skipped records are counted when their own batch is handed out.
            if len(result.steps) > 1 and (by_step or result.skipped):
                self._taken.extend(result.cut(step, step + 1) for step in result.steps)
            else:
                self._taken.append(result)
            self.start = self.expected = result.steps.stop
        return self._taken

    def lend(self, start: int, stop: int) -> list[Result]:
        """Returns the ready results for these steps, makes them read-only, and keeps them.

        They are read-only because a device may be copying them at any time. They are kept because
        the loop may ask for some of the steps again.
        """
        results = [x for x in self._results if x.steps.stop > start and x.steps.start < stop]
        for result in results:
            for array in result.arrays:
                array.flags.writeable = False
        self.expected = min(stop, self.ready)
        return [result.cut(start, stop) for result in results]

    def cancel(self) -> None:
        """Stops each job at its next record, and keeps the results that have been collected."""
        while self._jobs:
            for job in self._jobs.pop():
                job.cancel()
        self.planned = self.ready

    def __del__(self) -> None:
        self.cancel()

    def _move_results(self, jobs: list[Job], reached: int) -> None:
        """Moves the results before step `reached` from the jobs to the cursor, as whole batches."""
        found = []
        for job in jobs:
            while job.results and job.results[0].steps.stop <= reached:
                found.append(job.results.popleft())
            if job.results and job.results[0].steps.start < reached:
                found.append(job.results[0])  # This share is ahead of the others.
        if len(jobs) > 1:
            found = [from_shares(self._plan, found, range(self.ready, reached))]
        for result in found:
            self._sizes.observe(result)
            self._repeats.fill(self.series, result)
        self._results.extend(found)
        self.ready = reached
