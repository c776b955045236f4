"""Storing a file's index, in the user's own cache or in a folder that hosts share.

An entry holds some tables, a JSON summary, the summary's length and its checksum. Any process may
replace or delete it at any time, so every read is checked, and gives None if it is not right.
"""

import contextlib
import hashlib
import json
import os
import struct
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from hybrid_loader._core.errors import StorageError
from hybrid_loader._storage import urls
from hybrid_loader._storage.files import File, LocalFile
from hybrid_loader._storage.folders import Folder, LocalFolder, folder_at
from hybrid_loader._storage.paths import find

_SUFFIX = ".hl-index"
_TAIL = struct.Struct("<Q32s")
_FIRST_READ = 2**16
"""One read of this many last bytes gets the whole summary of a file of up to about 4 GB."""
_SAME_STORAGE = {"s3a": "s3", "gcs": "gs", "https": "http", "az": "abfs", "abfss": "abfs"}


def files_and_folder(
    paths: list[str],
    index_dir: str | os.PathLike[str] | None,
    storage_options: Mapping[str, Any] | None,
    what: str,
) -> tuple[list[File], Folder | None]:
    """The data's files, and the folder for `index_dir=`, which may lie among them.

    The folder gets `storage_options` too, unless the files are at URLs of another kind.
    """
    if not isinstance(index_dir, str | os.PathLike | None):
        raise TypeError(f"index_dir must be a folder or a URL, but is {index_dir!r}.")
    found = find(paths, storage_options, what=what)
    files = [file for file in found if not file.path.endswith(_SUFFIX)] or found
    if index_dir is None:
        return files, None
    others = {_storage_of(path) for path in paths if urls.is_url(path)}
    are_meant = not others or _storage_of(os.fspath(index_dir)) in others
    return files, folder_at(index_dir, storage_options if are_meant else None, what=what)


def _storage_of(url: str) -> tuple[str, str]:
    """The kind of storage, and for HTTP the server, since no other may get the user's headers."""
    scheme, _, rest = url.partition("://")
    kind = _SAME_STORAGE.get(scheme, scheme)
    return kind, rest.partition("/")[0] if kind == "http" else ""


def own_folder() -> Folder:
    home = os.environ.get("XDG_CACHE_HOME", "")
    home = home if os.path.isabs(home) else os.path.expanduser("~/.cache")
    return LocalFolder(os.path.join(home, "hybrid-loader"))


class CacheEntry:
    """The place for one file's index. `kind` names the format and its version.

    If a shared folder fails, its methods raise `StorageError`. If the user's own cache fails, they
    act as if it were empty.
    """

    def __init__(self, file: File, kind: str, shared: Folder | None) -> None:
        self._shared = shared
        self._version = file.version
        if isinstance(file, LocalFile) and not shared:
            self._version = file.local_version
        # Hosts may have different versions of a file at one path, so a shared folder keeps each.
        key = kind, file.address, self._version if shared else None
        self.name = hashlib.sha256(ascii(key).encode()).hexdigest() + _SUFFIX
        self.can_be_stored = self._version is not None
        """False if the file has no version, since a stale index could then not be recognised."""

    def summary(self) -> Any:
        """The summary for this very version of the file, or None. A useless entry is deleted."""
        if not self.can_be_stored or (end := self._read(-_FIRST_READ, None)) is None:
            return None
        if len(end) >= _TAIL.size:
            size, checksum = _TAIL.unpack(end[-_TAIL.size :])
            size = min(size + _TAIL.size, 2**32)
            if size > len(end) == _FIRST_READ:
                end = self._read(-size, None) or b""
            if self._checksum(text := end[-size : -_TAIL.size]) == checksum:
                return json.loads(text)
        self.delete()
        return None

    def table(self, start: int, stop: int, checksum: int) -> bytes | None:
        """Those bytes of the tables, if they have this CRC-32."""
        table = self._read(start, stop) if self.can_be_stored else None
        is_right = table and len(table) == stop - start and zlib.crc32(table) == checksum
        return table if is_right else None

    def store(self, tables: Sequence[bytes], summary: Any) -> bool:
        """Stores the entry, and returns whether that was possible."""
        if self.can_be_stored:
            text = json.dumps(summary).encode()
            data = b"".join([*tables, text, _TAIL.pack(len(text), self._checksum(text))])
            with self._own_failures_ignored():
                self._folder.write(self.name, data, durable=False)
                return True
        return False

    def delete(self) -> None:
        with self._own_failures_ignored():
            self._folder.delete(self.name)

    @property
    def _folder(self) -> Folder:
        return self._shared or own_folder()

    def _own_failures_ignored(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._shared else contextlib.suppress(StorageError)

    def _read(self, start: int, stop: int | None) -> bytes | None:
        with self._own_failures_ignored():
            return self._folder.read(self.name, start, stop)
        return None

    def _checksum(self, text: bytes) -> bytes:
        return hashlib.sha256(f"{self.name}{self._version}".encode() + text).digest()
