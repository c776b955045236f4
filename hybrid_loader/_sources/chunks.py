"""Reading records through the chunks that hold them."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import TracebackType
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._core.errors import Raised, pass_on_interrupt
from hybrid_loader._sources.chunk_cache import Access, ChunkCache, Entry, Run

Decode = Callable[[int], tuple[Any, int]]
"""Gives the chunk with a number, in any form but None, and the bytes that it takes."""


@dataclasses.dataclass
class Reading:
    """A loader's task. It reaches a source this way even from inside the user's dataset."""

    cache: ChunkCache
    run: Run
    parts: Sequence[Access] = ()
    """How each source of a mixture is read."""
    failures: dict[Hashable, tuple[BaseException, TracebackType | None]] = dataclasses.field(
        default_factory=dict
    )
    """The search for a culprit must not decode a damaged chunk for each record."""

    @contextlib.contextmanager
    def of(self, records: int) -> Iterator[None]:
        """So many records are read inside."""
        outer, _local.reading = _local.reading, self
        self.run.clock += records
        try:
            yield
        finally:
            _local.reading = outer
        self.cache.trim(self.run)

    def each(self, records: Iterator[Any]) -> Iterator[Any]:
        """Has each of these records read inside."""
        while True:
            with self.of(1):
                record = next(records)
            yield record

    def part(self, number: int) -> "Reading":
        """For one source of a mixture."""
        run = self.cache.run(self.run.name, self.parts[number], number)
        return Reading(self.cache, run, (), self.failures)


class _Local(threading.local):
    reading: Reading | None = None


_local = _Local()


def current_reading() -> Reading | None:
    """None outside a loader, as in `source[i]`."""
    return _local.reading


class Visit(NamedTuple):
    number: int
    chunk: Any
    """As `decode` gave it, or `Raised`. It is shared, so no part of it may reach the user."""
    places: np.ndarray
    """Which of the indices lie in it, ascending."""
    offsets: np.ndarray
    """Where they lie, from its first record."""


class Chunks:
    """The chunks of one source, where chunk c has the records `edges[c]:edges[c + 1]`.

    An int stands for chunks of that many records each. Outside a loader it has a cache of its
    own, of the default size.
    """

    def __init__(self, edges: Sequence[int] | np.ndarray | int) -> None:
        self.edges: Any = edges if isinstance(edges, int) else np.asarray(edges, np.int64)
        self._own, self._name = ChunkCache(), object()

    def __reduce__(self) -> tuple[Any, ...]:
        return Chunks, (self.edges,)

    def visit(self, indices: np.ndarray, decode: Decode) -> Iterator[Visit]:
        """Each chunk that holds some of the indices, once, in no promised order."""
        reading = _local.reading or Reading(self._own, Run(Access(in_order=True)))
        waiting, edges = [], self.edges
        for number, places, offsets in split(edges, indices):
            size = edges if isinstance(edges, int) else int(edges[number + 1] - edges[number])
            key = self._name, number
            entry = reading.cache.entry(key, size, offsets, reading.run)
            if entry.value is None and entry.decoding.locked():  # Another thread is at it.
                waiting.append((number, key, entry, places, offsets))
            else:
                yield Visit(number, _chunk(reading, key, entry, number, decode), places, offsets)
        for number, key, entry, places, offsets in waiting:
            yield Visit(number, _chunk(reading, key, entry, number, decode), places, offsets)

    def close(self) -> None:
        self._own.clear()


def split(
    edges: np.ndarray | int, indices: np.ndarray
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """For each run between two edges that has some of the indices: its number, their places
    among the indices, and their offsets in it."""
    if isinstance(edges, int):
        numbers, offsets = np.divmod(indices, edges)
    else:
        numbers = edges.searchsorted(indices, side="right") - 1
        offsets = indices - edges[numbers]
    order = numbers.argsort(kind="stable")
    numbers, offsets = numbers[order], offsets[order]
    starts = np.flatnonzero(np.diff(numbers, prepend=-1))
    stops = [*starts[1:].tolist(), len(order)]
    for number, start, stop in zip(numbers[starts].tolist(), starts.tolist(), stops, strict=False):
        yield number, order[start:stop], offsets[start:stop]


def _chunk(reading: Reading, key: Hashable, entry: Entry, number: int, decode: Decode) -> Any:
    if entry.value is None and key not in reading.failures:
        with entry.decoding:
            try:
                if entry.value is None:
                    reading.cache.fill(key, entry, *decode(number), reading.run)
            except BaseException as error:
                pass_on_interrupt(error)
                reading.failures[key] = error, error.__traceback__
    if entry.value is not None:
        return entry.value
    failure, traceback = reading.failures[key]
    return Raised(failure.with_traceback(traceback))
