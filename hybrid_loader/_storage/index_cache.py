"""Storing a file's index, in the user's own cache or in a folder that hosts share.

An entry holds some tables, a JSON summary, the summary's length and its checksum. Any process may
replace or delete it at any time, so every read is checked, and gives None if it is not right.
"""

import contextlib
import hashlib
import json
import os
import re
import struct
import urllib.parse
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
"""The summary of a file of up to about 4 GB lies within so many bytes of its entry's end."""
_SIGNING = re.compile(
    r"x-(amz|goog|oss)-.*|(awsaccesskey|ossaccesskey|googleaccess|key-pair-)id|signature|expires"
    r"|policy|(access_?|auth_?)?token|api_?key|temp_url_.*|sig|s[etpvr]|s(pr|rt|ip|s|i|k\w+)",
    re.IGNORECASE,
)
"""The query parameters with which S3, Cloud Storage, CloudFront, Azure and others sign a URL."""
_SAME_STORAGE = {"s3a": "s3", "gcs": "gs", "https": "http", "az": "abfs", "abfss": "abfs"}


def files_and_folder(
    paths: list[str],
    index_dir: str | os.PathLike[str] | None,
    storage_options: Mapping[str, Any] | None,
    what: str,
) -> tuple[list[File], Folder | None]:
    """The data's files, and the folder for `index_dir=`, which may lie among them.

    The folder gets the options too, unless they are meant for other storage.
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
    """Its kind, and for HTTP its server, so that no other server is sent the user's headers."""
    scheme, _, rest = url.partition("://")
    kind = _SAME_STORAGE.get(scheme, scheme)
    return kind, rest.partition("/")[0] if kind == "http" else ""


def own_folder() -> Folder:
    home = os.environ.get("XDG_CACHE_HOME", "")
    home = home if os.path.isabs(home) else os.path.expanduser("~/.cache")
    return LocalFolder(os.path.join(home, "hybrid-loader"))


def portable_version(file: File) -> str | None:
    """What changes with a file and is the same on every host, or None if the storage cannot tell.

    It is the size, with a local file's modification time or a URL's ETag or the like. It does not
    depend on the file's name, on credentials or on how the file was found.
    """
    if isinstance(file, urls.RemoteFile):
        return file.stamp and f"{file.size} {file.stamp}"
    assert isinstance(file, LocalFile)
    return f"{file.size} {file.modified_ns}"


def address_of(file: File) -> str:
    """The path or URL without credentials. The rest of a query stays, since it may pick a file."""
    if not isinstance(file, urls.RemoteFile):
        return file.path
    query = urllib.parse.parse_qsl(file.location.partition("?")[2], keep_blank_values=True)
    kept = sorted(pair for pair in query if not _SIGNING.fullmatch(pair[0]))
    return ascii((urllib.parse.unquote(re.sub(r"(?<=://)[^/@]*@", "", file.path)), kept))


class CacheEntry:
    """The place for one file's index. `kind` names the format and its version.

    A shared folder that fails raises `StorageError`. The user's own cache is done without.
    """

    def __init__(self, file: File, kind: str, shared: Folder | None) -> None:
        self._shared = shared
        # On one host, a local file's inode and change time tell of a change too.
        self._version = portable_version(file) if shared or file.is_remote else file.version
        # Hosts may have different versions of a file at one path, so a shared folder keeps each.
        key = kind, address_of(file), self._version if shared else None
        self.name = hashlib.sha256(ascii(key).encode()).hexdigest() + _SUFFIX
        self.can_be_stored = self._version is not None
        """False if nothing would show that the index had gone stale."""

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
        """Returns whether it was stored."""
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
