"""Files at a URL, through fsspec."""

import dataclasses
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
from hybrid_loader._storage.file_systems import FileSystem, Info, RangeAnswer, stamp_of
from hybrid_loader._storage.files import ByteRange, File, FolderEntry, version_of
from hybrid_loader._storage.http_files import Http
from hybrid_loader._storage.hub_files import Hub
from hybrid_loader._storage.threads import at_once
from hybrid_loader._storage.url_errors import shown

ATTEMPTS = 6
FIRST_PAUSE = 0.2
"""The most seconds before the second attempt. Each later pause is twice as long."""
PATIENCE = 20
"""No third or later attempt starts after this many seconds, since clients also retry inside."""
_SYSTEMS: dict[str, type[FileSystem]] = {
    **dict.fromkeys(["http", "https"], Http),
    **dict.fromkeys(["s3", "s3a"], file_systems.S3),
    **dict.fromkeys(["gs", "gcs"], file_systems.CloudStorage),
    "hf": Hub,
}
_SIGNING = re.compile(
    r"x-(amz|goog|oss)-.*|(awsaccesskey|ossaccesskey|googleaccess|key-pair-)id|signature|expires"
    r"|policy|(access_?|auth_?)?token|api_?key|temp_url_.*|sig|s[etpvr]|s(pr|rt|ip|s|i|k\w+)",
    re.IGNORECASE,
)
"""The query parameters with which S3, Cloud Storage, CloudFront, Azure and others sign a URL."""
_PACKAGES = {"gs": "gcsfs", "gcs": "gcsfs", "hf": "huggingface_hub"}

T = TypeVar("T")


def is_url(path: str) -> bool:
    return re.match(r"([\w+.-]+::)*[\w+.-]+://", path) is not None


class Store:
    """The file system of a URL, with retries. Its methods take paths as that system spells them.

    Stores that are given the same dict as `shared` share their listings of the Hugging Face Hub.
    They must have the same options.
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
        self._files = _SYSTEMS.get(scheme, FileSystem)(url, self._options)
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
        return RemoteFile(self.url_of(path), info["size"], stamp_of(info), path, self)

    def files_of(self, entries: Sequence[FolderEntry]) -> list["RemoteFile"]:
        """The files of a listing. Each is looked up only if the listing lacks its version."""
        if self._files.lists_versions and all(entry.version for entry in entries):
            listed = [(entry.path, *str(entry.version).split(" ", 1)) for entry in entries]
            return [RemoteFile(self.url_of(x), int(size), tag, x, self) for x, size, tag in listed]
        return [file for file in at_once(self.lookup, [x.path for x in entries]) if file]

    def entries(self, folder: str) -> list[FolderEntry]:
        listed = self._retry(folder, lambda: self._files.listing(folder))
        inside = folder.rstrip("/") + "/"
        child = r"(?!\.\.?/?$)[^/?#]+/?" if self.is_http else r"[^/]+/?"
        return [
            self._entry(x)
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

    def _fetch(self, file: "RemoteFile", start: int, stop: int) -> RangeAnswer:
        def attempt() -> RangeAnswer:
            try:
                found = self._files.fetch(file.location, start, stop, file.size, file.stamp)
            except file_systems.IgnoredRangeError:
                raise _ignores_ranges(file) from None
            except Exception as error:
                if url_errors.answer(error).status != 416:
                    raise
                found = RangeAnswer(b"", False)  # The file now ends before the range starts.
            if found.is_current is False:
                raise errors.changed(file.path)
            if len(found.data) > stop - start:
                raise _ignores_ranges(file)
            if len(found.data) < stop - start:
                if file.stamp and not found.is_current:
                    self._check_unchanged(file)
                raise ConnectionError(f"{len(found.data):,} of {stop - start:,} bytes came")
            return found

        return self._retry(file.location, attempt) if start < stop else RangeAnswer(b"", True)

    def _check_unchanged(self, file: "RemoteFile") -> None:
        now = self.lookup(file.location)
        if now is None or (now.size, now.stamp) != (file.size, file.stamp):
            raise errors.changed(file.path)

    def _entry(self, info: Info) -> FolderEntry:
        path, stamp = info["name"], stamp_of(info)
        name = (shown(path) if self.is_http else path).rstrip("/").rpartition("/")[2]
        name = urllib.parse.unquote(name) if self.is_http else name
        version = stamp and version_of(info["size"], stamp)
        return FolderEntry(name, path, info["type"] == "directory", version=version)

    def _retry(self, path: str | None, call: Callable[[], T]) -> T:
        """Calls again after a transient failure. Errors name the path, or else the URL."""
        attempts, deadline = 0, time.monotonic() + PATIENCE
        while True:
            try:
                return call()
            except (ImportError, MemoryError):
                raise
            except Exception as raised:
                error = raised
            # Raise outside `except`, or the library's error and its secrets would be the context.
            if isinstance(error, StorageError):
                error.__context__ = None
                raise error
            attempts += 1
            is_late = attempts > 1 and time.monotonic() > deadline
            if attempts == ATTEMPTS or is_late or not url_errors.is_transient(error):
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
        elif _SYSTEMS.get(scheme) is Http:
            extras.require("aiohttp", "remote", f"{what} with a URL")
        elif (package := _PACKAGES.get(scheme)) and not importlib.util.find_spec(package):
            message = f"{user} needs {package}. Run: pip install {package}"
            raise ModuleNotFoundError(message, name=package)
    return extras.require("fsspec", "remote", f"{what} with a URL")


def _ignores_ranges(file: File) -> StorageError:
    return StorageError(
        f"the server of {file.path} ignores requests for a range, and sends other bytes than were "
        "asked for. Download the file first."
    )


@dataclasses.dataclass(frozen=True)
class RemoteFile(File):
    location: str = dataclasses.field(repr=False)
    """Its path, as the store spells it."""
    store: Store = dataclasses.field(repr=False, compare=False)
    is_remote: ClassVar[bool] = True

    @property
    def address(self) -> str:
        """The parts of a query that do not sign the URL stay, since they may select the file."""
        query = urllib.parse.parse_qsl(self.location.partition("?")[2], keep_blank_values=True)
        kept = sorted(pair for pair in query if not _SIGNING.fullmatch(pair[0]))
        return ascii((urllib.parse.unquote(re.sub(r"(?<=://)[^/@]*@", "", self.path)), kept))

    def _read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        return self.store.read_ranges(self, ranges)
