"""Reading files through their indexes, record by record or by whole chunks."""

import abc
import collections
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from hybrid_loader._core import limits
from hybrid_loader._formats.bounded_reads import read_bounded
from hybrid_loader._formats.file_index import FileIndex, Location
from hybrid_loader._sources import chunks, results
from hybrid_loader._sources.chunked import ChunkedSource
from hybrid_loader._sources.joining import join
from hybrid_loader._sources.source import Source
from hybrid_loader._storage import urls
from hybrid_loader._storage.compression import open_contents

MakeRecords = Callable[[list[bytes], list[Location]], list[Any]]


class IndexedFiles(Source):
    """The records of several files in turn. A format says what a record's bytes and label mean.

    A record is fetched alone where that is cheap, and else taken from its whole chunk.
    """

    def __init__(self, indexes: Sequence[FileIndex]) -> None:
        self._indexes = indexes
        self._whole_chunks = _WholeChunks(indexes, self._make_records)
        self._owners, self._edges = self._whole_chunks.owners, self._whole_chunks.chunk_edges()
        self._is_compressed = np.array([index.is_compressed for index, _ in self._owners])
        self._is_remote = np.array([index.file.is_remote for index, _ in self._owners])
        self._has_urls = any(index.file.is_remote for index in indexes)
        every = [chunk for index in indexes for chunk in index.chunks]
        self._nbytes = sum(x.stop - x.start + x.table_stop - x.table_start for x in every)
        self._tables: dict[int, bytes] = {}

    @staticmethod
    @abc.abstractmethod
    def _make_records(contents: list[bytes], locations: list[Location]) -> list[Any]:
        """The records, as the chunk cache keeps them. A bad record must not make it raise."""

    @abc.abstractmethod
    def _place(self, label: bytes) -> str: ...

    def __len__(self) -> int:
        return int(self._edges[-1])

    def read(self, indices: np.ndarray) -> Iterable[Any]:
        return read_bounded(self._read_together, indices, self._nbytes // len(self))

    def file_of(self, index: int) -> str:
        return self._owners[self._chunk_of(index)][0].file.path

    def place_of(self, index: int) -> str | None:
        number = self._chunk_of(index)
        try:
            ((_, _, label),) = self._locate(number, [index - self._edges[number]])
        except (OSError, ValueError):  # The error that is being described says why.
            return None
        return self._place(label)

    def chunk_edges(self) -> np.ndarray:
        return self._edges

    def inner_sources(self) -> Sequence[Source]:
        """A loader plans for chunks if it finds a `ChunkedSource`. Plain files need no plan."""
        return [self._whole_chunks] if self._has_urls or self._is_compressed.any() else []

    def close(self) -> None:
        self._whole_chunks.close()
        self._tables.clear()

    @property
    def _paths(self) -> list[str]:
        return [index.file.path for index in self._indexes]

    def _read_together(self, indices: np.ndarray) -> list[Any]:
        whole = self._wants_whole_chunk(indices)
        if whole.all():
            return self._whole_chunks.read(indices)
        if not whole.any():
            return self._fetch(indices)
        from_chunks = np.flatnonzero(whole), self._whole_chunks.read(indices[whole])
        fetched = np.flatnonzero(~whole), self._fetch(indices[~whole])
        return join([from_chunks, fetched], len(indices))

    def _wants_whole_chunk(self, indices: np.ndarray) -> np.ndarray:
        reading = chunks.current_reading()
        if reading and reading.pattern.lifetime is not None:
            return np.ones(len(indices), bool)  # The order goes through a few chunks at a time.
        numbers = self._chunk_of(indices)
        all_fit = reading is not None and self._nbytes <= reading.cache.memory
        return self._is_compressed[numbers] | (self._is_remote[numbers] & all_fit)

    def _fetch(self, indices: np.ndarray) -> list[Any]:
        """Reads only these records' bytes, with one call for each file."""
        by_file: dict[FileIndex, list[Location]] = collections.defaultdict(list)
        places = []
        for number, places_in_chunk, offsets in chunks.split(self._edges, indices):
            by_file[self._owners[number][0]] += self._locate(number, offsets.tolist())
            places.append(places_in_chunk)

        def fetch(index: FileIndex) -> list[Any]:
            contents = index.file.read_ranges([(start, stop) for start, stop, _ in by_file[index]])
            return self._make_records(contents, by_file[index])

        each: Any = urls.at_once if self._has_urls else map
        records = [record for fetched in each(fetch, list(by_file)) for record in fetched]
        return results.take(records, np.concatenate(places).argsort())

    def _locate(self, number: int, offsets: list[int]) -> list[Location]:
        index, within = self._owners[number]
        if (table := self._tables.get(number)) is None:
            table = self._tables[number] = index.table(within)
        return index.chunks[within].locate(table, offsets)

    def _chunk_of(self, index: Any) -> Any:
        return self._edges.searchsorted(index, side="right") - 1


class _WholeChunks(ChunkedSource):
    """The same records, through the loader's chunk cache."""

    _hl_copies_chunks = False

    def __init__(self, indexes: Sequence[FileIndex], make_records: MakeRecords) -> None:
        self.owners = [(index, within) for index in indexes for within in range(len(index.chunks))]
        """For each chunk, the index of its file and its number within that file."""
        self.chunk_sizes = [chunk.records for index in indexes for chunk in index.chunks]
        self._make_records = make_records

    def read_chunk(self, number: int) -> list[Any]:
        index, within = self.owners[number]
        chunk = index.chunks[within]
        locations = chunk.locate(index.table(within), range(chunk.records))
        if index.is_compressed:
            return self._make_records(_decompress(index, locations), locations)
        data, first = index.file.read(chunk.start, chunk.stop), chunk.start
        contents = [data[start - first : stop - first] for start, stop, _ in locations]
        return self._make_records(contents, locations)


def _decompress(index: FileIndex, locations: list[Location]) -> list[bytes]:
    """It goes record by record, so that a large file is not in memory twice."""
    contents = []
    with open_contents(index.file)[0] as file:
        for start, stop, _ in locations:
            file.seek(start)
            contents.append(file.read(stop - start))
        file.seek(limits.CHUNK_LIMIT)  # The file's checksum comes last.
    return contents
