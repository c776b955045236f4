"""Several sources, one after another."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hybrid_loader._combine.base import (
    Drawn,
    Selection,
    TooManyChunksError,
    finite,
    is_listed,
    is_ordered,
    parts_of,
)
from hybrid_loader._combine.classes import check_same_classes
from hybrid_loader._combine.fingerprints import fingerprint_of, stable_name
from hybrid_loader._core.buffers import Buffers
from hybrid_loader._order.chunks import MAX_CHUNKS
from hybrid_loader._sources import chunks, results
from hybrid_loader._sources.chunk_context import current_context
from hybrid_loader._sources.joining import join
from hybrid_loader._sources.source import Source


class Concat(Selection):
    def __init__(self, sources: Sequence[Source], keys: Sequence[Any], mixed: bool = False) -> None:
        """`mixed` is true in an `hl.mix`, where each source has its own chunks open."""
        self._keys, self._mixed = tuple(keys), mixed
        if (total := sum(map(len, sources))) >= 2**63:
            raise ValueError(f"the sources have {total} records together, past the limit of 2^48.")
        self.starts = np.cumsum([0, *map(len, sources)])
        super().__init__(sources, total)

    def __repr__(self) -> str:
        return f"concat({list(self.sources)!r})"

    def read(self, indices: np.ndarray) -> Any:
        wanted = list(chunks.split(self.starts, indices))
        if len(wanted) == 1 and not self._mixed:
            number, _, own = wanted[0]
            return self.sources[number].read(own)
        return join(self._read_parts(wanted), len(indices))

    def fingerprint(self) -> str:
        """Never None, even if no part has one, since the names and sizes of the parts count."""
        parts = zip(self._keys, self.sources, strict=True)
        return fingerprint_of([[stable_name(key), len(x), x.fingerprint()] for key, x in parts])

    def drawn_from(self, indices: np.ndarray) -> Iterator[Drawn]:
        for number, places, own in chunks.split(self.starts, indices):
            yield Drawn(self.sources[number], places, own)

    def lengths_of(self, indices: np.ndarray) -> np.ndarray | None:
        found = np.empty(len(indices), np.int64)
        for number, places, own in chunks.split(self.starts, indices):
            if (lengths := self.sources[number].lengths_of(own)) is None:
                return None
            found[places] = lengths
        return found

    def parts(self) -> list[tuple[str, range]]:
        found = []
        for key, source, start in zip(self._keys, self.sources, self.starts.tolist(), strict=False):
            for inner, own in parts_of(source) or [("", range(len(source)))]:
                where = f"{inner} of part {key!r}" if inner else f"part {key!r}"
                found.append((where, range(start + own.start, start + own.stop)))
        return found

    def file_of(self, index: int) -> str | None:
        number, own = chunks.locate(self.starts, index)
        return self.sources[number].file_of(own)

    def place_of(self, index: int) -> str:
        number, own = chunks.locate(self.starts, index)
        place = self.sources[number].place_of(own) or f"record {own}"
        return f"{place} of part {self._keys[number]!r}"

    def chunk_edges(self) -> np.ndarray | None:
        """A part without chunks is cut into chunks as long as the longest of the other parts."""
        if not (size := self.longest_chunk()):
            return None
        fewest = sum(len(x) // (x.longest_chunk() or size) for x in self.sources)
        if fewest > MAX_CHUNKS:
            raise TooManyChunksError(
                f"the concat has at least {fewest} chunks, past ChunkShuffle's limit of 2^24. Give "
                f"ChunkShuffle a size of at least {-(-len(self) // MAX_CHUNKS)} records."
            )
        found = []
        for source, start in zip(self.sources, self.starts, strict=False):
            edges = source.chunk_edges()
            found.append(start + (np.arange(0, len(source), size) if edges is None else edges[:-1]))
        return np.concatenate([*found, self.starts[-1:]])

    def longest_chunk(self) -> int:
        return max(source.longest_chunk() for source in self.sources)

    def _part_keys(self, index: int) -> tuple[Any, ...]:
        return (self._keys[chunks.locate(self.starts, index)[0]],)

    @functools.cached_property
    def _listed(self) -> list[bool]:
        return list(map(is_listed, self.sources))

    def _read_parts(self, wanted: list[Any]) -> Iterator[tuple[np.ndarray, Any]]:
        """Reads each part, and gives the positions of its records together with the records."""
        mixture = current_context() if self._mixed else None
        for number, places, own in wanted:
            with contextlib.ExitStack() as stack:
                if mixture and mixture.parts:
                    stack.enter_context(mixture.part(number).of(len(own)))
                if len(wanted) > 1:
                    # These arrays vary in size, and would evict the loader's reusable buffers.
                    stack.enter_context(Buffers().serving())
                # Two parts may read from one source, which may fill one buffer for both.
                copy = len(wanted) > 1 and not self._listed[number]
                result = results.settled(self.sources[number].read(own), len(own), copy=copy)
            yield places, result


def open_parts(sources: Any, caller: str) -> tuple[list[Source], list[Any]]:
    """The sources of a list or a dict, and their keys."""
    is_one = hasattr(sources, "__getitem__") and not isinstance(sources, list | tuple | Mapping)
    if is_one or not is_ordered(sources):
        raise TypeError(f"{caller} takes a list of sources, but got a {type(sources).__name__}.")
    named = dict(sources if isinstance(sources, Mapping) else enumerate(sources))
    if not named:
        raise ValueError(f"{caller} needs at least one source.")
    opened = {name: finite(x, f"part {name!r} of {caller}") for name, x in named.items()}
    check_same_classes(opened, caller)
    return list(opened.values()), list(opened)


def concat(sources: Iterable[Any]) -> Concat:
    """The records of several finite sources, one source after another.

    >>> len(concat([np.arange(3), [7, 8]]))
    5
    """
    return Concat(*open_parts(sources, "hl.concat"))
