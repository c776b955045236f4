"""Files at a URL, through fsspec."""

import collections
import dataclasses
import hashlib
import random
import re
import time
import urllib.parse
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from hybrid_loader._core import daemons, extras
from hybrid_loader._core.errors import StorageError
from hybrid_loader._storage import errors
from hybrid_loader._storage.files import ByteRange, File, FolderEntry

ATTEMPTS = 6
FIRST_PAUSE = 0.2
"""The most seconds before the second attempt. Each later pause is twice as long."""
SILENCE = 60
"""The seconds for which an HTTP server may send nothing. aiohttp's own limit, five minutes for a
whole request, is long for a server that is stuck and short for a large chunk on a slow line."""
_AT_ONCE = 16
_STAMPS = ("ETag", "etag", "generation", "sha256", "Last-Modified", "LastModified", "mtime")
"""The names under which file systems report something that changes with a file."""
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)

T = TypeVar("T")


def is_url(path: str) -> bool:
    return re.match(r"([\w+.-]+::)*[\w+.-]+://", path) is not None


def shown(url: str) -> str:
    """The URL without the parts that may be secret."""
    url = re.sub(r"(?<=://)([^/@:]*):[^/]*@", r"\1@", url)
    return re.sub(r"(https?://[^?]*)\?.*", r"\1", url)


