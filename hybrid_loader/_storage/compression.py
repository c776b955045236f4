"""Reading a file from start to end, decompressed if it is compressed."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from hybrid_loader._core import extras
from hybrid_loader._storage.files import File

_LOCAL_BUFFER, _REMOTE_BUFFER = 2**16, 2**22


def _open_zstd(stream: Any) -> Any:
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    zstd = extras.require(module, "zstd", "A zstd file")
    return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})


_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}


def open_contents(file: File, limit: int) -> tuple[io.BufferedReader, bool]:
    """The file's contents, and whether they are compressed. Then they may take `limit` bytes."""
    size = _REMOTE_BUFFER if file.is_remote else _LOCAL_BUFFER
    stream: io.BufferedReader = io.BufferedReader(file.open(), size)
    start = stream.peek(16)
    for signature, opener in _OPENERS.items():
        if re.match(signature, start):
            contents = _Decompressed(opener(stream), file.path, limit)
            return io.BufferedReader(contents, _LOCAL_BUFFER), True
    return stream, False


class _Decompressed(io.RawIOBase):
    """Stops at the limit, and names the file in errors."""

    def __init__(self, stream: Any, path: str, limit: int) -> None:
        self._stream, self._path, self._limit = stream, path, limit

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._stream.tell()}[whence]
        self._check(position)
        return self._call(self._stream.seek, position)

    def readinto(self, buffer: Any) -> int:
        count = self._call(self._stream.readinto, memoryview(buffer)[: 2**20])
        self._check(self._stream.tell())
        return count

    def _check(self, position: int) -> None:
        if position > self._limit:
            raise ValueError(
                f"{self._path} is compressed, and so one chunk, but it holds more than the "
                f"{self._limit:,} bytes that a chunk may. Decompress it, or split it."
            )

    def _call(self, method: Callable[[Any], int], argument: Any) -> int:
        try:
            return method(argument)
        except Exception as error:  # Each library has errors of its own.
            if self._path in str(error) or isinstance(error, MemoryError):
                raise
            raise OSError(
                f"{self._path} is cut short or damaged ({error}). Copy or write it again."
            ) from None
