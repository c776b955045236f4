"""Finding the chunks that hold some records, and getting each from the cache or the source."""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._sources.chunk_cache import ChunkCache
from hybrid_loader._sources.chunk_context import ChunkContext, Decode, current_context
from hybrid_loader._sources.fetches import AHEAD, RemoteChunk
from hybrid_loader._storage.files import FetchedRanges


class Remote(NamedTuple):
    """How to fetch the stored bytes of a source's chunks."""

    nbytes: np.ndarray
    """The stored size of each chunk, or 0 for a local one."""
    fetch: Callable[[int], FetchedRanges]


class Visit(NamedTuple):
    """A decoded chunk, and the requested records that it holds."""

    number: int
    chunk: Any
    """What `decode` returned. The cache shares it, so the user's code must get only copies."""
    places: np.ndarray
    """The places of this chunk's records among the requested indices."""
    offsets: np.ndarray
    """The places of those records within the chunk."""


class Chunks:
    """The chunks of one source, where chunk c has the records `edges[c]:edges[c + 1]`.

    If `edges` is an int, every chunk has that many records. Reads outside a loader use a cache that
    belongs to this object and has the default size.
    """

    def __init__(self, edges: Sequence[int] | np.ndarray | int, owner: object = None) -> None:
        self._owner = None if owner is None else weakref.ref(owner)
        self.edges: Any = edges if isinstance(edges, int) else np.asarray(edges, np.int64)
        self._own_cache, self._identity = ChunkCache(), object()

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunks, (self.edges,)

    def belong_to(self, source: object) -> bool:
        return self._owner is not None and self._owner() is source

    def visit(
        self, indices: np.ndarray, decode: Decode, remote: Remote | None = None
    ) -> Iterator[Visit]:
        """Yields each chunk that holds any of the indices, once, in no particular order."""
        context = current_context() or ChunkContext.in_order(self._own_cache)
        edges, busy = self.edges, []
        wanted: Iterable[tuple[int, np.ndarray, np.ndarray]] = split(edges, indices)
        if remote:
            wanted = list(wanted)
            self._start_fetches([number for number, _, _ in wanted], remote, context)
        for number, places, offsets in wanted:
            size = edges if isinstance(edges, int) else int(edges[number + 1] - edges[number])
            chunk = context.cache.get((self._identity, number), size, offsets, context.window)
            if chunk.decoding.locked():  # Another thread is decoding it, so it goes last.
                busy.append((number, chunk, places, offsets))
            else:
                yield Visit(number, context.decoded(chunk, number, decode), places, offsets)
        for number, chunk, places, offsets in busy:
            yield Visit(number, context.decoded(chunk, number, decode), places, offsets)

    def to_fetch(self, number: int, remote: Remote, cache: ChunkCache) -> RemoteChunk | None:
        """How to fetch a chunk, or None if it is local or the cache has it."""
        key, nbytes = (self._identity, number), int(remote.nbytes[number])
        if not (nbytes and cache.lacks(key)):
            return None
        return RemoteChunk(key, nbytes, functools.partial(remote.fetch, number))

    def close(self) -> None:
        self._own_cache.clear()

    def _start_fetches(self, numbers: list[int], remote: Remote, context: ChunkContext) -> None:
        def missing(numbers: Iterable[int]) -> list[RemoteChunk]:
            found = (self.to_fetch(number, remote, context.cache) for number in numbers)
            return [x for x in found if x and x.key not in context.failures]

        if len(now := missing(numbers)) > 1:
            context.cache.fetches.need_now(now)
        if numbers and context.runs_read is not None:
            # It is unknown where this pass will end, so fetch ahead by only a quarter of the chunks
            # that it has read in a row.
            run = context.runs_read.get(self._identity, range(0))
            first = run.start if run and numbers[0] in (run[-1], run.stop) else numbers[0]
            if (new := range(first, numbers[-1] + 1)) != run:
                context.runs_read[self._identity] = new
                stop = min(new.stop + min(len(new) // 4, AHEAD), len(remote.nbytes))
                context.cache.fetches.need_later(missing(range(new.stop, stop)))


def locate(edges: np.ndarray, index: int) -> tuple[int, int]:
    """The number of the chunk that holds an index, and the index's offset within that chunk."""
    number = int(edges.searchsorted(index, side="right")) - 1
    return number, int(index - edges[number])


def split(
    edges: np.ndarray | int, indices: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Groups the indices by the chunk that holds them.

    For each chunk that has any, it yields the chunk's number, their places among the indices, and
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
