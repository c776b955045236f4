"""What the parent and a worker send each other."""

import contextlib
import dataclasses
import pickle
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import cloudpickle
import grain
import numpy as np

from hybrid_loader._core import internals
from hybrid_loader._core.errors import Failure
from hybrid_loader._engine.executors.processes.shared_pickles import Packed
from hybrid_loader._engine.reading.task import Indices, Part, Task
from hybrid_loader._sources import pickling

_SMALL = 2048
"""Goes through Grain's pipe, in one atomic write."""
_IN_FLIGHT = 8
"""More segments than a worker can have made that the parent has not received."""


class WorkerConfig(NamedTuple):
    """The first message to a worker. It answers None, or why it cannot start."""

    user_code: Packed
    """The source and the host transforms."""
    plan: Packed
    threads: int
    jax_config: dict[str, Any]


class Start(NamedTuple):
    number: int
    task: Task
    indices: Indices


class Shorten(NamedTuple):
    number: int
    last: int


class Result(NamedTuple):
    """A part of the task with this number, and its rows."""

    number: int
    part: Part
    rows: list[np.ndarray]
    is_last: bool


def pickle_for_worker(excerpt: Any) -> bytes:
    try:
        return pickling.dumps(excerpt)
    except Exception as error:
        raise TypeError(
            f"an element of the stream cannot be pickled, so it cannot be sent to workers: "
            f"{error}. Use num_threads in the place of num_workers."
        ) from error


def encode(results: list[Result], prefix: str, count: int) -> dict[str, Any]:
    """An element of a Grain dataset, with one segment of shared memory for all the leaves.

    Segments are named by their prefix and count, so that a dead worker's can be found.
    """
    for result in results:
        part = result.part
        part.failure = part.failure and _portable(part.failure)
        _pickle_loose(part)
        part.skipped = [(slot, dataclasses.replace(x, cause=None)) for slot, x in part.skipped]
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(results, protocol=5, buffer_callback=buffers.append)
    pieces = [np.frombuffer(x, np.uint8) for x in [memoryview(head), *(b.raw() for b in buffers)]]
    sizes = np.array([len(piece) for piece in pieces], np.int64)
    shared = _shared_array(f"{prefix}{count}", int(sizes.sum())) if sizes.sum() > _SMALL else None
    joined = np.concatenate(pieces, out=shared)
    return {"sizes": sizes.tobytes(), "payload": joined.tobytes() if shared is None else shared}


def decode(element: dict[str, Any]) -> list[Result]:
    """The results, whose rows are valid for as long as the element lives."""
    payload, sizes = element["payload"], np.frombuffer(element["sizes"], np.int64)
    if not isinstance(payload, bytes):
        internals.unlink_now(payload)
    head, *buffers = np.split(np.frombuffer(payload, np.uint8), np.cumsum(sizes[:-1]))
    results: list[Result] = pickle.loads(head.data, buffers=buffers)
    for _, part, _, _ in results:
        part.loose = {step: pickle.loads(batch) for step, batch in part.loose.items()}
        if part.failure and part.failure.cause:
            cause = None
            with contextlib.suppress(Exception):
                cause = pickle.loads(part.failure.cause)  # type: ignore[arg-type]
            part.failure = dataclasses.replace(part.failure, cause=cause)
    return results


def remove_segments(prefix: str, received: int) -> None:
    """Unlinks what a worker that has ended was about to send."""
    for count in range(received, received + _IN_FLIGHT):
        with contextlib.suppress(OSError, ValueError):
            memory = SharedMemory(f"{prefix}{count}")
            memory.close()
            memory.unlink()


def _pickle_loose(part: Part) -> None:
    """Apart from the rows, whose memory the parent only borrows."""
    try:
        part.loose = {step: pickling.dumps(batch) for step, batch in part.loose.items()}
    except Exception as error:
        message = (
            f"what collate returned cannot be pickled, so a worker cannot send it: {error}. Use "
            "num_threads in the place of num_workers."
        )
        part.loose, part.failure = {}, Failure(message, kind=TypeError)


def _portable(failure: Failure) -> Failure:
    """Pickles the cause apart, since it may fail either way. The message has its text."""
    cause: Any = None
    with contextlib.suppress(Exception):
        cause = failure.cause and cloudpickle.dumps(failure.cause)
    return dataclasses.replace(failure, cause=cause)


def _shared_array(name: str, size: int) -> Any:
    """None if `/dev/shm` is full, where Grain's own copy would end in a bus error."""
    try:
        memory = SharedMemory(name, create=True, size=size)
    except OSError:
        return None
    try:
        internals.reserve(memory)
    except OSError:
        memory.close()
        memory.unlink()
        return None
    return grain.multiprocessing.SharedMemoryArray.from_shared_memory(memory, (size,), np.uint8)
