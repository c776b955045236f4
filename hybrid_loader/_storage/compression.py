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

from hybrid_loader._core import extras, limits
from hybrid_loader._core.errors import StorageError
from hybrid_loader._storage import errors
from hybrid_loader._storage.files import File

_LOCAL_BUFFER, _REMOTE_BUFFER = 2**16, 2**22


def _open_zstd(stored: Any) -> Any:
    module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    zstd = extras.require(module, "zstd", "A zstd file")
    return zstd.open(stored, options={zstd.DecompressionParameter.window_log_max: 31})


# fsspec and pyarrow choose by a file's name, where we go by its first bytes. Both also refuse
# what `zstd --long=31` wrote, and pyarrow has no xz.
_OPENERS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _open_zstd,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
}


def open_contents(file: File) -> tuple[io.BufferedReader, bool]:
    """The file's decompressed contents, and whether the file is compressed."""
    size = _REMOTE_BUFFER if file.is_remote else _LOCAL_BUFFER
    stored: io.BufferedReader = io.BufferedReader(file.open(), size)
    start = stored.peek(16)
    for signature, opener in _OPENERS.items():
        if re.match(signature, start):
            contents = _Decompressed(opener(stored), file.path)
            return io.BufferedReader(contents, _LOCAL_BUFFER), True
    return stored, False


class _Decompressed(io.RawIOBase):
    """A decompressor that stops at the limit of a chunk, and names its file in errors."""

    def __init__(self, decompressor: Any, path: str) -> None:
        self._decompressor, self._path = decompressor, path

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._decompressor.tell()}[whence]
        self._check(position)
        return self._call(self._decompressor.seek, position)

    def readinto(self, buffer: Any) -> int:
        count = self._call(self._decompressor.readinto, memoryview(buffer)[: 2**20])
        self._check(self._decompressor.tell())
        return count

    def _check(self, position: int) -> None:
        if position > limits.CHUNK_LIMIT:
            raise ValueError(
                f"{self._path} is compressed, and so one chunk, but it holds more than the "
                f"{limits.CHUNK_LIMIT:,} bytes that a chunk may. Decompress it, or split it."
            )

    def _call(self, method: Callable[[Any], int], argument: Any) -> int:
        try:
            return method(argument)
        except (StorageError, MemoryError):
            raise
        except Exception as error:  # Each library has errors of its own.
            raise errors.damaged(self._path, error) from None
