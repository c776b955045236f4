"""Several sources, one after another."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hybrid_loader._combine.base import Combined, MadeOf, finite, is_ordered
from hybrid_loader._combine.joined import Joined
from hybrid_loader._sources import chunks
from hybrid_loader._sources.arrays import new_array
from hybrid_loader._sources.old import Empty, Source

_RECORDS_AT_ONCE = 256


class Concat(Combined):
    def __init__(self, sources: Sequence[Source], keys: Sequence[Any], mixed: bool = False) -> None:
        """If they are `mixed`, each source goes through its chunks at its own pace."""
        self._keys, self._mixed = tuple(keys), mixed
        if (total := sum(map(len, sources))) >= 2**63:
            raise ValueError(f"the sources have {total} records together, past the limit of 2^48.")
        self.starts = np.cumsum([0, *map(len, sources)])
        super().__init__(sources, total)

    def __repr__(self) -> str:
        return f"concat({list(self.sources)!r})"

    def read_each(self, indices: Sequence[int]) -> Iterator[Any]:
        return self._read(indices, copies=False)

    def read_copies(self, indices: Sequence[int]) -> Iterator[Any]:
        return self._read(indices, copies=True)

    def gather(self, indices: np.ndarray, empty: Empty) -> Any:
        joined = Joined(len(indices), empty)
        for number, places, own in chunks.split(self.starts, indices):
            with self._reading(number, len(own)):
                if len(own) == len(indices):
                    return self.sources[number].gather(own, empty)
                joined.add(places, self.sources[number].gather(own, new_array))
        return joined.batch()

    def listed(self) -> Sequence[Any] | None:
        found = [source.listed() for source in self.sources if len(source)]
        lists = [records for records in found if records is not None]
        return list(itertools.chain(*lists)) if len(lists) == len(found) else None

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
            for inner, own in source.parts() or [("", range(len(source)))]:
                where = f"{inner} of part {key!r}" if inner else f"part {key!r}"
                found.append((where, range(start + own.start, start + own.stop)))
        return found

    def check_plain(self, x64: bool) -> None:
        for source in self.sources:
            source.check_plain(x64)

    def file_of(self, index: int) -> str | None:
        number, own = self._find(index)
        return self.sources[number].file_of(own)

    def place_of(self, index: int) -> str:
        number, own = self._find(index)
        place = self.sources[number].place_of(own) or f"record {own}"
        return f"{place} of part {self._keys[number]!r}"

    def chunk_edges(self) -> np.ndarray | None:
        """A part that has no chunks is cut into some as long as the others' longest."""
        if not (size := self.longest_chunk()):
            return None
        found = []
        for source, start in zip(self.sources, self.starts, strict=False):
            edges = source.chunk_edges()
            found.append(start + (np.arange(0, len(source), size) if edges is None else edges[:-1]))
        return np.concatenate([*found, self.starts[-1:]])

    def longest_chunk(self) -> int:
        return max(source.longest_chunk() for source in self.sources)

    def _made_of(self, index: int) -> MadeOf:
        number, own = self._find(index)
        return MadeOf(self.sources[number], [own], (self._keys[number],))

    def _find(self, index: int) -> tuple[int, int]:
        number = int(self.starts.searchsorted(index, side="right")) - 1
        return number, index - int(self.starts[number])

    def _reading(self, number: int, records: int) -> contextlib.AbstractContextManager[Any]:
        reading = self._own_reading(number)
        return reading.of(records) if reading else contextlib.nullcontext()

    def _own_reading(self, number: int) -> chunks.Reading | None:
        reading = chunks.current_reading() if self._mixed else None
        return reading.part(number) if reading and reading.parts else None

    def _read(self, indices: Sequence[int], copies: bool) -> Iterator[Any]:
        size = max(1, len(indices)) if self.reads_batches else _RECORDS_AT_ONCE
        for start in range(0, len(indices), size):
            wanted = np.array(indices[start : start + size], np.int64)
            readers: list[Any] = [None] * len(wanted)
            for number, places, own in chunks.split(self.starts, wanted):
                source = self.sources[number]
                records = (source.read_copies if copies else source.read_each)(own.tolist())
                reading = self._own_reading(number)
                reader = reading.each(records) if reading else records
                for place in places.tolist():
                    readers[place] = reader
            yield from map(next, readers)


def open_parts(sources: Any, caller: str) -> tuple[list[Source], list[Any]]:
    """The sources of a list or a dict, and their keys."""
    is_one = hasattr(sources, "__getitem__") and not isinstance(sources, list | tuple | Mapping)
    if is_one or not is_ordered(sources):
        raise TypeError(f"{caller} takes a list of sources, but got a {type(sources).__name__}.")
    named = dict(sources if isinstance(sources, Mapping) else enumerate(sources))
    if not named:
        raise ValueError(f"{caller} needs at least one source.")
    return [finite(x, f"part {name!r} of {caller}") for name, x in named.items()], list(named)


def concat(sources: Iterable[Any]) -> Concat:
    """The records of several finite sources, one source after another.

    >>> len(concat([np.arange(3), [7, 8]]))
    5
    """
    return Concat(*open_parts(sources, "hl.concat"))
