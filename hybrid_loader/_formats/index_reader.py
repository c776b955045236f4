"""Reading files through their indexes, record by record or by whole chunks."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from hybrid_loader._core import limits
from hybrid_loader._formats.file_index import FileIndex, SectionTable
from hybrid_loader._sources import chunks, results
from hybrid_loader._sources.chunk_context import current_context
from hybrid_loader._sources.chunked import ChunkedSource
from hybrid_loader._sources.joining import join
from hybrid_loader._storage import forward_reads
from hybrid_loader._storage.compression import open_contents
from hybrid_loader._storage.files import ByteRange, FetchedRanges, File
from hybrid_loader._storage.threads import at_once

_RECORD_OVERHEAD = 128
"""The most bytes that Python's objects add to a record in the chunk cache."""
_RANGES_AT_ONCE = 2**14
_KEPT_TABLES = 4
"""How many section tables stay loaded while a compressed file is read from front to back."""

_Wanted = tuple[int, int, np.ndarray]
"""A section's number among all sections, its start in its file, and some of its records."""


class IndexReader:
    """The raw records of several files in turn, each checked against its index.

    A record of a local, uncompressed file is read alone, unless the order goes chunk by chunk. So
    is one of a remote file, if the files do not fit the chunk cache, and one of a large compressed
    file that is being read from front to back. Any other is taken from its whole, cached chunk.
    """

    def __init__(self, indexes: Sequence[FileIndex]) -> None:
        self.indexes, self.whole_chunks = indexes, _WholeChunks(indexes)
        self._owners = [(x, within) for x in indexes for within in range(len(x.sections))]
        """For each section, the index of its file and its number within that file."""
        every = [section for index in indexes for section in index.sections]
        self._edges = np.cumsum([0, *(section.records for section in every)])
        self._is_compressed = np.array([index.is_compressed for index, _ in self._owners])
        self._is_remote = np.array([index.file.is_remote for index, _ in self._owners])
        self._has_urls = any(index.file.is_remote for index in indexes)
        self._has_large_compressed = any(map(_is_large_compressed, indexes))
        self.has_costly_records = self._has_urls or bool(self._is_compressed.any())
        self.count = int(self._edges[-1])
        self.nbytes = sum(x.stop - x.start + x.table_stop - x.table_start for x in every)
        self._tables: dict[int, SectionTable] = {}
        self._forward = forward_reads.ForwardReads()

    def file_of(self, index: int) -> File:
        return self._owners[self._section_of(index)][0].file

    def label_of(self, index: int) -> bytes:
        number, offset = chunks.locate(self._edges, index)
        return next(self._table(number).labels(np.array([offset])))

    def chunk_bytes(self) -> np.ndarray:
        every = [chunk for index in self.indexes for chunk in index.chunks]
        return np.array([x.stop - x.start + _RECORD_OVERHEAD * x.records for x in every], np.int64)

    def close(self) -> None:
        self.whole_chunks.close()
        self._tables.clear()
        self._forward = forward_reads.ForwardReads()

    def read(self, indices: np.ndarray) -> list[Any]:
        whole = self._wants_whole_chunk(indices)
        if self._has_large_compressed:
            whole &= ~self._goes_forward(indices)
        if whole.all():
            return self.whole_chunks.read(indices)
        if not whole.any():
            return self._fetch(indices)
        from_chunks = np.flatnonzero(whole), self.whole_chunks.read(indices[whole])
        fetched = np.flatnonzero(~whole), self._fetch(indices[~whole])
        return join([from_chunks, fetched], len(indices))

    def _wants_whole_chunk(self, indices: np.ndarray) -> np.ndarray:
        context = current_context()
        if context and context.pattern.lifetime is not None:
            return np.ones(len(indices), bool)  # The order goes through a few chunks at a time.
        numbers = self._section_of(indices)
        cached_size = self.nbytes + _RECORD_OVERHEAD * self.count
        all_fit = context is not None and cached_size <= context.cache.memory
        return self._is_compressed[numbers] | (self._is_remote[numbers] & all_fit)

    def _goes_forward(self, indices: np.ndarray) -> np.ndarray:
        """Which records lie in a large compressed file that is being read from front to back."""
        context, numbers = current_context(), self._section_of(indices)
        # An order goes back once where its epoch ends. A shuffled subset does so all the time.
        if (context and not context.pattern.in_order) or (np.diff(numbers) < -1).sum() > 2:
            return np.zeros(len(indices), bool)
        found, places = np.unique(numbers, return_inverse=True)
        owners = [self._owners[number][0] for number in found.tolist()]
        suited = [_is_large_compressed(x) and self._forward.suits(x.file) for x in owners]
        return np.array(suited)[places]

    def _fetch(self, indices: np.ndarray) -> list[Any]:
        """Reads only these records' bytes, with one call for each file."""
        by_file: dict[FileIndex, list[_Wanted]] = collections.defaultdict(list)
        places = []
        for number, places_of_section, offsets in chunks.split(self._edges, indices):
            index, within = self._owners[number]
            by_file[index].append((number, index.sections[within].start, offsets))
            places.append(places_of_section)
        lacks_tables = any(x.is_remote and y[0][0] not in self._tables for x, y in by_file.items())
        is_remote = self._has_urls or lacks_tables
        fetched = at_once(lambda index: self._fetch_from(index, by_file[index]), by_file, is_remote)
        return results.take(list(itertools.chain(*fetched)), np.concatenate(places).argsort())

    def _fetch_from(self, index: FileIndex, wanted: list[_Wanted]) -> list[Any]:
        if index.is_remote and not index.is_compressed:
            at_once(self._table, [x for x, _, _ in wanted if x not in self._tables])
        rows, ranges = [], []
        for number, start, offsets in wanted:
            rows.append((table := self._table(number), offsets))
            ranges += table.ranges(offsets, start)
        if index.is_compressed:
            contents = self._forward.read_ranges(index.file, index.chunks[0].stop, ranges)
        elif index.file.is_remote:
            indices = np.concatenate([self._edges[x] + offsets for x, _, offsets in wanted])
            contents = _read_in_runs(index.file, ranges, indices.tolist())
        else:
            contents = index.file.read_ranges(ranges)
        return index.unpack(contents, rows)

    def _table(self, number: int) -> SectionTable:
        if (table := self._tables.get(number)) is None:
            index, within = self._owners[number]
            if index.is_compressed:
                loaded = [x for x in list(self._tables) if self._is_compressed[x]]
                for old in loaded[:-_KEPT_TABLES]:
                    self._tables.pop(old, None)
            table = self._tables[number] = index.table(within)
        return table

    def _section_of(self, index: Any) -> Any:
        return self._edges.searchsorted(index, side="right") - 1


