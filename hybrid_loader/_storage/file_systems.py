"""What differs among fsspec's file systems: how to list, and how to learn what version was read.

fsspec's `cat_file` gives bytes and nothing else, so it takes a second request to see whether the
file has changed. For HTTP, S3, Cloud Storage and the Hub, we ask in a way that needs none.
"""

import contextlib
import inspect
import os
import re
import threading
import urllib.parse
from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple

from hybrid_loader._storage import url_errors

Info = Mapping[str, Any]
"""fsspec's description of a file or folder."""

CONNECTIONS = 64
_STAMPS = (
    *("generation", "ETag", "etag", "blob_id", "xet_hash", "sha256"),
    *("Last-Modified", "LastModified", "mtime"),
)
"""The names under which file systems report something that changes with a file."""


class Fetched(NamedTuple):
    data: bytes
    is_current: bool | None
    """Whether the bytes are of the expected version of the file. None if that is not known."""


class IgnoredRangeError(ValueError):
    """The server has answered a request for some bytes with the whole file."""


def stamp_of(info: Info) -> str | None:
    """A text that changes when the file does. Some systems quote an ETag only in a lookup."""
    if lfs := info.get("lfs"):  # For such a file, the Hub's downloads tell only this hash.
        return lfs["sha256"]
    return next((_unquoted(info[key]) for key in _STAMPS if info.get(key)), None)


def _unquoted(tag: Any) -> str:
    return str(tag).removeprefix("W/").strip('"')


