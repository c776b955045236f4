"""Reading byte ranges of a file, and checking that it has not changed since it was found."""

import abc
import bisect
import contextlib
import dataclasses
import io
import os
import stat
import threading
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from hybrid_loader._storage import errors

ByteRange = tuple[int, int]
"""The start and stop of some bytes in a file."""


def version_of(size: int, stamp: str) -> str:
    """A `File.version`. A listing's must be spelt the same, or its files would seem changed."""
    return f"{size} {stamp}"


class FolderEntry(NamedTuple):
    name: str
    path: str
    is_folder: bool
    is_link: bool = False
    version: str | None = None
    """For a URL, the file's `File.version`, if the listing gives it."""


@dataclasses.dataclass(frozen=True)
class File(abc.ABC):
    """A file as it was found. It keeps no handle open, so any thread or process may read it."""

    path: str
    """The absolute path, or the URL without its password and query."""
    size: int
    stamp: str | None = dataclasses.field(repr=False)
    """Its modification time, ETag or the like. None if the storage gives nothing of that kind."""
    is_remote: ClassVar[bool] = False

    @property
    def version(self) -> str | None:
        """A text that changes with the file. It is the same on every host and under any name."""
        return self.stamp and version_of(self.size, self.stamp)

    @property
    def address(self) -> str:
        """A text that says where the file is, whatever credentials it was opened with."""
        return self.path

    def read(self, start: int, stop: int) -> bytes:
        return self.read_ranges([(start, stop)])[0]

    def read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        """Exactly those bytes. Raises `StorageError` if the file cannot be read or has changed."""
        for start, stop in ranges:
            if not 0 <= start <= stop <= self.size:
                finding = f"its {self.size:,} bytes do not include {start:,} to {stop:,}"
                raise errors.damaged(self.path, finding)
        if self.is_remote and (ahead := _local.fetched) and ahead.file == self:
            found = [ahead.get(*place) for place in ranges]
            if None not in found:
                return found
        return self._read_ranges(ranges)

    def open(self) -> "SeekableFile":
        return SeekableFile(self)

    @abc.abstractmethod
    def _read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]: ...


class FetchedRanges:
    """Some ranges of a file, all read at once. They must ascend and not overlap."""

    def __init__(self, file: File, ranges: Sequence[ByteRange]) -> None:
        self.file, self._starts = file, [start for start, _ in ranges]
        self._contents = file.read_ranges(ranges)

    def get(self, start: int, stop: int, *, copy: bool = True) -> Any:
        """Those bytes, or None unless they lie within one of the ranges."""
        if (number := bisect.bisect(self._starts, start) - 1) < 0:
            return None
        contents, first = self._contents[number], self._starts[number]
        if stop - first > len(contents):
            return None
        return (contents if copy else memoryview(contents))[start - first : stop - first]

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Within this context, the thread's reads of these ranges make no request."""
        outer, _local.fetched = _local.fetched, self
        try:
            yield
        finally:
            _local.fetched = outer


class _Local(threading.local):
    fetched: FetchedRanges | None = None


_local = _Local()


@dataclasses.dataclass(frozen=True)
class LocalFile(File):
    modified_ns: int = dataclasses.field(repr=False)
    local_version: str = dataclasses.field(repr=False)
    """A stricter `version`, with the inode and the change time, which is valid on one host only."""

    @classmethod
    def at(cls, path: str) -> "LocalFile":
        found = _stat(path)
        if not stat.S_ISREG(found.st_mode):
            raise OSError(f"{path} is a pipe or a device. Write its data to a file first.")
        version = (path, found.st_size, found.st_mtime_ns, found.st_ctime_ns, found.st_ino)
        return cls(path, found.st_size, str(found.st_mtime_ns), found.st_mtime_ns, ascii(version))

    def check_unchanged(self) -> None:
        # Don't compare `local_version`: chmod changes it, and some mounts renumber their inodes.
        now = _stat(self.path)
        if (now.st_size, now.st_mtime_ns) != (self.size, self.modified_ns):
            raise errors.changed(self.path)

    def _read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        try:
            with open(self.path, "rb", buffering=0) as file:
                descriptor = file.fileno()
                contents = [os.pread(descriptor, stop - start, start) for start, stop in ranges]
                if sum(map(len, contents)) < sum([stop - start for start, stop in ranges]):
                    pairs = zip(contents, ranges, strict=True)
                    contents = [_complete(descriptor, data, *place) for data, place in pairs]
        except EOFError:
            raise errors.changed(self.path) from None
        except OSError as error:
            raise errors.unreadable(self.path, error) from None
        self.check_unchanged()
        return contents


def _stat(path: str) -> os.stat_result:
    try:
        return os.stat(path)
    except OSError as error:
        raise errors.unreadable(path, error) from None


def _complete(descriptor: int, data: bytes, start: int, stop: int) -> bytes:
    """Reads the rest of a range, since one call gives at most 2 GiB."""
    while len(data) < stop - start:
        if not (more := os.pread(descriptor, stop - start - len(data), start + len(data))):
            raise EOFError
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
            raise errors.damaged(self._file.path, "an offset lies before its start")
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
