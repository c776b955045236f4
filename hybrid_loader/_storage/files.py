"""A file as it was when it was found, and reading ranges of it."""

import abc
import dataclasses
import io
import os
import stat
from collections.abc import Sequence
from typing import Any, ClassVar

ByteRange = tuple[int, int]
"""The start and stop of some bytes."""


@dataclasses.dataclass(frozen=True)
class File(abc.ABC):
    """It holds nothing open, so any thread or process may read it."""

    path: str
    """The absolute path, or the URL without its password and query."""
    size: int
    version: str | None = dataclasses.field(repr=False)
    """Differs for another file, and once this one changes. None if storage cannot tell."""
    is_remote: ClassVar[bool] = False

    def read(self, start: int, stop: int) -> bytes:
        return self.read_ranges([(start, stop)])[0]

    def read_ranges(self, spans: Sequence[ByteRange]) -> list[bytes]:
        """Exactly those bytes of the file that was found, or an OSError that names it."""
        for start, stop in spans:
            if not 0 <= start <= stop <= self.size:
                raise OSError(
                    f"{self.path} is cut short or damaged: its {self.size:,} bytes do not "
                    f"include {start:,} to {stop:,}. Copy or write it again."
                )
        return self._read_ranges(spans)

    def open(self) -> "SeekableFile":
        return SeekableFile(self)

    @abc.abstractmethod
    def _read_ranges(self, spans: Sequence[ByteRange]) -> list[bytes]: ...

    def changed_error(self) -> OSError:
        return OSError(
            f"{self.path} has changed since its source was made. Restore it, or make the source "
            "again."
        )


@dataclasses.dataclass(frozen=True)
class LocalFile(File):
    modified_ns: int = dataclasses.field(repr=False)

    @classmethod
    def at(cls, path: str) -> "LocalFile":
        found = os.stat(path)
        if not stat.S_ISREG(found.st_mode):
            raise OSError(f"{path} is a pipe or a device. Write its data to a file first.")
        version = (path, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)
        return cls(path, found.st_size, ascii(version), found.st_mtime_ns)

    def _read_ranges(self, spans: Sequence[ByteRange]) -> list[bytes]:
        with open(self.path, "rb", buffering=0) as file:
            descriptor = file.fileno()
            parts = [os.pread(descriptor, stop - start, start) for start, stop in spans]
            is_whole = sum(map(len, parts)) == sum(stop - start for start, stop in spans)
            if not is_whole:  # One call gives at most 2 GiB.
                parts = [
                    self._finish(descriptor, x, *span) for x, span in zip(parts, spans, strict=True)
                ]
            now = os.fstat(descriptor)
        # Not the whole version: chmod alters that, and some mounts renumber their inodes.
        if (now.st_size, now.st_mtime_ns) != (self.size, self.modified_ns):
            raise self.changed_error()
        return parts

    def _finish(self, descriptor: int, data: bytes, start: int, stop: int) -> bytes:
        while len(data) < stop - start:
            if not (more := os.pread(descriptor, stop - start - len(data), start + len(data))):
                raise self.changed_error()
            data += more
        return data


class SeekableFile(io.RawIOBase):
    """A seekable binary file that reads no more than it is asked for."""

    def __init__(self, file: File) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._file.size)[whence]
        if position < 0:
            raise OSError(f"{self._file.path} is cut short or damaged. Copy or write it again.")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        start, end = self._position, self._file.size
        stop = end if size is None or size < 0 else min(start + size, end)
        if stop <= start:
            return b""
        data = self._file.read(start, stop)
        self._position = stop
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)