class FileSystem:
    """Any file system of fsspec's. Its methods take paths as that system spells them."""

    lists_versions = False
    """True if a listing tells as much of each file as a lookup does."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self.options = url, dict(options)

    @property
    def client(self) -> Any:
        """It is not stored here, since fsspec keeps one for each process or thread."""
        import fsspec

        return fsspec.url_to_fs(self.url, **self.options)[0]

    def info(self, path: str, fresh: bool) -> Info:
        client = self.client
        client.invalidate_cache(path)
        return client.info(path)

    def listing(self, folder: str) -> list[Info]:
        client = self.client
        client.invalidate_cache(folder)
        found = client.ls(folder, detail=True)
        client.invalidate_cache(folder)  # Or the client would hold it for good.
        return found

    def fetch(self, path: str, start: int, stop: int, size: int, stamp: str | None) -> Fetched:
        """Some bytes of a file that is expected to have this size and stamp."""
        from fsspec import AbstractFileSystem

        client = self.client
        # The default `cat_file` opens the file, which would fetch megabytes past the range.
        opens = getattr(client.cat_file, "__func__", None) is AbstractFileSystem.cat_file
        options = {"cache_type": "none"} if opens else {}
        return Fetched(client.cat_file(path, start=start, end=stop, **options), None)


class Http(FileSystem):
    def info(self, path: str, fresh: bool) -> Info:
        return _wait_for(self.client, self._info, path)

    def fetch(self, path: str, start: int, stop: int, size: int, stamp: str | None) -> Fetched:
        return _wait_for(self.client, self._fetch, path, start, stop, size, stamp)

    async def _info(self, client: Any, path: str) -> Info:
        """A presigned URL refuses HEAD, and an answer to HEAD has no body to give a reason."""
        try:
            async with self._request(client, "HEAD", path) as response:
                if (info := self._described(response))["size"] is not None:
                    return info
        except url_errors.StatusError as error:
            if url_errors.may_pass(error) and error.status != 501:
                raise
        try:
            async with self._request(client, "GET", path, Range="bytes=0-0") as response:
                return self._described(response)
        except url_errors.StatusError as error:
            if error.status != 416:
                raise
            return {"type": "file", "size": 0}

    async def _fetch(
        self, client: Any, path: str, start: int, stop: int, size: int, stamp: str | None
    ) -> Fetched:
        async with self._request(client, "GET", path, Range=_range(start, stop)) as response:
            info = self._described(response)
            tag = info["Last-Modified" if stamp and stamp.endswith(" GMT") else "ETag"]
            if info["size"] not in (size, None) or (stamp and tag and _unquoted(tag) != stamp):
                return Fetched(b"", False)
            first, end = (start, stop) if response.status == 206 else (0, size)
            sent = response.headers.get("Content-Range", f"bytes {first}-{end - 1}/")
            if not re.match(rf"bytes[ =]{start}-\d+/", sent) or _end(sent) > stop:
                raise IgnoredRangeError
            is_known = info["size"] is not None and (tag or not stamp)
            return Fetched(await response.read(), True if is_known else None)

    @contextlib.asynccontextmanager
    async def _request(self, client: Any, method: str, url: str, **more: str) -> AsyncIterator[Any]:
        options = client.kwargs | {"headers": client.kwargs.get("headers", {}) | more}
        session = await client.set_session()
        async with session.request(method, client.encode_url(url), **options) as response:
            if response.status >= 400:
                body = (await response.content.read(2**12)).decode(errors="replace")
                reason = _reason(body, response.content_type) or response.reason or ""
                raise url_errors.StatusError(response.status, reason)
            yield response

    def _described(self, response: Any) -> Info:
        headers, path = response.headers, urllib.parse.unquote(response.url.raw_path)
        # The Content-Length of a partial answer is not the file's size.
        whole = "Content-Range" if response.status == 206 else "Content-Length"
        size = headers.get("Content-Range", headers.get(whole, "")).rpartition("/")[2]
        has_size = size.isdigit() and headers.get("Content-Encoding", "") in ("", "identity")
        is_page = response.content_type == "text/html" and "." not in path.rpartition("/")[2]
        return {
            "type": "directory" if is_page or path.endswith("/") else "file",
            "size": int(size) if has_size else None,
            **{key: headers.get(key) for key in ("ETag", "Last-Modified")},
        }


class S3(FileSystem):
    lists_versions = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        # botocore would let only 10 requests run at once.
        config = {"max_pool_connections": CONNECTIONS, **(options.get("config_kwargs") or {})}
        super().__init__(url, {**options, "config_kwargs": config})

    def info(self, path: str, fresh: bool) -> Info:
        try:
            return super().info(path, fresh)
        except OSError as error:
            if url_errors.answer(error).status in (301, 400, 401, 403):
                # An answer to HEAD has no body. The same refusal of a GET gives the reason.
                is_key = self.client.split_path(path)[1]
                self.fetch(path, 0, 1, 0, None) if is_key else self.client.ls(path)
            raise

    def fetch(self, path: str, start: int, stop: int, size: int, stamp: str | None) -> Fetched:
        client = self.client
        bucket, key, version = client.split_path(path)
        more = client.req_kw | ({"VersionId": version} if version else {})
        found = client.call_s3(
            "get_object", Bucket=bucket, Key=key, Range=_range(start, stop), **more
        )
        with contextlib.closing(found["Body"]) as body:
            data = _wait_for(client, lambda _: body.read())
        tag = found.get("ETag")
        return Fetched(data, _unquoted(tag) == stamp if tag and stamp else None)


class CloudStorage(FileSystem):
    lists_versions = True

    def fetch(self, path: str, start: int, stop: int, size: int, stamp: str | None) -> Fetched:
        client = self.client
        # An older gcsfs ignores `generation`, and reads the latest version.
        if not (stamp and "generation" in inspect.signature(client.url).parameters):
            return super().fetch(path, start, stop, size, stamp)
        try:
            return Fetched(client.cat_file(path, start=start, end=stop, generation=stamp), True)
        except FileNotFoundError:  # The file has been replaced or deleted.
            return Fetched(b"", None)


class Hub(FileSystem):
    """The Hub limits calls of its API, such as listings, far more strictly than downloads.

    fsspec would make a client for each thread, and each would list the same folders again.
    """

    lists_versions = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._clients: dict[int, Any] = {}
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Hub, (self.url, self.options)

    @property
    def client(self) -> Any:
        import fsspec

        with self._lock:
            if (process := os.getpid()) not in self._clients:
                options = self.options | {"skip_instance_cache": True}
                self._clients = {process: fsspec.filesystem("hf", **options)}
            return self._clients[process]

    def info(self, path: str, fresh: bool) -> Info:
        """Unless it must be fresh, it comes from one listing of the folder."""
        with self._lock:
            # Without `expand_info`, a fresh answer leaves out the file's hashes.
            return self.client.info(path, refresh=fresh, expand_info=fresh)

    def listing(self, folder: str) -> list[Info]:
        return self.client.ls(folder, detail=True, refresh=True)

    def fetch(self, path: str, start: int, stop: int, size: int, stamp: str | None) -> Fetched:
        from huggingface_hub import constants, utils

        headers = utils.build_hf_headers(token=self.client.token)
        headers |= {"Range": _range(start, stop), "Accept-Encoding": "identity"}
        # Past the rate limit, this waits for as long as the Hub asks, which may be minutes.
        response = utils.http_backoff(
            "GET",
            self._download_url(path),
            headers=headers,
            timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
            retry_on_status_codes=429,
            retry_on_exceptions=(),
        )
        utils.hf_raise_for_status(response)
        tags = [
            _unquoted(step.headers.get(key))
            for step in (*response.history, response)
            for key in ("X-Linked-ETag", "X-Xet-Hash", "ETag")
        ]
        return Fetched(response.content, stamp in tags or None)

    def _download_url(self, path: str) -> str:
        """`client.url` would list the file's folder in every worker."""
        with self._lock:
            place = self.client.resolve_path(path)
        quote = urllib.parse.quote
        if not hasattr(place, "repo_id"):
            return f"{self.client.endpoint}/buckets/{place.bucket_id}/resolve/{quote(place.path)}"
        kind = "" if place.repo_type == "model" else f"{place.repo_type}s/"
        file = f"{quote(place.revision, safe='')}/{quote(place.path_in_repo)}"
        return f"{self.client.endpoint}/{kind}{place.repo_id}/resolve/{file}"


def _wait_for(client: Any, function: Any, *arguments: Any) -> Any:
    """Awaits `function(client, *arguments)` on the client's event loop."""
    from fsspec.asyn import sync

    return sync(client.loop, function, client, *arguments)


def _range(start: int, stop: int) -> str:
    return f"bytes={start}-{stop - 1}"


def _end(content_range: str) -> int:
    return int(content_range.partition("-")[2].partition("/")[0]) + 1


def _reason(body: str, content_type: str) -> str:
    """The rest of a cloud's XML repeats the request, with its keys and signature."""
    if said := re.findall(r"<(?:Code|Message)>([^<]*)<", body):
        return ": ".join(said)
    return body if content_type in ("text/plain", "application/json") else ""
