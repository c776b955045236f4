"""What runs in a worker process."""

import functools
import os
import queue
import random
import socket
import sys
import threading
from collections.abc import Callable
from multiprocessing import reduction
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import grain
import jax
import numpy as np

from hybrid_loader._host.errors import describe
from hybrid_loader._host.executors.base import Job
from hybrid_loader._host.executors.processes.messages import Envelope, seal
from hybrid_loader._host.executors.processes.shared_pickles import Packed, unpack
from hybrid_loader._host.executors.threads import ThreadExecutor
from hybrid_loader._host.reading.indexed import IndexedReader
from hybrid_loader._host.reading.task import Part, Task


class WorkerConfig(NamedTuple):
    """The first message to a worker. It answers None, or why it cannot start."""

    user_code: Packed
    """The source and the host transforms."""
    make_reader: Packed
    threads: int
    jax_config: dict[str, Any]


class Served(grain.IterDataset[Envelope]):
    """The parts that the parent asks for through the socket at `address`."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self._address = address

    def __iter__(self) -> grain.DatasetIterator[Envelope]:
        return _ServedIterator(self._address)


class _ServedIterator(grain.DatasetIterator[Envelope]):
    """Never runs user code in Grain's thread, which is thus always free to stop."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self._parts: queue.SimpleQueue[tuple[int, Part] | None] = queue.SimpleQueue()
        self._listener = threading.Thread(target=_serve, args=(address, self._parts), daemon=True)

    def __next__(self) -> Envelope:
        # Not in `__init__`: Grain also makes an iterator in the parent, for its state.
        if self._listener.ident is None:
            self._listener.start()
        done = self._parts.get()
        if done is None:
            _exit_after(0.05)  # Grain would sleep for half a second first.
            raise StopIteration
        return seal(*done)

    def get_state(self) -> dict[str, Any]:
        return {}

    def set_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError("a worker's position is set through its socket.")


def _serve(address: str, parts: "queue.SimpleQueue[tuple[int, Part] | None]") -> None:
    """Runs the parent's tasks until it hangs up or dies."""

    def deliver(number: int, task: Task, part: Part, borrowed: bool) -> None:
        parts.put((number, part))

    try:
        client = socket.socket(socket.AF_UNIX)
        client.connect(address)
        connection = Connection(client.detach())
        descriptor, briefing = reduction.recv_handle(connection), connection.recv()
        try:
            pool = ThreadExecutor(_make_reader(descriptor, briefing), briefing.threads)
        except BaseException as error:
            connection.send(describe(error))
            return
        connection.send(None)
        while True:
            number, task = connection.recv()
            pool.submit([Job(task, functools.partial(deliver, number))])
    except (EOFError, OSError):
        pass
    finally:
        parts.put(None)
        _exit_after(1.0)


def _make_reader(descriptor: int, briefing: WorkerConfig) -> IndexedReader:
    for name, value in briefing.jax_config.items():
        jax.config.update(name, value)
    make: Callable[..., IndexedReader] = unpack(descriptor, briefing.make_reader)
    reader = make(*unpack(descriptor, briefing.user_code))
    # A module that seeds a global generator on import has done so in every worker.
    np.random.seed()
    random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    return reader


def _exit_after(seconds: float) -> None:
    def leave() -> None:
        try:
            sys.stdout.flush()
        finally:
            os._exit(1)  # Grain waits for good on a worker that ends with 0.

    timer = threading.Timer(seconds, leave)
    timer.daemon = True
    timer.start()
