"""The cache of decoded chunks that one loader keeps in one process.

Random reads keep the most recently used chunks that fit `chunk_memory`. An order that goes
through the chunks a few at a time has a `ChunkWindow`, which keeps only those that it still needs.
"""

import collections
import dataclasses
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._core import notices
from hybrid_loader._sources.fetches import Fetches

DEFAULT_MEMORY = 2**30
_OVERHEAD_BYTES = 512
"""What an entry is counted as, in addition to its chunk's data."""


class AccessPattern(NamedTuple):
    """How an order goes through the chunks."""

    lifetime: int | None = None
    """A chunk is idle once this many records have been read since its last use.

    It is None if any chunk may be needed at any time.
    """
    in_order: bool = False
    rereads: bool = False
    """True if a chunk may be needed even after each of its records has been read."""
    capacity: int = 0
    """Idle chunks with unread records are kept while at most this many chunks are unfinished.

    A `ChunkShuffle` reads part of some chunks at an epoch's start, and the rest at its end.
    """
    remedy: str = "Use shuffle=hl.ChunkShuffle()"
    """What a user can do about random reads of chunks that do not fit."""

    @property
    def is_random(self) -> bool:
        return self.lifetime is None and not self.in_order


@dataclasses.dataclass(eq=False)
class CachedChunk:
    """One chunk's entry in the cache."""

    key: Hashable
    value: Any = None
    """None until it has been decoded."""
    nbytes: int = 0
    decoding: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    window: "ChunkWindow | None" = None
    unread: Any = None
    """While the chunk is in a window, whether each of its records is still unread."""
    last_read: int = 0
    """The window's `records_read` when it was last used."""


@dataclasses.dataclass(eq=False)
class ChunkWindow:
    """The chunks that are held for the reads of one order."""

    pattern: AccessPattern
    series: Hashable = None
    """Identifies the order. The windows of a mixture's sources have the same one."""
    records_read: int = 0
    unfinished: dict[Hashable, CachedChunk] = dataclasses.field(
        default_factory=collections.OrderedDict
    )
    """The chunks that have unread records, the least recently used first."""
    finished: dict[Hashable, CachedChunk] = dataclasses.field(default_factory=dict)

    def add(self, chunk: CachedChunk, size: int, offsets: np.ndarray) -> None:
        """Notes that these records of the chunk are being read."""
        if chunk.key not in self.unfinished:
            chunk.unread = np.ones(size, bool)
        if chunk.window:
            chunk.window.remove(chunk)
        if not self.pattern.rereads:
            chunk.unread[offsets] = False
        chunk.window, chunk.last_read = self, self.records_read
        (self.unfinished if chunk.unread.any() else self.finished)[chunk.key] = chunk

    def remove(self, chunk: CachedChunk) -> None:
        self.unfinished.pop(chunk.key, None)
        self.finished.pop(chunk.key, None)
        chunk.window = None

    def is_open(self, chunk: CachedChunk) -> bool:
        """True if the chunk has unread records and is not idle, so it will be read again soon."""
        age = self.records_read - chunk.last_read
        return chunk.key in self.unfinished and age <= (self.pattern.lifetime or 0)

    def finished_earlier(self) -> list[CachedChunk]:
        """The chunks whose last records were read before the current read began."""
        return [x for x in self.finished.values() if x.last_read < self.records_read]

    def unneeded(self) -> list[CachedChunk]:
        """The chunks that the order no longer needs.

        A finished chunk is kept until the next read ends or decodes another chunk, since a small
        source needs it again at once.
        """
        found = self.finished_earlier()
        excess = len(self.unfinished) - self.pattern.capacity
        for chunk, _ in zip(self.unfinished.values(), range(excess), strict=False):
            if self.is_open(chunk):
                break
            found.append(chunk)
        return found


