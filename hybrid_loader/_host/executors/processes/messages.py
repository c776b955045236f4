"""A part on its way from a worker, as one element of a Grain dataset."""

import contextlib
import dataclasses
import pickle
import sys
from multiprocessing.shared_memory import SharedMemory
from typing import Any, cast

import cloudpickle
import grain
import numpy as np

from hybrid_loader._host.errors import Failure
from hybrid_loader._host.reading.task import Part

_SMALL = 2048
"""Goes through Grain's pipe in one atomic write. The pipe is faster for somewhat larger parts
too, but a worker that dies halfway through a message would leave the reader stuck."""
_COPIED = 2**18
"""To copy this much out is quicker than to have Grain's threads unmap it later."""


@dataclasses.dataclass
class Envelope:
    """One payload, and so one segment of shared memory, not one for each leaf.

    Grain takes it for a leaf and leaves the segment to us. Its own cleanup waits for
    the garbage collector, and would keep the last segment past `close`.
    """

    number: int
    sizes: list[int]
    payload: bytes | grain.multiprocessing.SharedMemoryArrayMetadata


def seal(number: int, part: Part) -> Envelope:
    """The part of job `number`, in a form that cannot fail to be pickled."""
    if part.failure:
        part.failure = part.failure[0], _portable(part.failure[1])
    part.skipped = [(slot, dataclasses.replace(x, cause=None)) for slot, x in part.skipped]
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(part, protocol=5, buffer_callback=buffers.append)
    pieces = [memoryview(head), *(buffer.raw() for buffer in buffers)]
    sizes = [piece.nbytes for piece in pieces]
    shared = _share(pieces, sum(sizes)) if sum(sizes) > _SMALL else None
    return Envelope(number, sizes, shared or b"".join(pieces))


def unseal(envelope: Envelope) -> tuple[int, Part]:
    """The job's number and its part, whose arrays are borrowed from the envelope."""
    payload, sizes = envelope.payload, envelope.sizes
    if not isinstance(payload, bytes):
        payload = _collect(payload, sum(sizes))
    head, *buffers = np.split(np.frombuffer(payload, np.uint8), np.cumsum(sizes[:-1]))
    part = pickle.loads(head.data, buffers=buffers)
    if part.failure and part.failure[1].cause:
        slot, failure = part.failure
        cause = None
        with contextlib.suppress(Exception):
            cause = pickle.loads(failure.cause)
        part.failure = slot, dataclasses.replace(failure, cause=cause)
    return envelope.number, part


def _portable(failure: Failure) -> Failure:
    """Pickles the cause apart, since it may fail either way. The message has its text."""
    cause: Any = None
    with contextlib.suppress(Exception):
        cause = failure.cause and cloudpickle.dumps(failure.cause)
    return dataclasses.replace(failure, cause=cause)


def _share(pieces: list[memoryview], size: int) -> Any:
    """The name of a segment that holds the pieces, or None if there is no room for it."""
    try:
        array = grain.multiprocessing.SharedMemoryArray((size,), np.uint8)
    except OSError:
        return None
    if sys.platform != "linux":
        np.concatenate([np.frombuffer(piece, np.uint8) for piece in pieces], out=array)
        return array.metadata
    # Through the mapping, each page would fault, and a full `/dev/shm` be a bus error.
    try:
        with open(f"/dev/shm/{array.metadata.name}", "r+b") as file:
            file.writelines(pieces)
    except OSError:
        array.unlink_on_del()
        return None
    return array.metadata


def _collect(segment: Any, size: int) -> Any:
    """The bytes of a segment, which it unlinks."""
    if size > _COPIED:
        array = grain.multiprocessing.SharedMemoryArray.from_metadata(segment)
        segment.close_and_unlink_shm()  # The mapping stays until the arrays are dropped.
        return array
    with contextlib.closing(SharedMemory(segment.name)) as memory:
        memory.unlink()
        return bytes(cast(memoryview, memory.buf)[:size])
