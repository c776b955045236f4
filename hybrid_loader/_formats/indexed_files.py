"""Reading files through their indexes, record by record or by whole chunks."""

import abc
import collections
import hashlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from hybrid_loader._core import limits
from hybrid_loader._formats.bounded_reads import read_bounded
from hybrid_loader._formats.file_index import ChunkTable, FileIndex
from hybrid_loader._sources import chunks, results
from hybrid_loader._sources.chunked import ChunkedSource
from hybrid_loader._sources.joining import join
from hybrid_loader._sources.source import Source
from hybrid_loader._storage import urls
from hybrid_loader._storage.compression import open_contents
from hybrid_loader._storage.files import ByteRange

_RECORD_OVERHEAD = 128
"""The most bytes that Python's objects add to a record in the chunk cache."""
_RANGES_AT_ONCE = 2**14

RawRecords = Callable[[list[bytes], Iterable[bytes]], list[Any]]


class IndexedFiles(Source):
    """The records of several files in turn. A format says what a record's bytes and label mean.

    A record is fetched alone where that is cheap, and else taken from its whole chunk.
    """

    def __init__(self, indexes: Sequence[FileIndex]) -> None:
        self._indexes = indexes
        self._whole_chunks = _WholeChunks(indexes, self._raw_records)
        self._owners, self._edges = self._whole_chunks.owners, self._whole_chunks.chunk_edges()
        self._is_compressed = np.array([index.is_compressed for index, _ in self._owners])
        self._is_remote = np.array([index.file.is_remote for index, _ in self._owners])
        self._has_urls = any(index.file.is_remote for index in indexes)
        every = [chunk for index in indexes for chunk in index.chunks]
        self._nbytes = sum(x.stop - x.start + x.table_stop - x.table_start for x in every)
        self._tables: dict[int, ChunkTable] = {}

    @staticmethod
    @abc.abstractmethod
    def _raw_records(contents: list[bytes], labels: Iterable[bytes]) -> list[Any]:
        """What `_parse` needs of each record.

        The chunk cache keeps records unparsed, since they are then small and a bad one fails alone.
        """

    @abc.abstractmethod
    def _parse(self, raw_records: list[Any], indices: np.ndarray) -> list[Any]:
        """New records from raw ones. The indices are for errors."""

    @abc.abstractmethod
    def _place(self, label: bytes) -> str: ...

    def __len__(self) -> int:
        return int(self._edges[-1])

    def read(self, indices: np.ndarray) -> Iterable[Any]:
        return read_bounded(self._read_together, indices, self._nbytes // len(self))

    def fingerprint(self) -> str:
        return hashlib.sha256("".join(x.digest for x in self._indexes).encode()).hexdigest()

    def file_of(self, index: int) -> str:
        return self._owners[self._chunk_of(index)][0].file.path

    def place_of(self, index: int) -> str | None:
        number = self._chunk_of(index)
        try:
            (label,) = self._table(number).labels(np.array([index - self._edges[number]]))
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
        return self._parse(self._read_raw(indices), indices)

    def _read_raw(self, indices: np.ndarray) -> list[Any]:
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
        cached_size = self._nbytes + _RECORD_OVERHEAD * len(self)
        all_fit = reading is not None and cached_size <= reading.cache.memory
        return self._is_compressed[numbers] | (self._is_remote[numbers] & all_fit)

    def _fetch(self, indices: np.ndarray) -> list[Any]:
        """Reads only these records' bytes, with one call for each file."""
        by_file: dict[FileIndex, list[ByteRange]] = collections.defaultdict(list)
        places, labels = [], []
        for number, places_of_chunk, offsets in chunks.split(self._edges, indices):
            (index, within), table = self._owners[number], self._table(number)
            by_file[index] += table.ranges(offsets, index.chunks[within].start)
            places.append(places_of_chunk)
            labels.append(table.labels(offsets))
        each: Any = urls.at_once if self._has_urls else map
        fetched = each(lambda index: index.file.read_ranges(by_file[index]), list(by_file))
        records = self._raw_records(list(itertools.chain(*fetched)), itertools.chain(*labels))
        return results.take(records, np.concatenate(places).argsort())

    def _table(self, number: int) -> ChunkTable:
        if (table := self._tables.get(number)) is None:
            index, within = self._owners[number]
            table = self._tables[number] = index.table(within)
        return table

    def _chunk_of(self, index: Any) -> Any:
        return self._edges.searchsorted(index, side="right") - 1


class _WholeChunks(ChunkedSource):
    """The raw records, through the loader's chunk cache."""

    _hl_copies_chunks = False

    def __init__(self, indexes: Sequence[FileIndex], raw_records: RawRecords) -> None:
        self.owners = [(index, within) for index in indexes for within in range(len(index.chunks))]
        """For each chunk, the index of its file and its number within that file."""
        self.chunk_sizes = [chunk.records for index in indexes for chunk in index.chunks]
        self._raw_records = raw_records

    def read_chunk(self, number: int) -> list[Any]:
        index, within = self.owners[number]
        chunk, table = index.chunks[within], index.table(within)
        offsets = np.arange(chunk.records)
        if index.is_compressed:
            contents = _decompress(index, table, offsets)
        else:
            data = index.file.read(chunk.start, chunk.stop)
            contents = [data[start:stop] for start, stop in table.ranges(offsets)]
        return self._raw_records(contents, table.labels(offsets))


def _decompress(index: FileIndex, table: ChunkTable, offsets: np.ndarray) -> list[bytes]:
    """It goes record by record, so that neither the file nor all its ranges are held as well."""
    contents = []
    with open_contents(index.file)[0] as file:
        for some in np.array_split(offsets, len(offsets) // _RANGES_AT_ONCE + 1):
            for start, stop in table.ranges(some, index.chunks[0].start):
                file.seek(start)
                contents.append(file.read(stop - start))
        file.seek(limits.CHUNK_LIMIT)  # The file's checksum comes last.
    return contents