def _read_in_runs(file: File, ranges: list[ByteRange], indices: list[int]) -> list[bytes]:
    """Reads the records at these indices, with one request for each run of neighbours."""
    runs: list[ByteRange] = []
    run_of: dict[int, int] = {}
    for index, (start, stop) in sorted(set(zip(indices, ranges, strict=True))):
        runs.append((runs.pop()[0] if index - 1 in run_of else start, stop))
        run_of[index] = len(runs) - 1
    contents, found = file.read_ranges(runs), []
    for index, (start, stop) in zip(indices, ranges, strict=True):
        first = runs[run := run_of[index]][0]
        found.append(contents[run][start - first : stop - first])
    return found


def _is_large_compressed(index: FileIndex) -> bool:
    kept = forward_reads.KEPT_BLOCKS * forward_reads.BLOCK_BYTES
    return index.is_compressed and index.chunks[0].stop > kept


class _WholeChunks(ChunkedSource):
    """The raw records, through the loader's chunk cache."""

    _hl_copies_chunks = False

    def __init__(self, indexes: Sequence[FileIndex]) -> None:
        self.owners = [(index, within) for index in indexes for within in range(len(index.chunks))]
        """For each chunk, the index of its file and its number within that file."""
        self.chunk_sizes = [chunk.records for index in indexes for chunk in index.chunks]
        if any(index.file.is_remote for index in indexes):
            found = map(self._stored_range, range(len(self.owners)))
            self._hl_remote_bytes = np.array([file.is_remote * (y - x) for file, (x, y) in found])

    def read_chunk(self, number: int) -> list[Any]:
        index, within = self.owners[number]
        if index.is_compressed:
            return self._decompress(index)
        chunk, table = index.chunks[within], index.table(within)
        offsets = np.arange(chunk.records)
        data = index.file.read(chunk.start, chunk.stop)
        contents = [data[start:stop] for start, stop in table.ranges(offsets)]
        return index.unpack(contents, [(table, offsets)])

    def _hl_fetch(self, number: int) -> FetchedRanges:
        index, within = self.owners[number]
        index.fetch_tables(within)
        file, place = self._stored_range(number)
        return FetchedRanges(file, [place])

    def _hl_is_streamed(self, number: int) -> bool:
        return _is_large_compressed(self.owners[number][0])

    def _stored_range(self, number: int) -> tuple[File, ByteRange]:
        index, within = self.owners[number]
        _, start, stop = index.chunks[within]
        return index.file, (0, index.file.size) if index.is_compressed else (start, stop)

    def _decompress(self, index: FileIndex) -> list[Any]:
        """Reads a section at a time, so that the whole file is never held beside its records."""
        records = []
        with open_contents(index.file)[0] as file:
            for number, section in enumerate(index.sections):
                table, offsets = index.table(number), np.arange(section.records)
                file.seek(section.start)
                data = file.read(section.stop - section.start)
                for some in np.array_split(offsets, len(offsets) // _RANGES_AT_ONCE + 1):
                    contents = [data[start:stop] for start, stop in table.ranges(some)]
                    records += index.unpack(contents, [(table, some)])
            file.seek(limits.CHUNK_LIMIT)  # Go to the end, which verifies the file's checksum.
        return records
