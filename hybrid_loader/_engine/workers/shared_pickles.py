"""Sending the source and transforms to workers, without a copy of the data for each."""

import contextlib
import mmap
import pickle
import tempfile
from typing import Any, NamedTuple

from hybrid_loader._sources import pickling

_ALIGNMENT = 64


class Pickled(NamedTuple):
    """The offset and size in the shared file of a pickle, and then of each of its buffers."""

    places: list[tuple[int, int]]


class SharedPickles:
    """Stores pickles in one file that each worker maps. It has no name, so no crash can leak it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115

    def add(self, value: Any, what: str) -> Pickled:
        buffers: list[pickle.PickleBuffer] = []
        try:
            head = pickling.dumps(value, buffers.append)
        except Exception as error:
            raise TypeError(
                f"{what} cannot be pickled, so it cannot be sent to workers: {error}. Open "
                "files and locks on first use, or read on threads, with num_workers=0."
            ) from error
        places = []
        try:
            for data in memoryview(head), *(buffer.raw() for buffer in buffers):
                self._file.write(bytes(-self._file.tell() % _ALIGNMENT))
                places.append((self._file.tell(), data.nbytes))
                self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise OSError(
                error.errno,
                f"workers share the source's arrays through a file in {tempfile.gettempdir()}, "
                f"which cannot be written: {error.strerror}. Point TMPDIR at a disk with room, "
                "pass a memmap, or read on threads, with num_workers=0.",
            ) from None
        return Pickled(places)

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Closing retries a write that has failed.
            self._file.close()


def load(descriptor: int, pickled: Pickled) -> Any:
    """Unpickles a value. Its arrays are copy-on-write views of the file that all workers map."""
    view = memoryview(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY))
    head, *buffers = (view[start : start + size] for start, size in pickled.places)
    return pickle.loads(head, buffers=buffers)
