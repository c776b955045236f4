"""What runs in a worker process."""

import contextlib
import dataclasses
import itertools
import os
import queue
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
from hybrid_loader._engine.executors.base import run_task
from hybrid_loader._engine.executors.processes.messages import (
    Result,
    Shorten,
    Start,
    WorkerConfig,
    encode,
)
from hybrid_loader._engine.executors.processes.shared_pickles import unpack
from hybrid_loader._engine.reading.indexed import IndexedReader
from hybrid_loader._engine.reading.plan import ReadPlan
from hybrid_loader._engine.reading.stream import ExcerptReader
from hybrid_loader._engine.reading.task import Part, Reader, Task

_HOLD_SECONDS = 0.1
"""How long a part may wait for the rest of its task, since each message has a price."""


class Results(grain.IterDataset[dict[str, Any]]):
    """The results of the tasks that the parent sends through the socket at `address`."""

    def __init__(self, address: str, prefix: str) -> None:
        super().__init__()
        self._address, self._prefix = address, prefix

    def __iter__(self) -> grain.DatasetIterator[dict[str, Any]]:
        return _ResultIterator(self._address, self._prefix)


class _ResultIterator(grain.DatasetIterator[dict[str, Any]]):
    def __init__(self, address: str, prefix: str) -> None:
        super().__init__()
        self._prefix, self._counts, self._outbox = prefix, itertools.count(), _Outbox()
        self._listener = threading.Thread(target=_serve, args=(address, self._outbox), daemon=True)

    def __next__(self) -> dict[str, Any]:
        if self._listener.ident is None:
            self._listener.start()
        return encode(self._outbox.take(), self._prefix, next(self._counts))

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError("a worker's position is set through its socket.")


@dataclasses.dataclass(eq=False)
class _Job:
    number: int
    task: Task
    rows_per_slot: int
    out: list[np.ndarray] = dataclasses.field(default_factory=list)
    is_done: bool = False

    def result(self, part: Part) -> Result:
        first, last = ((x - self.task.first) * self.rows_per_slot for x in (part.first, part.last))
        return Result(self.number, part, [array[first:last] for array in self.out], self.is_done)


class _Outbox:
    """Joins the parts of each task, until one is done or they have waited long enough."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._parts: dict[_Job, Part] = {}
        self._due = 0.0

    def put(self, job: _Job, part: Part, is_done: bool = False) -> None:
        with self._changed:
            if is_done or not self._parts:
                self._due = time.monotonic() + (0 if is_done else _HOLD_SECONDS)
                self._changed.notify()
            job.is_done = is_done
            held = self._parts.setdefault(job, part)
            if held is not part and part.first == held.last:
                held.extend(part)
            elif held is not part and part.failure:  # The loader's own, which has no slot.
                self._parts[job] = part

    def take(self) -> list[Result]:
        with self._changed:
            while not self._parts or time.monotonic() < self._due:
                self._changed.wait(self._due - time.monotonic() if self._parts else None)
            parts, self._parts = self._parts, {}
            return [job.result(part) for job, part in parts.items()]


def _serve(address: str, outbox: _Outbox) -> None:
    """Takes the parent's tasks until it hangs up or dies, and then ends the process."""
    try:
        client = socket.socket(socket.AF_UNIX)
        client.connect(address)
        _, (descriptor,), _, _ = socket.recv_fds(client, 1, 1)
        connection = Connection(client.detach())
        config = connection.recv()
        try:
            reader, plan = _load(descriptor, config)
        except BaseException as error:
            connection.send(describe(error))
            return
        connection.send(None)
        waiting: queue.SimpleQueue[Start] = queue.SimpleQueue()
        tasks: dict[int, Task] = {}
        for _ in range(config.threads):
            arguments = reader, plan, waiting, tasks, outbox
            threading.Thread(target=_read, args=arguments, daemon=True).start()
        while message := connection.recv():
            if not isinstance(message, Shorten):
                tasks[message.number] = message.task
                waiting.put(message)
            elif task := tasks.get(message.number):
                task.last = message.last
    finally:
        for output in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                output.flush()
        os._exit(0)  # An orderly exit would wait for a read that is stuck.


def _read(
    reader: Reader,
    plan: ReadPlan,
    waiting: "queue.SimpleQueue[Start]",
    tasks: dict[int, Task],
    outbox: _Outbox,
) -> None:
    while True:
        start = waiting.get()
        _read_one(reader, plan, start, outbox)
        del tasks[start.number]


def _read_one(reader: Reader, plan: ReadPlan, start: Start, outbox: _Outbox) -> None:
    job = _Job(start.number, start.task, plan.rows_per_slot)

    def prepare() -> Any:
        job.out = plan.empty(len(start.indices.mask) * plan.rows_per_slot)
        return start.indices, job.out

    run_task(reader, job.task, prepare, lambda part: outbox.put(job, part))
    outbox.put(job, Part(-1, -1), is_done=True)


def _load(descriptor: int, config: WorkerConfig) -> tuple[Reader, ReadPlan]:
    for name, value in config.jax_config.items():
        jax.config.update(name, value)
    source, transforms = unpack(descriptor, config.user_code)
    plan = dataclasses.replace(unpack(descriptor, config.plan), transforms=transforms)
    # A module that seeds a global generator on import has done so in every worker.
    np.random.seed()
    random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
        torch.set_num_threads(1)
    if source is None:
        return ExcerptReader(plan), plan
    return IndexedReader(source, plan, config.threads), plan
