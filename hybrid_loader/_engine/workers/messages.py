"""What the main process and a worker send each other."""

import contextlib
import dataclasses
import itertools
import os
import pickle
from multiprocessing.shared_memory import SharedMemory
from typing import Any, NamedTuple

import cloudpickle
import grain
import numpy as np

from hybrid_loader._core import internals
from hybrid_loader._core.buffers import POOLED_BYTES, Buffers
from hybrid_loader._core.failures import Failure
from hybrid_loader._engine.results import Result
from hybrid_loader._engine.stats import Cost
from hybrid_loader._engine.tasks import Assignment, Stop
from hybrid_loader._engine.workers.shared_pickles import Pickled
from hybrid_loader._sources import pickling

_PIPE_BYTES = 2048
"""Messages up to this many bytes go through Grain's pipe, in one atomic write."""
_IN_FLIGHT = 8
"""An upper bound on the segments that a worker has created and its parent not yet received."""


class WorkerConfig(NamedTuple):
    """The first message to a worker, which replies with None or with why it cannot start."""

    user_code: Pickled
    """The source and the host transforms."""
    plan: Pickled
    threads: int
    jax_config: dict[str, Any]


class Command(NamedTuple):
    """Starts the job with this number or, without an assignment, cancels it."""

    number: int
    assignment: bytes | None = None


class Report(NamedTuple):
    """What a job has read since its last report."""

    number: int
    result: Result | None
    cost: Cost
    is_done: bool
    stop: Stop | None


class Message:
    """One element of a worker's Grain dataset: some reports in one segment of shared memory.

    It is not a pytree, because Grain would then use a segment and two file descriptors for each
    leaf.
    """

    def __init__(self, reports: list[Report], segment_name: str) -> None:
        buffers: list[pickle.PickleBuffer] = []
        head = pickle.dumps(list(map(_portable, reports)), 5, buffer_callback=buffers.append)
        pieces = [memoryview(head), *(buffer.raw() for buffer in buffers)]
        edges = np.cumsum([0, *map(len, pieces)]).tolist()
        self._places, size = list(itertools.starmap(slice, itertools.pairwise(edges))), edges[-1]
        shared = _shared_array(segment_name, size, pieces) if size > _PIPE_BYTES else None
        self._data = np.frombuffer(b"".join(pieces), np.uint8) if shared is None else shared

    def open(self, buffers: Buffers) -> list[Report]:
        """Copies the reports out, since a segment holds two file descriptors while it is in use."""
        if isinstance(self._data, grain.multiprocessing.SharedMemoryArray):
            self._data.shm.unlink()
        # Each leaf gets its own memory, so that keeping the labels does not keep the images alive.
        head, *arrays = (_copy(np.asarray(self._data)[x], buffers) for x in self._places)
        return list(map(_restored, pickle.loads(head, buffers=arrays)))


def pickle_assignment(assignment: Assignment) -> bytes:
    try:
        return (pickle.dumps if assignment.elements is None else pickling.dumps)(assignment)
    except Exception as error:
        raise TypeError(
            "an element of the stream cannot be pickled, so it cannot be sent to workers: "
            f"{error}. Use num_threads instead of num_workers."
        ) from error


def remove_segments(prefix: str, received: int) -> None:
    """Unlinks the segments that a worker created but did not deliver before it ended."""
    for count in range(received, received + _IN_FLIGHT):
        with contextlib.suppress(OSError):
            try:
                memory = SharedMemory(f"{prefix}{count}")
            except ValueError:  # The worker died before it gave the segment a size.
                os.unlink(f"/dev/shm/{prefix}{count}")
                continue
            memory.close()
            memory.unlink()


def _copy(data: np.ndarray, buffers: Buffers) -> memoryview:
    # A large size is rounded up, so that the next message can use the same memory.
    size = len(data) if len(data) <= POOLED_BYTES else 2 ** (len(data) - 1).bit_length()
    copy = buffers.empty((size,), data.dtype)[: len(data)]
    copy[:] = data
    return copy.data


def _portable(report: Report) -> Report:
    """Pickles each of the user's objects separately, since any may fail to pickle or unpickle."""
    if (result := report.result) is not None:
        loose: list[bytes] = []
        try:
            loose.extend(map(pickling.dumps, result.loose))
        except Exception as error:
            message = (
                f"what collate returned cannot be pickled, so a worker cannot send it: {error}. "
                "Use num_threads instead of num_workers."
            )
            result = result.cut(result.steps.start, result.steps.start + len(loose))
            report = report._replace(is_done=True, stop=Stop(Failure(message, kind=TypeError)))
        skipped = [(step, dataclasses.replace(x, cause=None)) for step, x in result.skipped]
        result = result._replace(loose=loose, skipped=skipped) if result.steps else None
    return report._replace(result=result, stop=_convert_cause(report.stop, cloudpickle.dumps))


def _restored(report: Report) -> Report:
    result = report.result
    if result is not None and result.loose:
        result = result._replace(loose=list(map(pickle.loads, result.loose)))
    return report._replace(result=result, stop=_convert_cause(report.stop, pickle.loads))


def _convert_cause(stop: Stop | None, convert: Any) -> Stop | None:
    """Pickles or unpickles a failure's cause, or drops it. The message still has its text."""
    if not (stop and stop.failure and stop.failure.cause is not None):
        return stop
    cause = None
    with contextlib.suppress(Exception):
        cause = convert(stop.failure.cause)
    return stop._replace(failure=dataclasses.replace(stop.failure, cause=cause))


def _shared_array(name: str, size: int, pieces: list[memoryview]) -> Any:
    """The pieces as one array in shared memory, or None if `/dev/shm` is full.

    Leaving the copy to Grain would crash with a bus error in that case.
    """
    try:
        memory = SharedMemory(name, create=True, size=size)
    except OSError:
        return None
    try:
        internals.write_segment(memory, pieces)
    except OSError:
        memory.close()
        memory.unlink()
        return None
    return grain.multiprocessing.SharedMemoryArray.from_shared_memory(memory, (size,), np.uint8)
