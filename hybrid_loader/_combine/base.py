"""What every source that is made of others has in common."""

import abc
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._combine.fingerprints import fingerprint_of
from hybrid_loader._core.arguments import integer
from hybrid_loader._formats.array_columns import Columns
from hybrid_loader._formats.datasets import RecordList, Records
from hybrid_loader._formats.detection import open_source
from hybrid_loader._sources.arrays import LazyArray
from hybrid_loader._sources.chunk_cache import ChunkCache
from hybrid_loader._sources.chunk_context import ChunkContext
from hybrid_loader._sources.source import Source, walk


class Endless:
    """An endless mixture. A loader takes it, but no other source can be made from it."""


class TooManyChunksError(ValueError):
    """A source has more chunks than the limit, so their edges are not listed."""


@dataclasses.dataclass(frozen=True)
class Provenance:
    """A record of one of the sources that the user began with: `source[index]` reads it.

    Attributes:
        row: The position of the index that led to this record, which is its row in the batch.
        parts: The key of its part in each `mix` and `concat`, from the outermost inwards.
        index: Its index in `source`, before any `split`, `subset`, `mapped` or `pack`.
        file: The file that holds it, or None.
    """

    row: int
    parts: tuple[Any, ...]
    index: int
    file: str | None
    source: Source = dataclasses.field(repr=False, compare=False)


class Drawn(NamedTuple):
    """The records of one source that go into some records of a combined one."""

    source: Source
    places: np.ndarray
    """For each of these records, the position of the combined record that it goes into."""
    indices: np.ndarray


class Combined(Source):
    """A source whose records are made from those of others."""

    def __init__(self, sources: Sequence[Source], num_records: int) -> None:
        self.sources, self._num_records = tuple(sources), num_records

    def __len__(self) -> int:
        return self._num_records

    @functools.cached_property
    def digest(self) -> str:
        """A digest of the options that decide which records this source makes from its sources."""
        return ""

    def inner_sources(self) -> Sequence[Source]:
        return self.sources

    def fingerprint(self) -> str | None:
        """The fingerprint of the only inner source, combined with `digest`."""
        (source,) = self.sources
        inner = source.fingerprint()
        return inner if inner is None or not self.digest else fingerprint_of([self.digest, inner])

    def longest_chunk(self) -> int:
        try:
            return super().longest_chunk()
        except TooManyChunksError:  # Only a `ChunkShuffle` needs the edges.
            return max(source.longest_chunk() for source in self.sources)

    def close(self) -> None:
        for source in self.sources:
            source.close()

    def parts(self) -> list[tuple[str, range]]:
        """The name and the index range of each part of a `concat` that this source is made of."""
        return []

    def provenance(self, indices: Any) -> list[Provenance]:
        """Where the records at these indices come from, one entry for each segment if packed.

        It accepts the result of `Loader.indices`, and ignores -1. It reads no record.
        """
        found: list[Provenance] = []
        for row, index in enumerate(np.ravel(indices).tolist()):
            if integer("an index", index, -1, len(self) - 1) >= 0:
                found += self._provenance(row, index, ())
        return found

    @abc.abstractmethod
    def drawn_from(self, indices: np.ndarray) -> Iterator[Drawn]:
        """The records of its sources from which the records at these indices are made."""

    def _part_keys(self, index: int) -> tuple[Any, ...]:
        """What this source adds to `Provenance.parts` for one of its records."""
        return ()

    def _provenance(self, row: int, index: int, outer: tuple[Any, ...]) -> Iterator[Provenance]:
        parts = outer + self._part_keys(index)
        for source, _, indices in self.drawn_from(np.array([index])):
            for own in indices.tolist():
                if isinstance(source, Combined):
                    yield from source._provenance(row, own, parts)
                else:
                    yield Provenance(row, parts, own, source.file_of(own), source)


class Selection(Combined):
    """A combined source that only maps indices, and hands on its sources' records unchanged."""


def trace(source: Source, indices: np.ndarray) -> Iterator[Drawn]:
    """Follows these records down to the sources that the user began with. It reads none."""
    if not isinstance(source, Combined):
        yield Drawn(source, np.arange(len(indices)), indices)
        return
    for inner, places, own in source.drawn_from(indices):
        for drawn in trace(inner, own):
            yield drawn._replace(places=places[drawn.places])


def parts_of(source: Source) -> list[tuple[str, range]]:
    return source.parts() if isinstance(source, Combined) else []


def is_listed(source: Source) -> bool:
    """True if all its records lie in plain lists, so that reading them costs nothing."""
    return all(isinstance(x, RecordList | Selection) for x in walk(source))


def is_in_memory(source: Source) -> bool:
    """True if a read neither waits on a file nor runs the user's code."""
    return all(
        isinstance(x, RecordList | Selection)
        or (isinstance(x, Columns | LazyArray) and x.is_in_memory)
        for x in walk(source)
    )


def one_pass(source: Source) -> ChunkContext:
    """The context for reading a source in order outside a loader. It caches only a few chunks."""
    return ChunkContext.in_order(ChunkCache(), source.longest_chunk() or None)


def finite(given: Any, name: str) -> Source:
    """Opens the user's object as a source that has a length. Error messages call it `name`."""
    try:
        source = None if isinstance(given, Endless) else open_source(given)
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None
    if not isinstance(source, Source) or (isinstance(source, Records) and source.is_endless):
        raise TypeError(
            f"{name} has no length: it is a stream, an endless dataset or a mixture. Pass a finite "
            "source, and call hl.mix last."
        )
    return source


def is_ordered(values: Any) -> bool:
    """True for any iterable but a set, which loses the order in which the user wrote it."""
    return isinstance(values, Iterable) and not isinstance(values, set | frozenset)
