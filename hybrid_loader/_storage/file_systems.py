"""What differs among fsspec's file systems: how to list, and how to learn what version was read.

fsspec's `cat_file` gives bytes and nothing else, so it takes a second request to see whether the
file has changed. The classes for S3, Cloud Storage, HTTP (`http_files.py`) and the Hugging Face Hub
(`hub_files.py`) fetch in a way that needs no such request.
"""

import contextlib
import inspect
from collections.abc import Mapping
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


class RangeAnswer(NamedTuple):
    """The answer to a request for a range of bytes."""

    data: bytes
    is_current: bool | None
    """Whether the bytes are of the expected version of the file. None if that is not known."""


class IgnoredRangeError(ValueError):
    """The server has answered a request for some bytes with the whole file."""


def stamp_of(info: Info) -> str | None:
    """A text that changes when the file does. Some systems quote an ETag only in a lookup."""
    if lfs := info.get("lfs"):  # For a Git LFS file, the Hub's downloads report only this hash.
        return lfs["sha256"]
    return next((unquoted(info[key]) for key in _STAMPS if info.get(key)), None)


def unquoted(tag: Any) -> str:
    return str(tag).removeprefix("W/").strip('"')


class FileSystem:
    """Any file system of fsspec's. Its methods take paths as that system spells them."""

    lists_versions = False
    """True if a listing gives the same size and stamp for each file as a lookup does."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self.options = url, dict(options)

    @property
    def client(self) -> Any:
        """fsspec's own object. We do not keep it, since each process or thread needs its own."""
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
        client.invalidate_cache(folder)  # Otherwise the client keeps the listing forever.
        return found

    def fetch(self, path: str, start: int, stop: int, size: int, stamp: str | None) -> RangeAnswer:
        """Some bytes of a file that is expected to have this size and stamp."""
        from fsspec import AbstractFileSystem

        client = self.client
        # The default `cat_file` opens the file, which would fetch megabytes past the range.
        opens = getattr(client.cat_file, "__func__", None) is AbstractFileSystem.cat_file
        options = {"cache_type": "none"} if opens else {}
        return RangeAnswer(client.cat_file(path, start=start, end=stop, **options), None)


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

    def fetch(self, path: str, start: int, stop: int, size: int, stamp: str | None) -> RangeAnswer:
        client = self.client
        bucket, key, version = client.split_path(path)
        more = client.req_kw | ({"VersionId": version} if version else {})
        found = client.call_s3(
            "get_object", Bucket=bucket, Key=key, Range=range_header(start, stop), **more
        )
        with contextlib.closing(found["Body"]) as body:
            data = wait_for(client, lambda _: body.read())
        tag = found.get("ETag")
        return RangeAnswer(data, unquoted(tag) == stamp if tag and stamp else None)


class CloudStorage(FileSystem):
    lists_versions = True

    def fetch(self, path: str, start: int, stop: int, size: int, stamp: str | None) -> RangeAnswer:
        client = self.client
        # An older gcsfs ignores `generation`, and reads the latest version.
        if not (stamp and "generation" in inspect.signature(client.url).parameters):
            return super().fetch(path, start, stop, size, stamp)
        try:
            return RangeAnswer(client.cat_file(path, start=start, end=stop, generation=stamp), True)
        except FileNotFoundError:  # The file has been replaced or deleted.
            return RangeAnswer(b"", None)


def wait_for(client: Any, function: Any, *arguments: Any) -> Any:
    """Awaits `function(client, *arguments)` on the client's event loop."""
    from fsspec.asyn import sync

    return sync(client.loop, function, client, *arguments)


def range_header(start: int, stop: int) -> str:
    return f"bytes={start}-{stop - 1}"
