"""Sharing tasks among workers, and what happens when one dies."""

import dataclasses
import itertools
import threading
import time
from collections.abc import Iterator

import jax

from hybrid_loader._host.errors import Failure
from hybrid_loader._host.executors.base import CLOSE_SECONDS, Executor
from hybrid_loader._host.executors.processes.messages import Result, Shorten, Start, WorkerConfig
from hybrid_loader._host.executors.processes.shared_pickles import Packed, SharedPickles
from hybrid_loader._host.executors.processes.worker import Worker
from hybrid_loader._host.prefetch.sizes import ReadSizes
from hybrid_loader._host.prefetch.span import Span
from hybrid_loader._host.reading.plan import ReadPlan
from hybrid_loader._host.reading.task import Task
from hybrid_loader._host.reading.transforms import HostTransforms
from hybrid_loader._host.stats import Counters

_JAX_OPTIONS = "jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable"
"""What changes the result of a transform that uses JAX. The script may have set them."""


@dataclasses.dataclass
class _Sent:
    span: Span
    task: Task
    last: int
    """The task's end, as the worker knows it."""


class ProcessExecutor(Executor):
    """`size` workers, which live until a fault or `close`. Each takes tasks as it has room."""

    def __init__(
        self,
        pickles: SharedPickles,
        user_code: Packed,
        plan: ReadPlan,
        size: int,
        sizes: ReadSizes,
        counters: Counters,
    ) -> None:
        super().__init__(sizes, counters)
        bare = dataclasses.replace(plan, transforms=HostTransforms())
        self._pickles, self._size = pickles, size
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
        self._sent: dict[Worker, dict[int, _Sent]] = {}
        """The tasks of each worker that is ready."""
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
                self._wake()
            deadline = time.monotonic() + CLOSE_SECONDS
            for worker in workers:
                worker.join(deadline)

    def close(self) -> None:
        self.stop()
        self.recover()
        self._pickles.close()

    def outgoing(self, worker: Worker) -> Iterator[Start | Shorten]:
        sent: dict[int, _Sent] = {}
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
            for target, array in zip(job.span.prepare(part.first, part.last)[1], rows, strict=True):
                target[...] = array
        with self.lock:
            self._deliver(job.span, part)
            if is_last:
                self._running.pop(job.task, None)
            if job.task.last < job.last:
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

    def _next_message(self, worker: Worker, sent: dict[int, _Sent]) -> Start | Shorten | None:
        while True:
            with self.lock:
                while True:
                    if self.closed or self._sent.get(worker) is not sent:
                        return None
                    for number, job in sent.items():
                        if job.task.last < job.last:
                            job.last = job.task.last
                            return Shorten(number, job.last)
                    if self._has_turn(sent) and (span := self._next_span()):
                        break
                    self._work.wait()
                number, task = next(self._numbers), self._cut(span)
                sent[number], copy = _Sent(span, task, task.last), dataclasses.replace(task)
                self._wake()
            try:
                return Start(number, copy, span.prepare(copy.first, copy.last)[0])
            except Exception as error:
                with self.lock:
                    sent.pop(number)
                    self.abort(span, Failure.of_loader(error))

    def _has_turn(self, sent: dict[int, _Sent]) -> bool:
        """One task in reserve for each thread hides the trip to the parent and back."""
        is_idlest = len(sent) <= min(map(len, self._sent.values()))
        return is_idlest and len(sent) < 2 * self._config.threads and not self._fault
