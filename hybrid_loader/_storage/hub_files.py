"""Files on the Hugging Face Hub, at URLs that start with `hf://`."""

import os
import threading
import urllib.parse
from collections.abc import Mapping
from typing import Any

from hybrid_loader._storage.file_systems import (
    FileSystem,
    Info,
    RangeAnswer,
    range_header,
    unquoted,
)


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
        """Unless `fresh` is set, the answer comes from a cached listing of the folder."""
        with self._lock:
            # Without `expand_info`, a fresh answer leaves out the file's hashes.
            return self.client.info(path, refresh=fresh, expand_info=fresh)

    def listing(self, folder: str) -> list[Info]:
        return self.client.ls(folder, detail=True, refresh=True)

    def fetch(self, path: str, start: int, stop: int, size: int, stamp: str | None) -> RangeAnswer:
        from huggingface_hub import constants, utils

        headers = utils.build_hf_headers(token=self.client.token)
        headers |= {"Range": range_header(start, stop), "Accept-Encoding": "identity"}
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
            unquoted(step.headers.get(key))
            for step in (*response.history, response)
            for key in ("X-Linked-ETag", "X-Xet-Hash", "ETag")
        ]
        return RangeAnswer(response.content, stamp in tags or None)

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
