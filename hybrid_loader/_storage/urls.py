"""Files at a URL, through fsspec."""

import dataclasses
import hashlib
import importlib.util
import random
import re
import time
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from hybrid_loader._core import extras
from hybrid_loader._core.errors import StorageError
from hybrid_loader._storage import errors, file_systems, url_errors
from hybrid_loader._storage.file_systems import Fetched, FileSystem, stamp_of
from hybrid_loader._storage.files import ByteRange, File, FolderEntry
from hybrid_loader._storage.threads import at_once
from hybrid_loader._storage.url_errors import shown

ATTEMPTS = 6
FIRST_PAUSE = 0.2
"""The most seconds before the second attempt. Each later pause is twice as long."""
PATIENCE = 20
"""After so many seconds there is no third or later attempt. Some clients retry for long, too."""
SILENCE = 60
"""The seconds for which an HTTP server may send nothing. aiohttp's own limit, five minutes for a
whole request, is long for a server that is stuck and short for a large chunk on a slow line."""
_SYSTEMS: dict[str, type[FileSystem]] = {
    **dict.fromkeys(["http", "https"], file_systems.Http),
    **dict.fromkeys(["s3", "s3a"], file_systems.S3),
    **dict.fromkeys(["gs", "gcs"], file_systems.CloudStorage),
    "hf": file_systems.Hub,
}
_PACKAGES = {"gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub"}

T = TypeVar("T")


def is_url(path: str) -> bool:
    return re.match(r"([\w+.-]+::)*[\w+.-]+://", path) is not None


class Store:
    """The file system of a URL, with retries. Its methods take paths as that system spells them.

    Stores with the same options may get one dict as `shared`, to share their listings of the Hub.
    """

    def __init__(
        self,
        url: str,
        options: Mapping[str, Any] | None,
        what: str,
        shared: dict[str, FileSystem] | None = None,
    ) -> None:
        self._url, self._options = url, dict(options or {})
        fsspec = _require_packages(url, what)
        scheme = url.partition("://")[0]
        self.is_http = scheme in ("http", "https")
        options = _http_options(self._options, what) if self.is_http else self._options
        self._files = _SYSTEMS.get(scheme, FileSystem)(url, options)
        if shared is not None and scheme == "hf":
            self._files = shared.setdefault(scheme, self._files)

        def connect() -> tuple[str, str]:
            client, root = fsspec.url_to_fs(url, **self._files.options)
            return root, client.unstrip_protocol("\0").rpartition("\0")[0]

        self.root, self._prefix = self._retry(None, connect)

    def url_of(self, path: str) -> str:
        return shown(path if is_url(path) else self._prefix + path)

    def lookup(self, path: str, *, fresh: bool = True) -> "RemoteFile | None":
        """The file, or None for a folder. Unless `fresh`, an earlier listing may answer."""
        info = self._retry(path, lambda: self._files.info(path, fresh))
        if info["type"] == "directory":
            return None
        if info["size"] is None:
            raise StorageError(
                f"the server does not give the size of {self.url_of(path)}, so it cannot be read "
                "by ranges. Download it first."
            )
        return self._file(path, info["size"], stamp_of(info))

    def files_of(self, entries: Sequence[FolderEntry]) -> list["RemoteFile"]:
        """The files of a listing. They are looked up only if the listing told too little."""
        if self._files.lists_versions and all(entry.stamp for entry in entries):
            told = [(entry.path, *str(entry.stamp).split(" ", 1)) for entry in entries]
            return [self._file(path, int(size), stamp) for path, size, stamp in told]
        return [file for file in at_once(self.lookup, [x.path for x in entries]) if file]

    def entries(self, folder: str) -> list[FolderEntry]:
        listed = self._retry(folder, lambda: self._files.listing(folder))
        inside = folder.rstrip("/") + "/"
        child = r"(?!\.\.?/?$)[^/?#]+/?" if self.is_http else r"[^/]+/?"
        return [
            FolderEntry(
                self._name(x["name"]), x["name"], x["type"] == "directory", stamp=_listed_stamp(x)
            )
            for x in listed
            if x["name"].startswith(inside) or not folder
            if re.fullmatch(child, x["name"].removeprefix(inside))
        ]

    def request(self, path: str, call: Callable[[Any], T]) -> T:
        """`call(file system)`, with retries. `path` is for errors."""
        return self._retry(path, lambda: call(self._files.client))

    def read_ranges(self, file: "RemoteFile", ranges: Sequence[ByteRange]) -> list[bytes]:
        """Fetches them side by side. Raises if they are not of this version of the file."""
        fetched = at_once(lambda place: self._fetch(file, *place), ranges)
        if not all(x.is_current for x in fetched):
            self._check_unchanged(file)
        return [x.data for x in fetched]

    def _fetch(self, file: "RemoteFile", start: int, stop: int) -> Fetched:
        def attempt() -> Fetched:
            try:
                found = self._files.fetch(file.location, start, stop, file.size, file.stamp)
            except file_systems.IgnoredRangeError:
                raise _ignores_ranges(file) from None
            except Exception as error:
                if url_errors.answer(error).status != 416:
                    raise
                found = Fetched(b"", False)  # The file now ends before the range starts.
            if found.is_current is False:
                raise errors.changed(file.path)
            if len(found.data) > stop - start:
                raise _ignores_ranges(file)
            if len(found.data) < stop - start:
                if file.stamp and not found.is_current:
                    self._check_unchanged(file)
                raise ConnectionError(f"{len(found.data):,} of {stop - start:,} bytes came")
            return found

        return self._retry(file.location, attempt) if start < stop else Fetched(b"", True)

    def _check_unchanged(self, file: "RemoteFile") -> None:
        now = self.lookup(file.location)
        if now is None or (now.size, now.stamp) != (file.size, file.stamp):
            raise errors.changed(file.path)

    def _file(self, path: str, size: int, stamp: str | None) -> "RemoteFile":
        identity = ascii((self._url, self._options, path, size, stamp))
        version = stamp and hashlib.sha256(identity.encode()).hexdigest()
        return RemoteFile(self.url_of(path), size, version, stamp, path, self)

    def _name(self, path: str) -> str:
        name = (shown(path) if self.is_http else path).rstrip("/").rpartition("/")[2]
        return urllib.parse.unquote(name) if self.is_http else name

    def _retry(self, path: str | None, call: Callable[[], T]) -> T:
        """Calls again after a failure that may pass. Errors name the path, or else the URL."""
        attempts, deadline = 0, time.monotonic() + PATIENCE
        while True:
            try:
                return call()
            except (ImportError, MemoryError):
                raise
            except Exception as raised:
                error = raised
            # Errors are raised out here, so that the library's is not attached with its secrets.
            if isinstance(error, StorageError):
                error.__context__ = None
                raise error
            attempts += 1
            is_late = attempts > 1 and time.monotonic() > deadline
            if attempts == ATTEMPTS or is_late or not url_errors.may_pass(error):
                url = shown(self._url) if path is None else self.url_of(path)
                secrets = url_errors.secrets_in(self._url, self._options)
                raise url_errors.failure(url, error, attempts, secrets)
            time.sleep(FIRST_PAUSE * 2 ** (attempts - 1) * random.SystemRandom().uniform(0.5, 1))


