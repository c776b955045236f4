"""Sharing jobs among workers, and what happens when one dies."""

import dataclasses
import functools
import itertools
import threading
import time
from typing import Any

import jax

from hybrid_loader._host.errors import Failure
from hybrid_loader._host.executors.base import RESTARTED, Executor, Job
from hybrid_loader._host.executors.processes.child import WorkerConfig
from hybrid_loader._host.executors.processes.shared_pickles import SharedPickles
from hybrid_loader._host.executors.processes.worker import Worker
from hybrid_loader._host.reading.indexed import IndexedReader
from hybrid_loader._host.reading.plan import ReadPlan
from hybrid_loader._host.reading.task import Part
from hybrid_loader._host.reading.transforms import HostTransforms
from hybrid_loader._order.base import Order

_JAX_OPTIONS = "jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable"
"""What changes the result of a transform that uses JAX. The script may have set them."""
_STOP_SECONDS = 1.0


class ProcessExecutor(Executor):
    """`size` workers of `threads` threads each, which live until a fault or `close`."""

    def __init__(self, source: Any, transforms: HostTransforms, size: int, threads: int) -> None:
        """Pickles the source at once, before a first read can open files in it."""
        super().__init__()
        self._size, self._threads = size, threads
        self._parcel = SharedPickles()
        self._user_code = self._parcel.pack((source, transforms), "the source or a transform")
        self._numbers = itertools.count()
        self._restarting = threading.RLock()
        self._workers: list[Worker] = []
        self._running: dict[Worker, dict[int, Job]] = {}
        """The jobs of each worker that is ready."""
        self._fault: Failure | None = None

    def start(self, order: Order, plan: ReadPlan) -> None:
        bare = dataclasses.replace(plan, transforms=HostTransforms())
        make = self._parcel.pack(functools.partial(_reader, order, bare), "the record's structure")
        config = {name: getattr(jax.config, name) for name in _JAX_OPTIONS}
        self._briefing = WorkerConfig(self._user_code, make, self._threads, config)
        self.help()

    @property
    def starting(self) -> bool:
        return len(self._running) < self._size and not self._fault

    def help(self) -> None:
        with self._restarting:
            while len(self._workers) < self._size and not self.closed:
                callbacks = self._on_ready, self._on_part, self._on_end
                with self._lock:
                    self._workers.append(Worker(self._parcel.fileno(), self._briefing, *callbacks))

    def recover(self) -> None:
        self._stop_workers()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self._queue.clear()
        self._stop_workers()
        self._parcel.close()

    def _stop_workers(self) -> None:
        with self._restarting:
            with self._lock:
                workers, self._workers, self._fault = self._workers, [], None
                for jobs in self._queue, *(jobs.values() for jobs in self._running.values()):
                    for job in jobs:
                        job.fail(RESTARTED)
                self._queue.clear()
                self._running = {}
            for worker in workers:
                worker.stop()
            deadline = time.monotonic() + _STOP_SECONDS
            for worker in workers:
                worker.join(deadline)

    def _dispatch(self) -> None:
        while self._queue and self._fault:
            self._queue.popleft().fail(self._fault)
        while self._queue and self._running:
            worker = min(self._running, key=lambda worker: len(self._running[worker]))
            # One job in reserve for each thread hides the trip to the parent and back.
            if len(self._running[worker]) >= 2 * self._threads:
                return
            number, job = next(self._numbers), self._queue.popleft()
            self._running[worker][number] = job
            worker.send(number, job.task)

    def _on_ready(self, worker: Worker) -> None:
        with self._lock:
            if worker in self._workers:
                self._running[worker] = {}
                self._dispatch()

    def _on_part(self, worker: Worker, number: int, part: Part) -> None:
        with self._lock:
            job = self._running.get(worker, {}).pop(number, None)
            self._dispatch()
        if job:
            job.deliver(job.task, part, True)

    def _on_end(self, worker: Worker, message: str) -> None:
        with self._lock:
            if worker in self._workers:
                jobs = self._running.pop(worker, {}).values()
                if steps := sorted({job.task.step for job in jobs}):
                    message += f" It held the blocks that start at steps {steps}."
                self._fault = self._fault or Failure(message)
                for job in jobs:
                    job.fail(self._fault)
                self._dispatch()


def _reader(order: Order, bare: ReadPlan, source: Any, transforms: HostTransforms) -> IndexedReader:
    return IndexedReader(source, order, dataclasses.replace(bare, transforms=transforms))
