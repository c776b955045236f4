"""Where each record of a file lies, in one table for each section of about 4 MiB.

A section of a plain file is a chunk. All the sections of a compressed file make one chunk.

A table has a row for each record, and then the records' labels. It is loaded when first needed,
so that to read a part of a large file takes only that part of its index.
"""

import array
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._storage import errors, urls
from hybrid_loader._storage.compression import open_contents
from hybrid_loader._storage.files import ByteRange, File, LocalFile
from hybrid_loader._storage.index_cache import CacheEntry

CHUNK_BYTES = 4 * 2**20
"""A record that starts this far into its section opens a new one. Checkpoints rest on it."""
_CLOCK_TICK = 0.01

Location = tuple[int, int, bytes]
"""A record's start and stop in the decompressed file, and a label in the format's own terms."""


class Scanner(NamedTuple):
    """How a format finds its records."""

    name: str
    """It names the entries of the cache, so it must change when `scan` gives something else."""
    scan: Callable[[str, BufferedReader, dict[str, Any]], Iterator[Location]]
    """`scan(path, contents, notes)` reads to the end, and may put what JSON can hold in `notes`.

    It must put a digest of the content there, as "digest". Checkpoints rest on it.
    """


class Section(NamedTuple):
    """Where a section lies in its file, and where its table lies in the cache's entry."""

    records: int
    start: int
    stop: int
    table_start: int
    table_stop: int
    table_checksum: int


class Chunk(NamedTuple):
    """Where a chunk lies in its decompressed file."""

    records: int
    start: int
    stop: int


class SectionTable:
    """Where the records of one section lie. Each is given by its offset from the first."""

    def __init__(self, data: bytes, records: int) -> None:
        # A row has a record's start in its section, its size, and its label's start and stop.
        self._rows = np.frombuffer(data, "<u4", 4 * records).reshape(records, 4)
        self._data = data

    def ranges(self, offsets: np.ndarray, first: int = 0) -> list[ByteRange]:
        """The records' bytes, if the section starts at `first`."""
        rows = self._rows.take(offsets, 0)
        starts, sizes = rows[:, 0].tolist(), rows[:, 1].tolist()
        return [(first + x, first + x + size) for x, size in zip(starts, sizes, strict=True)]

    def labels(self, offsets: np.ndarray) -> Iterator[bytes]:
        """It does no work until it is iterated, since only some formats need labels to parse."""
        data, first = self._data, self._rows.nbytes
        rows = self._rows.take(offsets, 0)
        for start, stop in zip(rows[:, 2].tolist(), rows[:, 3].tolist(), strict=True):
            yield data[first + start : first + stop]


class FileIndex:
    """The chunks of one file. It holds their tables only if the cache cannot, and pickles none."""

    def __init__(
        self,
        file: File,
        scanner: Scanner,
        is_compressed: bool,
        sections: list[Section],
        digest: str,
    ) -> None:
        self.file, self.is_compressed, self.sections = file, is_compressed, sections
        self.chunks = [Chunk(x.records, x.start, x.stop) for x in sections]
        if is_compressed and sections:
            records = sum(x.records for x in sections)
            self.chunks = [Chunk(records, sections[0].start, sections[-1].stop)]
        self.digest = digest
        self._scanner, self._entry = scanner, CacheEntry(file, scanner.name)
        self._tables: list[bytes] = []
        self._building = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return FileIndex, (self.file, self._scanner, self.is_compressed, self.sections, self.digest)

    @classmethod
    def of(cls, file: File, scanner: Scanner) -> tuple["FileIndex", dict[str, Any]]:
        """The index, from the cache or else built, and the notes of its scan."""
        entry = CacheEntry(file, scanner.name)
        summary, unstored = entry.summary(), list[bytes]()
        if summary is None:
            summary, tables = _build(file, scanner)
            unstored = [] if entry.store(tables, summary) else tables
        is_compressed, sections, notes = summary
        index = cls(file, scanner, is_compressed, [Section(*x) for x in sections], notes["digest"])
        index._tables = unstored
        return index, notes

    def table(self, number: int) -> SectionTable:
        return SectionTable(self._table_bytes(number), self.sections[number].records)

    def _table_bytes(self, number: int) -> bytes:
        """If the cache has lost the table, the file is scanned again."""
        section = self.sections[number]
        place = section.table_start, section.table_stop, section.table_checksum
        if not self._tables and (table := self._entry.table(*place)):
            return table
        with self._building:
            if not self._tables:
                summary, tables = _build(self.file, self._scanner)
                if summary[1] != self.sections or summary[2]["digest"] != self.digest:
                    raise errors.changed(self.file.path)
                self._entry.store(tables, summary)
                self._tables = tables
        return self._tables[number]


def index_files(files: list[File], scanner: Scanner) -> tuple[list[FileIndex], list[Any]]:
    """The index of each file that has records, and the notes of each scan."""
    each: Any = urls.at_once if any(file.is_remote for file in files) else map
    found = [x for x in each(lambda file: FileIndex.of(file, scanner), files) if x[0].chunks]
    if not found:
        others = ", like all the other files" if len(files) > 1 else ""
        raise ValueError(f"{files[0].path} is empty{others}: it holds no records. Check the paths.")
    return [index for index, _ in found], [notes for _, notes in found]


def _build(file: File, scanner: Scanner) -> tuple[Any, list[bytes]]:
    """The summary that the cache keeps for a file, and the tables of its sections."""
    if isinstance(file, LocalFile) and abs(time.time() - file.modified_ns / 1e9) < _CLOCK_TICK:
        time.sleep(_CLOCK_TICK)  # A write within the same tick would not alter the version.
    notes: dict[str, Any] = {}
    sections, tables, written = [], [], 0
    contents, is_compressed = open_contents(file)
    with contents:
        locations = scanner.scan(file.path, contents, notes)
        for records, start, stop, table in _tables(locations):
            place = written, written + len(table), zlib.crc32(table)
            sections.append(Section(records, start, stop, *place))
            tables.append(table)
            written += len(table)
    return (is_compressed, sections, notes), tables


def _tables(locations: Iterator[Location]) -> Iterator[tuple[int, int, int, bytes]]:
    """For each section its number of records, its start, its stop and its table."""
    location = next(locations, None)
    while location:
        first, rows, labels = location[0], array.array("I"), bytearray()
        while location and location[0] - first < CHUNK_BYTES:
            start, stop, label = location
            rows.extend((start - first, stop - start, len(labels), len(labels) + len(label)))
            labels += label
            location = next(locations, None)
        yield len(rows) // 4, first, stop, np.asarray(rows, "<u4").tobytes() + labels
