"""Files on an HTTP server. We send our own requests, since fsspec hides an answer's headers."""

import contextlib
import re
import urllib.parse
from collections.abc import AsyncIterator, Mapping
from typing import Any

from hybrid_loader._storage import url_errors
from hybrid_loader._storage.file_systems import (
    FileSystem,
    IgnoredRangeError,
    Info,
    RangeAnswer,
    range_header,
    unquoted,
    wait_for,
)

SILENCE = 60
"""The seconds for which an HTTP server may send nothing. aiohttp's own limit, five minutes for a
whole request, is long for a server that is stuck and short for a large chunk on a slow line."""


class Http(FileSystem):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=SILENCE, sock_read=SILENCE)
        client = {"timeout": timeout, **options.get("client_kwargs", {})}
        # A server that compresses its answers counts ranges in the compressed bytes.
        headers = {"Accept-Encoding": "identity", **options.get("headers", {})}
        super().__init__(url, {**options, "headers": headers, "client_kwargs": client})

    def info(self, path: str, fresh: bool) -> Info:
        return wait_for(self.client, self._info, path)

    def fetch(self, path: str, start: int, stop: int, size: int, stamp: str | None) -> RangeAnswer:
        return wait_for(self.client, self._fetch, path, start, stop, size, stamp)

    async def _info(self, client: Any, path: str) -> Info:
        """If HEAD fails, it tries GET: a presigned URL refuses HEAD, and HEAD gives no reason."""
        try:
            async with self._request(client, "HEAD", path) as response:
                if (info := self._described(response))["size"] is not None:
                    return info
        except url_errors.StatusError as error:
            if url_errors.is_transient(error) and error.status != 501:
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
    ) -> RangeAnswer:
        async with self._request(client, "GET", path, Range=range_header(start, stop)) as response:
            info = self._described(response)
            tag = info["Last-Modified" if stamp and stamp.endswith(" GMT") else "ETag"]
            if info["size"] not in (size, None) or (stamp and tag and unquoted(tag) != stamp):
                return RangeAnswer(b"", False)
            first, end = (start, stop) if response.status == 206 else (0, size)
            sent = response.headers.get("Content-Range", f"bytes {first}-{end - 1}/")
            if not re.match(rf"bytes[ =]{start}-\d+/", sent) or _end(sent) > stop:
                raise IgnoredRangeError
            is_known = info["size"] is not None and (tag or not stamp)
            return RangeAnswer(await response.read(), True if is_known else None)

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


def _end(content_range: str) -> int:
    return int(content_range.partition("-")[2].partition("/")[0]) + 1


def _reason(body: str, content_type: str) -> str:
    """The reason in an error's body. The rest of a cloud's XML repeats keys and signatures."""
    if said := re.findall(r"<(?:Code|Message)>([^<]*)<", body):
        return ": ".join(said)
    return body if content_type in ("text/plain", "application/json") else ""
