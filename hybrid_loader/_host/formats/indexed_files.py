"""Reading files through an index of offsets, by whole chunks or record by record."""

import abc
import collections
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hybrid_loader._host.errors import Raised
from hybrid_loader._host.formats.file_index import FileIndex, Layout, Table
from hybrid_loader._host.sources import chunks
from hybrid_loader._host.sources.arrays import rows_at_once
from hybrid_loader._host.sources.base import Source
from hybrid_loader._host.storage import urls
from hybrid_loader._host.storage.files import File

_RECORDS_AT_ONCE = 2048

Raw = tuple[bytes, memoryview] | Raised
"""A record's bytes and its label."""


def index_files(files: Sequence[File], layout: Layout) -> tuple[list[FileIndex], list[Any]]:
    """The index of each file, and the notes of each scan."""
    each: Any = urls.at_once if any(file.is_remote for file in files) else map
    indices, notes = zip(*each(lambda file: FileIndex.of(file, layout), files), strict=True)
    return list(indices), list(notes)


class IndexedFiles(Source):
    """A format gives a `Layout` that finds its records, and `_parse` and `_place` for each."""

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
    def _parse(self, data: bytes, label: memoryview) -> Any:
        """A new record."""

    @abc.abstractmethod
    def _place(self, label: memoryview) -> str: ...

    @property
    def _paths(self) -> list[str]:
        return [index.file.path for index in self._indices]

    def read(self, indices: Sequence[int]) -> Iterator[Any]:
        parse = self._parse
        for first in range(0, len(indices), self._at_once):
            for raw in self._fetch(np.array(indices[first : first + self._at_once], np.int64)):
                try:
                    record = parse(*raw) if type(raw) is tuple else raw
                except Exception as error:
                    record = Raised(error)
                yield record

    read_copies = read

    def file_of(self, index: int) -> str:
        return self._owners[self._chunk_of(index)][0].file.path

    def place_of(self, index: int) -> str | None:
        number = self._chunk_of(index)
        try:
            table = self._table(number)
        except (OSError, ValueError):  # The error that is being described says why.
            return None
        return self._place(table[[index - self._chunks.edges[number]]][0][2])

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

    def _fetch(self, indices: np.ndarray) -> list[Raw]:
        numbers, reading = self._chunk_of(indices), chunks.current_reading()
        whole = self._compressed[numbers]
        if reading and reading.run.access.lifetime is not None:
            whole[:] = True
        elif reading and self._nbytes <= reading.cache.memory:
            whole |= self._remote[numbers]
        raws: list[Any] = [None] * len(indices)
        for fetch, chosen in (self._from_chunks, whole), (self._from_files, ~whole):
            if (places := np.flatnonzero(chosen)).size:
                for among, found in fetch(indices[places]):
                    for place, raw in zip(places[among].tolist(), found, strict=True):
                        raws[place] = raw
        return raws

    def _from_chunks(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, Sequence[Raw]]]:
        for _, chunk, places, offsets in self._chunks.visit(indices, self._load):
            if type(chunk) is Raised:
                yield places, [chunk] * len(places)
            else:
                data, table = chunk
                yield places, [(data[start:stop], label) for start, stop, label in table[offsets]]

    def _load(self, number: int) -> tuple[tuple[bytes, Table], int]:
        index, within = self._owners[number]
        table, data = index.table(within), index.contents(within)
        return (data, table), len(data) + table.nbytes

    def _from_files(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, Sequence[Raw]]]:
        by_file = collections.defaultdict(list)
        for part in chunks.split(self._chunks.edges, indices):
            by_file[self._owners[part[0]][0]].append(part)
        each: Any = urls.at_once if self._is_remote else map
        return each(self._from_file, list(by_file.items()))

    def _from_file(self, wanted: tuple[FileIndex, list[Any]]) -> tuple[np.ndarray, Sequence[Raw]]:
        index, parts = wanted
        places = np.concatenate([places for _, places, _ in parts])
        spans, labels = [], []
        try:
            for number, _, offsets in parts:
                first = index.stretches[self._owners[number][1]].start
                for start, stop, label in self._table(number)[offsets]:
                    spans.append((first + start, first + stop))
                    labels.append(label)
            return places, list(zip(index.file.read_spans(spans), labels, strict=True))
        except (OSError, ValueError) as error:
            return places, [Raised(error)] * len(places)
