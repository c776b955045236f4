"""Reading records through the chunks that hold them."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._core.errors import pass_on_interrupt
from hybrid_loader._sources.chunk_cache import AccessPattern, CachedChunk, ChunkCache, ChunkWindow
from hybrid_loader._sources.fetches import AHEAD, RemoteChunk
from hybrid_loader._storage.files import FetchedRanges

Decode = Callable[[int], tuple[Any, int]]
"""Decodes the chunk with this number. Returns it, in any form but None, and its size in bytes."""
_NO_MEMORY = (
    "No record is at fault: memory ran out while a chunk was decoded. Lower chunk_memory or "
    "ChunkShuffle's window, or write smaller chunks."
)


class Remote(NamedTuple):
    """How to fetch the stored bytes of a source's chunks."""

    nbytes: np.ndarray
    """For each chunk. It is 0 for one that is not at a URL."""
    fetch: Callable[[int], FetchedRanges]


@dataclasses.dataclass
class Reading:
    """The cache and the order on whose behalf a thread reads.

    It is not an argument of `read`, so that it reaches a source inside the user's own dataset.
    """

    cache: ChunkCache
    window: ChunkWindow
    parts: Sequence[AccessPattern] = ()
    """How each source of a mixture is read."""
    failures: dict[Hashable, tuple[BaseException, TracebackType | None]] = dataclasses.field(
        default_factory=dict
    )
    """The errors of damaged chunks, so that each is not decoded again for every record."""
    passed: dict[Hashable, range] | None = None
    """For a pass outside a loader's steps, the run of chunks that it has read of each source."""

    @classmethod
    def in_order(cls, cache: ChunkCache, lifetime: int | None = None) -> "Reading":
        """For reads in order that are not for a batch, such as the pass that plans a packing."""
        window = ChunkWindow(AccessPattern(lifetime, in_order=True))
        return cls(cache, window, passed=None if lifetime is None else {})

    @property
    def pattern(self) -> AccessPattern:
        return self.window.pattern

    @contextlib.contextmanager
    def of(self, records: int) -> Iterator[None]:
        """Makes this the thread's current reading, for a read of this many records."""
        outer, _local.reading = _local.reading, self
        self.window.records_read += records
        try:
            yield
        finally:
            _local.reading = outer
        self.cache.trim(self.window)
        if records:  # Only now is it known how much memory the open chunks take.
            self.cache.fetches.set_room(self.cache.room)

    def part(self, number: int) -> "Reading":
        """The reading of one source of a mixture."""
        window = self.cache.window(self.window.series, self.parts[number], number)
        return Reading(self.cache, window, (), self.failures)

    def decoded(self, chunk: CachedChunk, number: int, decode: Decode) -> Any:
        """The chunk's value, which only one thread decodes."""
        if chunk.value is not None:
            return chunk.value
        if chunk.key in self.failures:
            failure, traceback = self.failures[chunk.key]
            raise failure.with_traceback(traceback)
        with chunk.decoding:
            try:
                if chunk.value is None:
                    fetched = self.cache.fetches.take(chunk.key)
                    with fetched.serving() if fetched else contextlib.nullcontext():
                        self.cache.fill(chunk, *decode(number), self.window)
            except BaseException as error:
                pass_on_interrupt(error)
                if isinstance(error, MemoryError):
                    error.add_note(_NO_MEMORY)
                self.failures[chunk.key] = error, error.__traceback__
                raise
        return chunk.value


class _Local(threading.local):
    reading: Reading | None = None


_local = _Local()


def current_reading() -> Reading | None:
    """None outside a loader, as in `source[i]`."""
    return _local.reading


class Visit(NamedTuple):
    """A chunk, and the wanted records that lie in it."""

    number: int
    chunk: Any
    """As `decode` gave it. It is shared, so the user's code may only get copies."""
    places: np.ndarray
    """The positions, among the indices that were asked for, of the records in this chunk."""
    offsets: np.ndarray
    """The positions of those records within the chunk."""


