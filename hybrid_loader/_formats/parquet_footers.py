"""The footers of a source's files, kept within a fixed amount of memory."""

import threading
from collections.abc import Sequence
from typing import Any

from hybrid_loader._core.limits import RECORD_LIMIT
from hybrid_loader._formats import parquet_thrift
from hybrid_loader._formats.parquet_files import MAGIC, Footer
from hybrid_loader._formats.parquet_metadata import GAP
from hybrid_loader._storage.files import File

_PARSED_BYTES = 2**25
"""How much of the footers to keep parsed, by their stored size. They take about ten times that."""
_STORED_BYTES = 2**27
"""How much of the other footers to keep as they are stored."""


def _read_footer(file: File) -> bytes:
    """The footer as it is stored."""
    guess = min(file.size, GAP if file.is_remote else 8)  # A small footer takes one request.
    end = file.read(file.size - guess, file.size) if file.size >= 12 else b""
    size = int.from_bytes(end[-8:-4], "little")
    if end[-4:] != MAGIC or not 0 < size <= min(file.size - 12, RECORD_LIMIT):
        raise ValueError(
            f"{file.path} is not a whole Parquet file: it is empty, cut short, encrypted or "
            "in another format. Copy or write it again, or leave it out of the paths."
        )
    if size + 8 > guess:
        end = file.read(file.size - 8 - size, file.size - guess) + end
    return end[-8 - size : -8]


class Footers:
    """Keeps the footers of the first files parsed, up to `_PARSED_BYTES`.

    For the later files, each read of a row group parses only that row group's part of the footer.
    So a read costs the same however many row groups and files there are.
    """

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        self._parsed: dict[int, Footer] = {}
        self._stored: dict[int, bytes] = {}
        self._stored_bytes = 0
        self._offsets: dict[int, Sequence[int]] = {}
        self._lock = threading.Lock()
        self._loading = [threading.Lock() for _ in files]

    def __reduce__(self) -> tuple[Any, ...]:
        return Footers, (self._files,)

    def whole(self, place: int) -> tuple[Footer, bytes]:
        """The footer of the file at this place, parsed and as it is stored."""
        stored = _read_footer(self._files[place])
        footer = Footer(self._files[place], stored)
        if self._stays_parsed(place, stored):
            self._parsed[place] = footer
        else:
            self._keep(place, stored)
        return footer, stored

    def of_group(self, place: int, group: int) -> Footer:
        """A footer with which this row group of the file can be read."""
        if footer := self._parsed.get(place):
            return footer
        with self._loading[place]:  # Row groups that are fetched side by side share one request.
            return self._parsed.get(place) or self._load(place, group)

    def _load(self, place: int, group: int) -> Footer:
        file = self._files[place]
        stored = self._stored.get(place) or _read_footer(file)
        if self._stays_parsed(place, stored):
            return self._parsed.setdefault(place, Footer(file, stored))
        self._keep(place, stored)
        if place not in self._offsets:
            self._offsets[place] = parquet_thrift.group_offsets(stored)
        shorter = parquet_thrift.with_one_group(stored, self._offsets[place], group)
        return Footer(file, shorter, first=group)

    def _stays_parsed(self, place: int, stored: bytes) -> bool:
        """True if there is room for the footers before it, taking them to be of its size."""
        return place * len(stored) < _PARSED_BYTES

    def _keep(self, place: int, stored: bytes) -> None:
        with self._lock:
            self._stored_bytes += len(stored) - len(self._stored.pop(place, b""))
            self._stored[place] = stored
            while self._stored_bytes > _STORED_BYTES and len(self._stored) > 1:
                self._stored_bytes -= len(self._stored.pop(next(iter(self._stored))))
