"""Distributing tasks among the workers, and restarting them when one dies."""

import dataclasses
import functools
import threading
import time

import jax

from hybrid_loader._engine.assigning import Assigner
from hybrid_loader._engine.executors import Executor, assign_and_read
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.stream_steps import StreamSteps
from hybrid_loader._engine.tasks import Assignment, Job
from hybrid_loader._engine.threads import CLOSE_SECONDS, Threads
from hybrid_loader._engine.workers.messages import WorkerConfig
from hybrid_loader._engine.workers.shared_pickles import Pickled, SharedPickles
from hybrid_loader._engine.workers.worker import Worker
from hybrid_loader._transforms.host import HostTransforms

_JAX_OPTIONS = "jax_enable_x64", "jax_default_prng_impl", "jax_threefry_partitionable"
"""The options that affect a transform that uses JAX. The user's script may have set them."""


class WorkerExecutor(Executor):
    """Runs jobs in workers, which live until one dies, a read times out, or the loader closes."""

    def __init__(
        self,
        assigner: Assigner,
        stream: StreamSteps | None,
        plan: ReadPlan,
        pickles: SharedPickles,
        user_code: Pickled,
        workers: int,
        threads: int,
    ) -> None:
        self._assigner, self._stream, self._pickles, self._num_workers = (
            assigner,
            stream,
            pickles,
            workers,
        )
        self._buffers = plan.buffers
        without_transforms = dataclasses.replace(plan, transforms=HostTransforms())
        options = {name: getattr(jax.config, name) for name in _JAX_OPTIONS}
        self._config = WorkerConfig(
            user_code, pickles.add(without_transforms, "the record's structure"), threads, options
        )
        self._assigning = Threads(1, stream.close if stream else lambda: None)
        # Reentrant, since the garbage collector may close a loader at any point.
        self._lock = threading.RLock()
        self._workers: list[Worker] = []
        try:
            self._start_missing_workers()
        except BaseException:
            self.close()
            raise

    @property
    def closed(self) -> bool:
        return self._assigning.closed

    @property
    def starting(self) -> bool:
        return sum(worker.is_ready for worker in self._workers) < self._num_workers

    def _start_missing_workers(self) -> list[Worker]:
        with self._lock:
            while len(self._workers) < self._num_workers and not self.closed:
                self._workers.append(Worker(self._pickles.fileno(), self._config, self._buffers))
            return self._workers

    def submit(self, job: Job) -> None:
        self._assigning.submit(
            job, functools.partial(assign_and_read, job, self._assigner, self._stream, self._send)
        )

    def check(self) -> None:
        for worker in self._workers:
            if worker.fault:
                self.restart()
                raise RuntimeError(worker.fault)

    def restart(self) -> None:
        """Ends the workers and their jobs. The next task starts new ones."""
        with self._lock:
            workers, self._workers = self._workers, []
            for worker in workers:
                worker.stop()
            deadline = time.monotonic() + CLOSE_SECONDS
            for worker in workers:
                worker.join(deadline)

    def close(self) -> None:
        self._assigning.stop()
        self.restart()
        self._assigning.close()
        self._pickles.close()

    def _send(self, job: Job, assignment: Assignment) -> None:
        if job.cancelled or len(workers := self._start_missing_workers()) < self._num_workers:
            return job.finish()
        if job.task.shares == self._num_workers * self._config.threads:
            # A share always goes to the same worker, which may have its chunks cached.
            workers[job.task.share // self._config.threads].send(job, assignment)
        else:
            min(workers, key=Worker.job_count).send(job, assignment)
