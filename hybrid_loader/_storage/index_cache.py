"""Keeping a file's index on disk, in the user's cache folder.

An entry is some tables, a JSON summary, the summary's length and its checksum. Any process may
replace or delete it at any time, so every read is checked, and gives None if it is not right.
"""

import contextlib
import hashlib
import json
import os
import struct
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hybrid_loader._storage.files import File

_TAIL = struct.Struct("<Q32s")


class CacheEntry:
    """The place for one file's index. `kind` names the format and its version."""

    def __init__(self, file: File, kind: str) -> None:
        self._version = file.version
        self._name = hashlib.sha256(ascii((kind, file.path)).encode()).hexdigest()

    def summary(self) -> Any:
        """The summary that was stored for this very version of the file, or None."""
        with contextlib.suppress(OSError, struct.error), open(self._path, "rb") as entry:
            end = entry.seek(-_TAIL.size, os.SEEK_END)
            size, checksum = _TAIL.unpack(entry.read())
            entry.seek(max(0, end - size))
            text = entry.read(min(size, end))
            if self._version and self._checksum(text) == checksum:
                return json.loads(text)
        return None

    def table(self, start: int, stop: int, checksum: int) -> bytes | None:
        """Those bytes of the tables, if they have this CRC-32."""
        with contextlib.suppress(OSError), open(self._path, "rb") as entry:
            entry.seek(start)
            table = entry.read(stop - start)
            if len(table) == stop - start and zlib.crc32(table) == checksum:
                return table
        return None

    def store(self, tables: Sequence[bytes], summary: Any) -> bool:
        """Returns False if it cannot be written, or nothing would show that it had gone stale."""
        if self._version is None:
            return False
        path, text = self._path, json.dumps(summary).encode()
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                with open(draft := Path(folder, "index"), "wb") as entry:
                    entry.writelines([*tables, text, _TAIL.pack(len(text), self._checksum(text))])
                draft.replace(path)
            return True
        return False

    @property
    def _path(self) -> Path:
        home = os.environ.get("XDG_CACHE_HOME", "")
        home = home if os.path.isabs(home) else os.path.expanduser("~/.cache")
        return Path(home, "hybrid-loader", self._name)

    def _checksum(self, text: bytes) -> bytes:
        return hashlib.sha256(f"{self._name}{self._version}".encode() + text).digest()
