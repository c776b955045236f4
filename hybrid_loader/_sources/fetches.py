"""Fetching the stored bytes of remote chunks in parallel, before they are decoded.

Only the requests run on these threads. A chunk is still decoded by the thread that reads it, so a
fetch takes a known amount of memory and never runs the user's code.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from hybrid_loader._core import daemons
from hybrid_loader._storage.files import FetchedRanges

AT_ONCE = 32
"""The most chunks that are being fetched at one time."""
AHEAD = 64
"""The most chunks that are held for later reads. As many more may be held for the current ones."""
_STALE_AFTER = 8
"""A chunk may be dropped once this many calls of `need_now` or `need_later` have not named it."""


class RemoteChunk(NamedTuple):
    """How to fetch one chunk."""

    key: Hashable
    """Its key in the chunk cache."""
    nbytes: int
    fetch: Callable[[], FetchedRanges]


@dataclasses.dataclass(eq=False)
class _Fetch:
    nbytes: int
    last_call: int
    """The number of the last call of `need_now` or `need_later` that named the chunk."""
    done: threading.Event = dataclasses.field(default_factory=threading.Event)
    result: FetchedRanges | Exception | None = None


class Fetches:
    """The chunks that are fetched but not yet decoded, within `memory` bytes."""

    def __init__(self, memory: int) -> None:
        self.nbytes = 0
        self._memory, self._room = memory, 0
        # Reentrant, since the garbage collector may close a loader at any point.
        self._lock = threading.RLock()
        self._now: dict[Hashable, RemoteChunk] = {}
        self._later: dict[Hashable, RemoteChunk] = {}
        self._started: dict[Hashable, _Fetch] = {}
        self._running = self._calls = 0

    def need_now(self, chunks: Iterable[RemoteChunk]) -> None:
        """Fetches chunks that the current read is about to decode, in this order."""
        with self._lock:
            self._now |= self._not_started(chunks)
            self._start_some()

    def need_later(self, chunks: Iterable[RemoteChunk]) -> None:
        """Fetches chunks for later reads. They replace those from the last call that still wait."""
        with self._lock:
            self._later = self._not_started(chunks)
            self._start_some()

    def set_room(self, nbytes: int) -> None:
        """Limits the chunks for later reads to `nbytes`, the memory that decoded chunks leave."""
        with self._lock:
            self._room = nbytes
            self._start_some()

    def take(self, key: Hashable) -> FetchedRanges | None:
        """Waits for a chunk. Returns None if the caller must fetch it itself."""
        with self._lock:
            self._now.pop(key, None)
            self._later.pop(key, None)
            if (fetch := self._started.get(key)) is None:
                return None
        was_done = fetch.done.is_set()
        fetch.done.wait()
        with self._lock:
            self._drop(key)
            self._start_some()
        if isinstance(fetch.result, Exception):
            if was_done:  # It may have failed long ago, in an outage that is over.
                return None
            raise fetch.result
        return fetch.result

    def clear(self) -> None:
        """Forgets all chunks. Requests that are under way run to their end."""
        with self._lock:
            self._now, self._later, self._started, self.nbytes = {}, {}, {}, 0

    def _not_started(self, chunks: Iterable[RemoteChunk]) -> dict[Hashable, RemoteChunk]:
        """The chunks that need a fetch and can fit. Marks the started ones as still needed."""
        found = {}
        for chunk in chunks:
            if fetch := self._started.get(chunk.key):
                fetch.last_call = self._calls + 1
            elif chunk.nbytes <= self._memory:
                found[chunk.key] = chunk
        self._calls += 1
        return found

    def _start_some(self) -> None:
        while self._running < AT_ONCE and (waiting := self._now or self._later):
            chunk = next(iter(waiting.values()))
            if waiting is self._now:
                fits = self._make_room(chunk, self._memory, 2 * AHEAD)
            else:
                fits = self._make_room(chunk, min(self._memory, self._room), AHEAD)
            if not fits:
                return
            self._now.pop(chunk.key, None)
            self._later.pop(chunk.key, None)
            self._start(chunk)

    def _make_room(self, chunk: RemoteChunk, memory: int, count: int) -> bool:
        """Drops stale chunks, such as those of an abandoned loop. Returns True if `chunk` fits."""
        oldest = self._calls - _STALE_AFTER
        stale = (key for key, x in list(self._started.items()) if x.last_call < oldest)
        while self.nbytes + chunk.nbytes > memory or len(self._started) >= count:
            if (key := next(stale, None)) is None:
                return False
            self._drop(key)
        return True

    def _drop(self, key: Hashable) -> None:
        if fetch := self._started.pop(key, None):
            self.nbytes -= fetch.nbytes

    def _start(self, chunk: RemoteChunk) -> None:
        fetch = _Fetch(chunk.nbytes, self._calls)
        try:
            daemons.start("fetch", functools.partial(self._run, chunk, fetch), stop=self.clear)
        except RuntimeError:  # The system has no thread to spare.
            return
        self._started[chunk.key] = fetch
        self.nbytes += chunk.nbytes
        self._running += 1

    def _run(self, chunk: RemoteChunk, fetch: _Fetch) -> None:
        try:
            fetch.result = chunk.fetch()
        except Exception as error:
            fetch.result = error
        finally:
            fetch.done.set()
            with self._lock:
                self._running -= 1
                if isinstance(fetch.result, Exception):  # Don't flood a server that is failing.
                    self._now, self._later = {}, {}
                self._start_some()
