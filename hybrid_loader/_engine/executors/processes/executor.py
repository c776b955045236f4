"""Sharing tasks among workers, and what happens when one dies."""

import collections
import dataclasses
import itertools
import threading
import time
from collections.abc import Iterator

import jax
import numpy as np

from hybrid_loader._core.errors import Failure
from hybrid_loader._engine.executors.base import CLOSE_SECONDS, Executor
from hybrid_loader._engine.executors.processes.messages import (
    Result,
    Shorten,
    Start,
    WorkerConfig,
    pickle_for_worker,
)
from hybrid_loader._engine.executors.processes.shared_pickles import Packed, SharedPickles
from hybrid_loader._engine.executors.processes.sharing import Divided, Sharing
from hybrid_loader._engine.executors.processes.worker import Worker
from hybrid_loader._engine.prefetch.sizes import ReadSizes
from hybrid_loader._engine.prefetch.span import Span
from hybrid_loader._engine.reading.plan import ReadPlan
from hybrid_loader._engine.reading.stream import StreamReader
from hybrid_loader._engine.reading.task import Part, Task
from hybrid_loader._engine.stats import Counters
from hybrid_loader._transforms.host import HostTransforms

_JAX_OPTIONS = "jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable"
"""What changes the result of a transform that uses JAX. The script may have set them."""


@dataclasses.dataclass
class _Job:
    """A task, or one worker's share of it."""

    span: Span
    task: Task
    divided: Divided | None = None
    worker: int = 0
    told: int = 0
    """The `last` that the worker knows."""

    @property
    def last(self) -> int:
        """The task's end, in the worker's own slots."""
        if self.divided is None:
            return self.task.last
        return int(self.divided.slots[self.worker].searchsorted(self.task.last))


