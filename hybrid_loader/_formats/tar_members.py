"""Listing the members of a tar file, and refusing one that is cut short or damaged."""

import dataclasses
import tarfile
from collections.abc import Iterator
from io import BufferedReader

_HEADER_LIMIT = 2**24
"""The most bytes of one member's long name or extended attributes."""
_END_MARKER = 2 * tarfile.BLOCKSIZE

Member = tuple[tarfile.TarInfo, bytes]
"""A member and its header."""


def archives(path: str, file: BufferedReader) -> Iterator[Iterator[Member]]:
    """The members of each archive in the file. There are several if they were joined with `cat`."""
    if not file.peek(1):
        raise ValueError(f"{path} is empty, which no tar file is. Copy or write it again.")
    while file.peek(1):
        yield _members(path, file)


def _members(path: str, file: BufferedReader) -> Iterator[Member]:
    start, headers = file.tell(), _Headers(file)
    name = None
    try:
        with tarfile.TarFile(fileobj=headers, encoding="utf-8") as tar:  # type: ignore[arg-type]
            while member := tar.next():
                if member.size < 0:
                    raise tarfile.ReadError("a negative size")
                name = member.name
                yield member, headers.last_read
            # tarfile takes a missing or damaged header for the end.
            file.seek(tar.offset)
        _pass_end(file, start)
    except (tarfile.TarError, OverflowError, RecursionError) as error:
        if name is None and not start:
            raise ValueError(
                f"{path} is not a tar file ({error}). Leave it out of the paths, as with a glob "
                "such as '*.tar'."
            ) from None
        where = f"at byte {start:,}" if name is None else f"in or after member {name!r}"
        raise ValueError(
            f"{path} is cut short or damaged, {where} ({error}). Copy or write it again, and "
            "close the writer."
        ) from None


def _pass_end(file: BufferedReader, start: int) -> None:
    """Reads the zeros that end the archive which began at `start`."""
    zeros = 0
    while (ahead := file.peek(1)) and not ahead[0]:
        zeros += len(file.read(len(ahead) - len(ahead.lstrip(b"\0"))))
    if not ahead:
        if zeros < tarfile.BLOCKSIZE:
            raise tarfile.ReadError("no end marker")
        return
    # A writer leaves one of two lengths of zeros. Any other is a hole, where samples were lost.
    padding = -(file.tell() - zeros + _END_MARKER - start) % tarfile.RECORDSIZE
    if zeros not in (_END_MARKER, _END_MARKER + padding):
        raise tarfile.ReadError("a bad header, or data after the end marker")


@dataclasses.dataclass
class _Headers:
    """Wraps the file for tarfile, which would otherwise allocate whatever size a header claims."""

    file: BufferedReader
    last_read: bytes = b""
    """Once tarfile has given a member, this is its header."""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _HEADER_LIMIT:
            raise tarfile.ReadError(f"a header of {size:,} bytes")
        self.last_read = self.file.read(size)
        return self.last_read

    def seek(self, position: int) -> int:
        return self.file.seek(position)

    def tell(self) -> int:
        return self.file.tell()
