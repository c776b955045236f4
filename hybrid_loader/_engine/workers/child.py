"""What runs in a worker process."""

import contextlib
import dataclasses
import itertools
import os
import pickle
import random
import socket
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import Any

import grain
import jax
import numpy as np

from hybrid_loader._core.errors import describe
from hybrid_loader._core.failures import Failure
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.reading import TaskReading
from hybrid_loader._engine.results import Result, concatenate
from hybrid_loader._engine.stats import Cost
from hybrid_loader._engine.tasks import Job, Stop, Task
from hybrid_loader._engine.threads import Threads
from hybrid_loader._engine.workers.messages import Message, Report, WorkerConfig
from hybrid_loader._engine.workers.shared_pickles import load
from hybrid_loader._sources.source import Source

_HOLD_SECONDS = 0.1
"""How long a result may be held back to be sent with later ones, since messages are costly."""


class WorkerDataset(grain.IterDataset[Message]):
    """The Grain dataset that a worker runs. It yields reports on the tasks sent to `address`."""

    def __init__(self, address: str, prefix: str) -> None:
        super().__init__()
        self._address, self._prefix = address, prefix

    def __iter__(self) -> grain.DatasetIterator[Message]:
        return _WorkerIterator(self._address, self._prefix)


class _WorkerIterator(grain.DatasetIterator[Message]):
    def __init__(self, address: str, prefix: str) -> None:
        super().__init__()
        self._names, self._outbox = (f"{prefix}{x}" for x in itertools.count()), _Outbox()
        self._listener = threading.Thread(target=_serve, args=(address, self._outbox), daemon=True)

    def __next__(self) -> Message:
        if self._listener.ident is None:
            self._listener.start()
        return Message(self._outbox.take(), next(self._names))

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError("a worker's position is set through its socket.")


class _Outbox:
    """Holds reports back until a job is done or `_HOLD_SECONDS` have passed."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._reports: dict[int, list[Report]] = {}
        self._due = 0.0

    def put(self, report: Report) -> None:
        with self._changed:
            if report.is_done or not self._reports:
                self._due = time.monotonic() + (0 if report.is_done else _HOLD_SECONDS)
                self._changed.notify()
            self._reports.setdefault(report.number, []).append(report)

    def take(self) -> list[Report]:
        """Waits until reports are due, and returns them merged into one for each job."""
        with self._changed:
            while not self._reports or time.monotonic() < self._due:
                self._changed.wait(self._due - time.monotonic() if self._reports else None)
            held, self._reports = self._reports, {}
        merged = []
        for reports in held.values():
            results = [x.result for x in reports if x.result is not None]
            cost = Cost(*map(sum, zip(*(x.cost for x in reports), strict=True)))
            merged.append(
                reports[-1]._replace(result=concatenate(results) if results else None, cost=cost)
            )
        return merged


class _RemoteJob(Job):
    """Forwards its results to the job with the same number in the main process."""

    def __init__(self, task: Task, number: int, outbox: _Outbox) -> None:
        super().__init__(task, lambda cost: None)
        self._number, self._outbox = number, outbox

    def add(self, result: Result, cost: Cost) -> None:
        self._outbox.put(Report(self._number, result, cost, False, None))

    def finish(self, stop: Stop | None = None) -> None:
        super().finish(stop)
        self._outbox.put(Report(self._number, None, Cost(), True, stop))


def _serve(address: str, outbox: _Outbox) -> None:
    """Runs commands until the main process disconnects or dies, and then ends this process."""
    try:
        client = socket.socket(socket.AF_UNIX)
        client.connect(address)
        _, (descriptor,), _, _ = socket.recv_fds(client, 1, 1)
        connection = Connection(client.detach())
        config = connection.recv()
        try:
            source, plan = _set_up(descriptor, config)
        except BaseException as error:
            connection.send(describe(error))
            return
        connection.send(None)
        _run_commands(connection, Threads(config.threads, lambda: None), source, plan, outbox)
    finally:
        for output in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                output.flush()
        os._exit(0)  # A normal exit would wait for any read that is stuck.


def _run_commands(
    connection: Connection, threads: Threads, source: Source | None, plan: ReadPlan, outbox: _Outbox
) -> None:
    jobs: dict[int, Job] = {}
    while command := connection.recv():
        if command.assignment is None:
            if job := jobs.get(command.number):
                job.cancel()
            continue
        try:
            assignment = pickle.loads(command.assignment)
        except Exception as error:
            outbox.put(Report(command.number, None, Cost(), True, Stop(Failure.of_loader(error))))
            continue
        jobs = {number: job for number, job in jobs.items() if not job.done.is_set()}
        jobs[command.number] = job = _RemoteJob(assignment.task, command.number, outbox)
        threads.submit(job, TaskReading(job, assignment, source, plan).run)


def _set_up(descriptor: int, config: WorkerConfig) -> tuple[Source | None, ReadPlan]:
    for name, value in config.jax_config.items():
        jax.config.update(name, value)
    source, transforms = load(descriptor, config.user_code)
    plan = dataclasses.replace(load(descriptor, config.plan), transforms=transforms)
    # Reseed, since a module that seeds a global generator on import gave all workers one seed.
    np.random.seed()
    random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        torch.set_num_threads(1)
    return source, plan