class ProcessExecutor(Executor):
    """`size` workers, which live until a fault or `close`. Each takes tasks as it has room."""

    def __init__(
        self,
        pickles: SharedPickles,
        user_code: Packed,
        plan: ReadPlan,
        size: int,
        sharing: Sharing | None,
        sizes: ReadSizes,
        counters: Counters,
        stream: StreamReader | None,
    ) -> None:
        super().__init__(sizes, counters, stream)
        bare = dataclasses.replace(plan, transforms=HostTransforms())
        self._pickles, self._size, self._sharing = pickles, size, sharing
        self._rows_per_slot = plan.rows_per_slot
        self._config = WorkerConfig(
            user_code,
            pickles.pack(bare, "the record's structure"),
            sizes.lanes // size,
            {name: getattr(jax.config, name) for name in _JAX_OPTIONS},
        )
        self._numbers = itertools.count()
        self._work = threading.Condition(self.lock)
        self._restarting = threading.RLock()
        self._workers: list[Worker] = []
        self._sent: dict[Worker, dict[int, _Job]] = {}
        """The jobs of each worker that is ready."""
        self._shares: dict[int, collections.deque[_Job]] = collections.defaultdict(
            collections.deque
        )
        """By a worker's place, the jobs that no other may take and that are not yet sent."""
        self._fault: Failure | None = None

    @property
    def starting(self) -> bool:
        return len(self._sent) < self._size and not self._fault

    def start(self) -> None:
        with self._restarting:
            while len(self._workers) < self._size and not self.closed:
                with self.lock:
                    self._workers.append(Worker(self, self._pickles.fileno(), self._config))

    def help(self, span: Span) -> bool:
        if self._fault:
            self.abort(span, self._fault)
        elif len(self._workers) < self._size:
            self.start()
        return False

    def recover(self) -> None:
        with self._restarting:
            with self.lock:
                workers, self._workers, self._fault = self._workers, [], None
                self._abort_all(None)
                self._sent, self._running = {}, {}
                self._shares.clear()
                self._wake()
            deadline = time.monotonic() + CLOSE_SECONDS
            for worker in workers:
                worker.join(deadline)

    def close(self) -> None:
        with self.lock:
            self.stop()
            is_idle = not self._stream_is_busy
        if self._stream and is_idle:
            self._stream.close()
        self.recover()
        self._pickles.close()

    def outgoing(self, worker: Worker) -> Iterator[Start | Shorten]:
        sent: dict[int, _Job] = {}
        with self.lock:
            if worker in self._workers and not self._fault:
                self._sent[worker] = sent
        while message := self._next_message(worker, sent):
            yield message

    def on_result(self, worker: Worker, result: Result) -> None:
        number, part, rows, is_last = result
        with self.lock:
            sent = self._sent.get(worker, {})
            job = sent.get(number)
            if job and is_last:
                del sent[number]
                self._wake()
        if job is None:
            return
        if part.first < part.last:
            self._copy_rows(job, part, rows)
        with self.lock:
            if job.divided:
                part = job.divided.merge(job.worker, part)
                job.divided.running -= is_last
            self._deliver(job.span, part)
            if is_last and not (job.divided and job.divided.running):
                self._running.pop(job.task, None)
            if job.last < job.told or part.failure:
                self._wake()

    def on_end(self, worker: Worker, message: str) -> None:
        with self.lock:
            if worker in self._workers and not self._fault:
                width = self._sizes.slots_per_step
                jobs = self._sent.pop(worker, {}).values()
                if steps := sorted({job.task.first // width for job in jobs}):
                    message += f" It held the tasks that start in steps {steps}."
                self._fault = Failure(message)
                # Whoever next waits for a batch gets the error, wherever it is.
                self._abort_all(None)
                self._wake()

    def _wake(self) -> None:
        self._work.notify_all()

    def _copy_rows(self, job: _Job, part: Part, rows: list[np.ndarray]) -> None:
        which: slice | np.ndarray = slice(None)
        first, last = part.first, part.last
        if job.divided:
            slots, each = job.divided.slots[job.worker][first:last], self._rows_per_slot
            first, last = int(slots[0]), int(slots[-1]) + 1
            which = ((slots[:, None] - first) * each + np.arange(each)).reshape(-1)
        for target, array in zip(job.span.prepare(first, last)[1], rows, strict=True):
            target[which] = array

    def _next_message(self, worker: Worker, sent: dict[int, _Job]) -> Start | Shorten | None:
        while True:
            with self.lock:
                while True:
                    if self.closed or self._sent.get(worker) is not sent:
                        return None
                    for number, job in sent.items():
                        if job.last < job.told:
                            job.told = job.last
                            return Shorten(number, job.told)
                    if found := self._next_job(worker, sent):
                        break
                    self._work.wait()
                number, job = next(self._numbers), found
                job.told, task = job.last, dataclasses.replace(job.task)
                is_whole = job.divided or not self._divides(job.span)
                if is_whole:
                    sent[number] = job
                self._wake()
            try:
                if is_whole:
                    return self._start_message(number, job, task)
                self._divide(job, task)
            except Exception as error:
                with self.lock:
                    sent.pop(number, None)
                    self.abort(job.span, Failure.of_loader(error))

    def _next_job(self, worker: Worker, sent: dict[int, _Job]) -> _Job | None:
        # One job in reserve for each thread hides the trip to the parent and back.
        has_room = len(sent) < 2 * self._config.threads
        if shares := self._shares.get(self._workers.index(worker)):
            return shares.popleft() if has_room else None
        if not (has_room and self._has_turn(sent) and (span := self._next_span())):
            return None
        return _Job(span, self._cut(span, self._size if self._divides(span) else 1))

    def _divides(self, span: Span) -> bool:
        return self._sharing is not None and self._sharing.divides(span.series)

    def _divide(self, job: _Job, task: Task) -> None:
        assert self._sharing
        owners = self._sharing.owners(task.series, job.span.prepare(task.first, task.last)[0])
        divided = Divided(task, owners)
        with self.lock:
            for worker in divided.slots if job.task in self._running else ():
                self._shares[worker].append(_Job(job.span, job.task, divided, worker))
            self._wake()

    def _start_message(self, number: int, job: _Job, task: Task) -> Start:
        if self._stream:
            self._take_excerpt(job.span, job.task)
            task.excerpt, job.task.excerpt = pickle_for_worker(job.task.excerpt), None
            task.last = job.told = job.last
        if job.divided is None:
            return Start(number, task, job.span.prepare(task.first, max(task.first, task.last))[0])
        slots = job.divided.slots[job.worker]
        indices = job.span.prepare(task.first, int(slots[-1]) + 1)[0]
        own = indices.at(slots[: job.told] - task.first)._replace(shares=None)
        return Start(number, dataclasses.replace(task, first=0, last=job.told), own)

    def _has_turn(self, sent: dict[int, _Job]) -> bool:
        return len(sent) <= min(map(len, self._sent.values())) and not self._fault
