"""Reading files through an index of offsets, by whole chunks or record by record."""

import abc
import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._core.errors import Raised
from hybrid_loader._formats.file_index import FileIndex, Layout, Table
from hybrid_loader._sources import chunks
from hybrid_loader._sources.arrays import rows_at_once
from hybrid_loader._sources.old import Source
from hybrid_loader._storage import urls
from hybrid_loader._storage.files import File

_RECORDS_AT_ONCE = 2048


class Fetched(NamedTuple):
    """Records of one chunk or file, not yet parsed."""

    places: np.ndarray
    """Where they go among the records that were asked for."""
    contents: list[bytes] | Raised
    labels: Iterable[bytes] = ()


def index_files(files: Sequence[File], layout: Layout) -> tuple[list[FileIndex], list[Any]]:
    """The index of each file, and the notes of each scan."""
    each: Any = urls.at_once if any(file.is_remote for file in files) else map
    indices, notes = zip(*each(lambda file: FileIndex.of(file, layout), files), strict=True)
    return list(indices), list(notes)


class IndexedFiles(Source):
    """A format gives a `Layout` that finds its records, and `_parse` and `_place`."""

    def __init__(self, indices: Sequence[FileIndex]) -> None:
        self._indices = indices
        self._owners = [(x, number) for x in indices for number in range(len(x.stretches))]
        stretches = [stretch for index in indices for stretch in index.stretches]
        self._chunks = chunks.Chunks(np.cumsum([0, *(x.records for x in stretches)]))
        self._tables: dict[int, Table] = {}
        self.num_records = int(self._chunks.edges[-1])
        self._is_remote = any(index.file.is_remote for index in indices)
        self._compressed = np.array([index.is_compressed for index, _ in self._owners])
        self._remote = np.array([index.file.is_remote for index, _ in self._owners])
        self.decodes_chunks = self._is_remote or bool(self._compressed.any())
        self._nbytes = sum(x.stop - x.start + x.table_stop - x.table_start for x in stretches)
        self._at_once = min(_RECORDS_AT_ONCE, rows_at_once(self._nbytes // self.num_records))

    @abc.abstractmethod
    def _parse(self, contents: list[bytes], labels: Iterable[bytes]) -> list[Any]:
        """New records. The labels cost nothing unless they are iterated."""

    @abc.abstractmethod
    def _place(self, label: bytes) -> str: ...

    @property
    def _paths(self) -> list[str]:
        return [index.file.path for index in self._indices]

    def read_each(self, indices: Sequence[int]) -> Iterator[Any]:
        starts = range(0, len(indices), self._at_once)
        runs = (np.array(indices[x : x + self._at_once], np.int64) for x in starts)
        return itertools.chain.from_iterable(map(self._read_together, runs))

    read_copies = read_each

    def file_of(self, index: int) -> str:
        return self._owners[self._chunk_of(index)][0].file.path

    def place_of(self, index: int) -> str | None:
        try:
            return self._place(self._label(index))
        except (OSError, ValueError):  # The error that is being described says why.
            return None

    def chunk_edges(self) -> np.ndarray:
        return self._chunks.edges

    def close(self) -> None:
        self._chunks.close()
        self._tables.clear()

    def _chunk_of(self, index: Any) -> Any:
        return self._chunks.edges.searchsorted(index, side="right") - 1

    def _table(self, number: int) -> Table:
        if (table := self._tables.get(number)) is None:
            index, within = self._owners[number]
            table = self._tables[number] = index.table(within)
        return table

    def _label(self, index: int) -> bytes:
        number = self._chunk_of(index)
        return self._table(number).labels(np.array([index - self._chunks.edges[number]]))[0]

    def _read_together(self, indices: np.ndarray) -> list[Any]:
        whole = self._by_chunk(self._chunk_of(indices))
        records: list[Any] = []
        places = []
        for fetch, chosen in (self._from_chunks, whole), (self._from_files, ~whole):
            if (among := np.flatnonzero(chosen)).size:
                for part in fetch(indices[among]):
                    places.append(among[part.places])
                    records += self._records(part, indices[places[-1]])
        return [records[place] for place in np.concatenate(places).argsort().tolist()]

    def _by_chunk(self, numbers: np.ndarray) -> np.ndarray:
        """For records of these chunks, whether to fetch the whole chunk."""
        reading = chunks.current_reading()
        if reading and reading.run.access.lifetime is not None:
            return np.ones(len(numbers), bool)
        fits = reading is not None and self._nbytes <= reading.cache.memory
        return self._compressed[numbers] | (self._remote[numbers] & fits)

    def _records(self, part: Fetched, indices: np.ndarray) -> list[Any]:
        if isinstance(part.contents, Raised):
            return [part.contents] * len(indices)
        with contextlib.suppress(ValueError, RecursionError):
            return self._parse(part.contents, part.labels)
        return list(map(self._record_alone, part.contents, indices.tolist()))

    def _record_alone(self, content: bytes, index: int) -> Any:
        label = self._label(index)
        try:
            return self._parse([content], [label])[0]
        except (ValueError, RecursionError) as error:
            return Raised(ValueError(f"{self.file_of(index)}, {self._place(label)}: {error}"))

    def _from_chunks(self, indices: np.ndarray) -> Iterator[Fetched]:
        for _, chunk, places, offsets in self._chunks.visit(indices, self._load):
            if type(chunk) is Raised:
                yield Fetched(places, chunk)
            else:
                data, table = chunk
                contents = [data[start : start + size] for start, size in table.spans(offsets)]
                yield Fetched(places, contents, _labels([(table, offsets)]))

    def _load(self, number: int) -> tuple[tuple[bytes, Table], int]:
        index, within = self._owners[number]
        table, data = index.table(within), index.contents(within)
        return (data, table), len(data) + table.nbytes

    def _from_files(self, indices: np.ndarray) -> Iterable[Fetched]:
        by_file = collections.defaultdict(list)
        for part in chunks.split(self._chunks.edges, indices):
            by_file[self._owners[part[0]][0]].append(part)
        each: Any = urls.at_once if self._is_remote else map
        return each(self._from_file, list(by_file.items()))

    def _from_file(self, wanted: tuple[FileIndex, list[Any]]) -> Fetched:
        index, parts = wanted
        places = np.concatenate([places for _, places, _ in parts])
        spans, tables = [], []
        try:
            for number, _, offsets in parts:
                table, first = self._table(number), index.stretches[self._owners[number][1]].start
                spans += [(first + x, first + x + size) for x, size in table.spans(offsets)]
                tables.append((table, offsets))
            return Fetched(places, index.file.read_ranges(spans), _labels(tables))
        except (OSError, ValueError) as error:
            return Fetched(places, Raised(error))


def _labels(tables: list[tuple[Table, np.ndarray]]) -> Iterator[bytes]:
    for table, offsets in tables:
        yield from table.labels(offsets)