def at_once(function: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
    """Like `map`, for calls that wait on the network.

    A `ThreadPoolExecutor` will not do: Ctrl-C and exit would wait for a server that has stalled.
    """
    if len(items) < 2:
        return [function(item) for item in items]
    waiting = collections.deque(enumerate(items))
    results: dict[int, T] = {}
    failures: dict[int, BaseException] = {}

    def work() -> None:
        while not failures:
            try:
                place, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[place] = function(item)
            except BaseException as error:
                failures[place] = error

    try:
        count = min(_AT_ONCE, len(items))
        for thread in [daemons.start("url", work, stop=waiting.clear) for _ in range(count)]:
            thread.join()
    finally:
        waiting.clear()
    if failures:
        raise failures.pop(min(failures))
    if len(results) < len(items):
        raise StorageError("the program is ending, so nothing more is fetched.")
    return [results[place] for place in range(len(items))]


class Store:
    """The file system of a URL. Its methods take paths as that system spells them."""

    def __init__(self, url: str, options: Mapping[str, Any] | None, what: str) -> None:
        self._url, self._options = url, dict(options or {})
        fsspec = extras.require("fsspec", "remote", f"{what} with a URL")
        self.is_http = re.match(r"https?://", url) is not None
        if self.is_http:
            aiohttp = extras.require("aiohttp", "remote", f"{what} with a URL")
            timeout = aiohttp.ClientTimeout(sock_connect=SILENCE, sock_read=SILENCE)
            client = {"timeout": timeout, **self._options.get("client_kwargs", {})}
            # A server that compresses its answers counts ranges in the compressed bytes.
            headers = {"Accept-Encoding": "identity", **self._options.get("headers", {})}
            self._options |= {"headers": headers, "client_kwargs": client}
        self.root: str = fsspec.url_to_fs(url, **self._options)[1]

    @property
    def _system(self) -> Any:
        """It is not stored here, since fsspec keeps one for each process."""
        import fsspec

        return fsspec.url_to_fs(self._url, **self._options)[0]

    def url_of(self, path: str) -> str:
        return shown(self._system.unstrip_protocol(path))

    def lookup(self, path: str) -> "RemoteFile | None":
        """The file, or None for a folder."""
        system = self._system
        system.invalidate_cache(path)
        info = self._retry(path, lambda: system.info(path))
        is_page = info.get("mimetype") == "text/html" and "." not in self._name(path)
        if info["type"] == "directory" or is_page or info.get("url", path).endswith("/"):
            return None
        if info["size"] is None:
            raise StorageError(
                f"the server does not give the size of {self.url_of(path)}, so it cannot be read "
                "by ranges. Download it first."
            )
        stamp = _stamp(info)
        identity = ascii((self._url, self._options, path, info["size"], stamp))
        version = stamp and hashlib.sha256(identity.encode()).hexdigest()
        return RemoteFile(self.url_of(path), info["size"], version, stamp, path, self)

    def entries(self, folder: str) -> list[FolderEntry]:
        system = self._system
        system.invalidate_cache(folder)
        listed = self._retry(folder, lambda: system.ls(folder, detail=True))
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

    def fetch(self, path: str, start: int, stop: int, size: int) -> bytes:
        """Those bytes of a file of `size` bytes. It does not check that the file is unchanged."""
        system = self._system

        def attempt() -> bytes:
            # s3fs takes a second positional argument for a version id.
            data = system.cat_file(path, start=start, end=stop)
            if len(data) < stop - start:
                raise ConnectionError(f"{len(data):,} of {stop - start:,} bytes came")
            return data

        data = self._retry(path, attempt) if start < stop else b""
        if len(data) == stop - start:
            return data
        if len(data) == size:
            raise StorageError(
                f"the server of {self.url_of(path)} ignores requests for a range, and sends the "
                "whole file for each read. Download it first."
            )
        raise StorageError(
            f"the server sent other bytes of {self.url_of(path)} than were asked for."
        )

    def request(self, path: str, call: Callable[[Any], T]) -> T:
        """`call(file system)`, with retries. `path` is for errors."""
        return self._retry(path, lambda: call(self._system))

    def _name(self, path: str) -> str:
        name = (shown(path) if self.is_http else path).rstrip("/").rpartition("/")[2]
        return urllib.parse.unquote(name) if self.is_http else name

    def _retry(self, path: str, call: Callable[[], T]) -> T:
        attempts = 0
        while True:
            try:
                return call()
            except Exception as raised:
                # Over HTTP, fsspec reports every failed lookup as a missing file.
                is_wrapped = self.is_http and isinstance(raised, FileNotFoundError)
                error = (is_wrapped and raised.__cause__) or raised
            attempts += 1
            if attempts == ATTEMPTS or not _may_pass(error):
                # It is raised out here to have no cause attached, which could show the options.
                raise _failure(self.url_of(path), error, attempts)
            time.sleep(FIRST_PAUSE * 2 ** (attempts - 1) * random.SystemRandom().uniform(0.5, 1))


def _stamp(info: Mapping[str, Any]) -> str | None:
    """Some systems quote an ETag in a lookup, and not in a listing."""
    return next((str(info[key]).strip('"') for key in _STAMPS if info.get(key)), None)


def _listed_stamp(info: Mapping[str, Any]) -> str | None:
    stamp = _stamp(info)
    return stamp and f"{info['size']} {stamp}"


def _status(error: BaseException) -> int | None:
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else None


def _may_pass(error: BaseException) -> bool:
    if status := _status(error):
        return status >= 500 or status in (408, 429)
    return not isinstance(error, (*_LASTING, TypeError, ValueError, MemoryError))


def _failure(url: str, error: BaseException, attempts: int) -> StorageError:
    status = _status(error)
    if status == 404 or isinstance(error, FileNotFoundError):
        return errors.MissingFileError(f"no file matches {url}. Check the URL.")
    if status in (401, 403) or isinstance(error, PermissionError):
        return errors.AccessError(f"access to {url} is refused. Check storage_options.")
    cause = f"status {status}" if status else f"{type(error).__name__}: {shown(str(error))}"
    tries = f" in {attempts} attempts" if attempts > 1 else ""
    return StorageError(f"could not read {url}{tries} ({cause}).")


@dataclasses.dataclass(frozen=True)
class RemoteFile(File):
    stamp: str | None = dataclasses.field(repr=False)
    location: str = dataclasses.field(repr=False)
    store: Store = dataclasses.field(repr=False, compare=False)
    is_remote: ClassVar[bool] = True

    def _read_ranges(self, ranges: Sequence[ByteRange]) -> list[bytes]:
        contents = at_once(lambda x: self.store.fetch(self.location, x[0], x[1], self.size), ranges)
        # fsspec does not say which version a range came from.
        now = self.store.lookup(self.location)
        if now is None or (now.size, now.stamp) != (self.size, self.stamp):
            raise errors.changed(self.path)
        return contents