def _require_packages(url: str, what: str) -> Any:
    """Returns fsspec. A URL such as "simplecache::s3://..." names several file systems."""
    for scheme in re.findall(r"(?:^|::)([\w+.-]+)://", url):
        user = f"{what} with a URL that starts with {scheme}://"
        if _SYSTEMS.get(scheme) is file_systems.S3:
            extras.require("s3fs", "s3", user)
        elif (package := _PACKAGES.get(scheme)) and not importlib.util.find_spec(package):
            message = f"{user} needs {package}. Run: pip install {package}"
            raise ModuleNotFoundError(message, name=package)
    return extras.require("fsspec", "remote", f"{what} with a URL")


def _http_options(options: Mapping[str, Any], what: str) -> dict[str, Any]:
    aiohttp = extras.require("aiohttp", "remote", f"{what} with a URL")
    timeout = aiohttp.ClientTimeout(sock_connect=SILENCE, sock_read=SILENCE)
    client = {"timeout": timeout, **options.get("client_kwargs", {})}
    # A server that compresses its answers counts ranges in the compressed bytes.
    headers = {"Accept-Encoding": "identity", **options.get("headers", {})}
    return {**options, "headers": headers, "client_kwargs": client}


def _listed_stamp(info: Mapping[str, Any]) -> str | None:
    stamp = stamp_of(info)
    return stamp and f"{info['size']} {stamp}"


def _ignores_ranges(file: File) -> StorageError:
    return StorageError(
        f"the server of {file.path} ignores requests for a range, and sends other bytes than were "
        "asked for. Download the file first."
    )


@dataclasses.dataclass(frozen=True)
class RemoteFile(File):
    stamp: str | None = dataclasses.field(repr=False)
    """What the storage says of the file's version, such as its ETag."""
    location: str = dataclasses.field(repr=False)
    """Its path, as the store spells it."""
    store: Store = dataclasses.field(repr=False, compare=False)
    is_remote: ClassVar[bool] = True

    def _read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        return self.store.read_ranges(self, ranges)