class Chunks:
    """The chunks of one source, where chunk c has the records `edges[c]:edges[c + 1]`.

    An int stands for chunks of that many records each. Outside a loader it has a cache of its
    own, of the default size.
    """

    def __init__(self, edges: Sequence[int] | np.ndarray | int) -> None:
        self.edges: Any = edges if isinstance(edges, int) else np.asarray(edges, np.int64)
        self._own_cache, self._identity = ChunkCache(), object()

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunks, (self.edges,)

    def visit(
        self, indices: np.ndarray, decode: Decode, remote: Remote | None = None
    ) -> Iterator[Visit]:
        """Each chunk that holds some of the indices, once, in no promised order."""
        reading = _local.reading or Reading.in_order(self._own_cache)
        edges, busy = self.edges, []
        wanted: Iterable[tuple[int, np.ndarray, np.ndarray]] = split(edges, indices)
        if remote:
            wanted = list(wanted)
            self._start_fetches([number for number, _, _ in wanted], remote, reading)
        for number, places, offsets in wanted:
            size = edges if isinstance(edges, int) else int(edges[number + 1] - edges[number])
            chunk = reading.cache.get((self._identity, number), size, offsets, reading.window)
            if chunk.decoding.locked():  # Another thread is decoding it, so it goes last.
                busy.append((number, chunk, places, offsets))
            else:
                yield Visit(number, reading.decoded(chunk, number, decode), places, offsets)
        for number, chunk, places, offsets in busy:
            yield Visit(number, reading.decoded(chunk, number, decode), places, offsets)

    def to_fetch(self, number: int, remote: Remote, cache: ChunkCache) -> RemoteChunk | None:
        """How to fetch a chunk, or None if it is local or the cache has it."""
        key, nbytes = (self._identity, number), int(remote.nbytes[number])
        if not (nbytes and cache.lacks(key)):
            return None
        return RemoteChunk(key, nbytes, functools.partial(remote.fetch, number))

    def close(self) -> None:
        self._own_cache.clear()

    def _start_fetches(self, numbers: list[int], remote: Remote, reading: Reading) -> None:
        def missing(numbers: Iterable[int]) -> list[RemoteChunk]:
            found = (self.to_fetch(number, remote, reading.cache) for number in numbers)
            return [x for x in found if x and x.key not in reading.failures]

        if len(now := missing(numbers)) > 1:
            reading.cache.fetches.need_now(now)
        if numbers and reading.passed is not None:
            # Nothing says where this pass will end, so it may waste a quarter of what it has read.
            run = reading.passed.get(self._identity, range(0))
            first = run.start if run and numbers[0] in (run[-1], run.stop) else numbers[0]
            if (new := range(first, numbers[-1] + 1)) != run:
                reading.passed[self._identity] = new
                stop = min(new.stop + min(len(new) // 4, AHEAD), len(remote.nbytes))
                reading.cache.fetches.need_later(missing(range(new.stop, stop)))


def locate(edges: np.ndarray, index: int) -> tuple[int, int]:
    """The number of the chunk between the edges that holds an index, and the offset within it."""
    number = int(edges.searchsorted(index, side="right")) - 1
    return number, int(index - edges[number])


def split(
    edges: np.ndarray | int, indices: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Groups the indices by the chunks between the edges.

    For each chunk that has any, it gives the chunk's number, their places among the indices, and
    their offsets in the chunk.
    """
    if isinstance(edges, int):
        numbers, offsets = np.divmod(indices, edges)
    else:
        numbers = edges.searchsorted(indices, side="right") - 1
        offsets = indices - edges[numbers]
    # NumPy sorts integers of up to 16 bits by radix, which is several times as fast.
    order = numbers.astype(np.min_scalar_type(numbers.max(initial=0))).argsort(kind="stable")
    numbers, offsets = numbers[order], offsets[order]
    starts = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist()] if len(order) else []
    for start, stop in zip(starts, [*starts[1:], len(order)], strict=False):
        yield int(numbers[start]), order[start:stop], offsets[start:stop]