class ChunkCache:
    """Decoded chunks by key. They take at most `memory` bytes, unless the open ones need more."""

    def __init__(self, memory: int = DEFAULT_MEMORY) -> None:
        self.memory = memory
        self.fetches = Fetches(memory // 4)
        """The remote chunks that are not decoded yet. They count towards `memory`."""
        # Reentrant, since the garbage collector may close a loader at any point.
        self._lock = threading.RLock()
        self._chunks: collections.OrderedDict[Hashable, CachedChunk] = collections.OrderedDict()
        self._windows: dict[Hashable, ChunkWindow] = {}
        self._nbytes = 0
        self._window_warning = ""

    def __reduce__(self) -> tuple[Any, ...]:
        return ChunkCache, (self.memory,)

    @property
    def room(self) -> int:
        return self.memory - self._nbytes

    def window(
        self, series: Hashable, pattern: AccessPattern, part: int | None = None
    ) -> ChunkWindow:
        """The window of an order, or of one source in a mixture's order."""
        with self._lock:
            if (series, part) not in self._windows:
                self._windows = {
                    key: window
                    for key, window in self._windows.items()
                    if window.unfinished or window.finished or window.series == series
                }
                self._windows[series, part] = ChunkWindow(pattern, series)
            return self._windows[series, part]

    def get(
        self, key: Hashable, size: int, offsets: np.ndarray, window: ChunkWindow
    ) -> CachedChunk:
        """A chunk's entry, which may not be decoded yet. Notes which records are being read."""
        with self._lock:
            chunk = self._chunks.get(key)
            # A window drops its chunks after use, so a pass in order must not take over a chunk
            # that random reads have decoded.
            stays_outside = chunk is not None and not chunk.window and window.pattern.in_order
            if chunk is None:
                chunk = self._chunks[key] = CachedChunk(key)
            self._chunks.move_to_end(key)
            if window.pattern.lifetime is not None and not stays_outside:
                window.add(chunk, size, offsets)
            elif chunk.window:
                chunk.window.remove(chunk)
            return chunk

    def lacks(self, key: Hashable) -> bool:
        """True if the chunk is neither decoded nor being decoded."""
        chunk = self._chunks.get(key)
        return chunk is None or (chunk.value is None and not chunk.decoding.locked())

    def fill(self, chunk: CachedChunk, value: Any, nbytes: int, window: ChunkWindow) -> None:
        """Stores a chunk's decoded value, and drops other chunks to make room for it."""
        with self._lock:
            chunk.value = value
            if self._chunks.get(chunk.key) is chunk:
                chunk.nbytes = nbytes + _OVERHEAD_BYTES
                self._nbytes += chunk.nbytes
                for finished in window.finished_earlier():
                    self._drop(finished)
                self._make_room(window, spared=chunk)

    def trim(self, window: ChunkWindow) -> None:
        """Drops the chunks that the order no longer needs. It is called after each read."""
        if not (window.unfinished or window.finished):
            return
        with self._lock:
            for chunk in window.unneeded():
                self._drop(chunk)
            self._make_room(window)
            if self._nbytes > self.memory and not window.pattern.in_order:
                # Reuse the first text, since the loader shows each distinct message once.
                self._window_warning = self._window_warning or (
                    f"the open window of chunks takes {in_mebibytes(self._nbytes)}, and is held "
                    f"although chunk_memory is {in_mebibytes(self.memory)}. Lower ChunkShuffle's "
                    "window, write smaller chunks, or raise chunk_memory."
                )
                notices.warn(self._window_warning)

    def clear(self) -> None:
        self.fetches.clear()
        with self._lock:
            for chunk in list(self._chunks.values()):
                self._drop(chunk)

    def _make_room(self, window: ChunkWindow, spared: CachedChunk | None = None) -> None:
        """Drops the least recently used chunks, but none that this order has open."""
        dropped, excess = [], self._nbytes + self.fetches.nbytes - self.memory
        for chunk in self._chunks.values():
            if excess <= 0:
                break
            its_window = chunk.window
            is_open = (
                its_window and its_window.series == window.series and its_window.is_open(chunk)
            )
            if chunk.nbytes and chunk is not spared and not is_open:
                dropped.append(chunk)
                excess -= chunk.nbytes
        for chunk in dropped:
            self._drop(chunk)
        if dropped and window.pattern.is_random:
            notices.warn(
                f"the data's chunks do not fit chunk_memory ({in_mebibytes(self.memory)}), so "
                f"random reads decode them again and again. {window.pattern.remedy}, or raise "
                "chunk_memory."
            )

    def _drop(self, chunk: CachedChunk) -> None:
        if self._chunks.pop(chunk.key, None):
            self._nbytes -= chunk.nbytes
        if chunk.window:
            chunk.window.remove(chunk)


def in_mebibytes(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB"
