"""The index of one file, which says where each of its records lies.

The file is divided into sections of about 4 MiB, and each section has a table with a row for each
record, followed by the records' labels. A table is loaded when it is first needed, so reading part
of a large file loads only that part of its index.

Each section of a plain file is a chunk. All the sections of a compressed file make one chunk.
"""

import array
import contextlib
import itertools
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._core.errors import StorageError
from hybrid_loader._storage import errors
from hybrid_loader._storage.compression import open_contents
from hybrid_loader._storage.files import ByteRange, File, LocalFile
from hybrid_loader._storage.folders import Folder
from hybrid_loader._storage.index_cache import CacheEntry
from hybrid_loader._storage.threads import at_once

CHUNK_BYTES = 4 * 2**20
"""A record that starts this far into its section opens a new one. Checkpoints depend on it."""
_CLOCK_TICK = 0.01
_COLUMNS = 5
"""A record's start in its section, its size, its checksum, and its label's start and stop."""

Location = tuple[int, int, int, bytes]
"""A record's start and stop in the decompressed file, its checksum, and its label.

The label is whatever else the format needs to parse the record, or to name it in an error.
"""


class Scanner(NamedTuple):
    """How a format finds its records."""

    name: str
    """Stored indexes are named after it, so change it whenever `scan` gives other results."""
    scan: Callable[[str, BufferedReader, dict[str, Any]], Iterator[Location]]
    """`scan(path, contents, notes)` yields each record's location, and fills in the dict `notes`.

    The notes are stored as JSON. They must have a "digest" of the content, for checkpoints.
    """
    unpack: Callable[[list[bytes], Iterable[bytes]], tuple[list[Any], list[int]]]
    """`unpack(contents, labels)` gives the raw records, and the checksums that `scan` would give.

    Raw records are what the chunk cache keeps, so they should be small. This must not raise for a
    bad record, since its neighbours would fail with it.
    """
    parses_everything: bool
    """True if the speed of a scan is limited by the CPU, and false if by the storage."""


class Section(NamedTuple):
    """Where a section lies in its file, and where its table lies in the stored index."""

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
        self._rows = np.frombuffer(data, "<u4", _COLUMNS * records).reshape(records, _COLUMNS)
        self._data = data

    def ranges(self, offsets: np.ndarray, first: int = 0) -> list[ByteRange]:
        """The records' bytes, if the section starts at `first`."""
        rows = self._rows.take(offsets, 0)
        starts, sizes = rows[:, 0].tolist(), rows[:, 1].tolist()
        return [(first + x, first + x + size) for x, size in zip(starts, sizes, strict=True)]

    def checksums(self, offsets: np.ndarray) -> list[int]:
        return self._rows[offsets, 2].tolist()

    def labels(self, offsets: np.ndarray) -> Iterator[bytes]:
        """The records' labels. It is lazy, since only some formats need labels to read."""
        data, first = self._data, self._rows.nbytes
        rows = self._rows.take(offsets, 0)
        for start, stop in zip(rows[:, 3].tolist(), rows[:, 4].tolist(), strict=True):
            yield data[first + start : first + stop]


TableRows = tuple[SectionTable, np.ndarray]
"""A section's table, and the offsets of some of its records."""


class FileIndex:
    """The chunks of one file. It holds their tables only if they could not be stored.

    `shared` is the folder in which the index is stored, or None for the user's own cache.
    """

    def __init__(
        self,
        file: File,
        scanner: Scanner,
        shared: Folder | None,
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
        self.is_remote = shared is not None and shared.is_remote
        """True if the index is stored at a URL, so that loading a table takes a request."""
        self._scanner, self._shared = scanner, shared
        self._entry = CacheEntry(file, scanner.name, shared)
        self._tables: list[bytes] = []
        self._fetched: dict[int, bytes | None] = {}
        self._is_stale = False
        self._building = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        found = self.is_compressed, self.sections, self.digest
        return FileIndex, (self.file, self._scanner, self._shared, *found)

    def table(self, number: int) -> SectionTable:
        return SectionTable(self._table_bytes(number), self.sections[number].records)

    def fetch_tables(self, chunk: int) -> None:
        """Fetches a chunk's tables from a remote index, and keeps each until it is first used."""
        if self.is_remote and not self._tables:
            numbers = range(len(self.sections)) if self.is_compressed else [chunk]
            self._fetched.update(zip(numbers, at_once(self._stored, numbers), strict=True))

    def unpack(self, contents: list[bytes], rows: list[TableRows]) -> list[Any]:
        """The raw records. Raises unless `contents` are the bytes that were indexed at these rows.

        A file may have been replaced by one of the same size and time, which only a read can show.
        """
        labels = itertools.chain.from_iterable(table.labels(offsets) for table, offsets in rows)
        records, checksums = self._scanner.unpack(contents, labels)
        if checksums != [x for table, offsets in rows for x in table.checksums(offsets)]:
            self._is_stale = True
            with contextlib.suppress(StorageError):
                self._entry.delete()
            raise StorageError(
                f"{self.file.path} has changed since it was indexed, though its size and time are "
                "the same. Make the source again, which will index it anew."
            )
        return records

    def _stored(self, number: int) -> bytes | None:
        section = self.sections[number]
        return self._entry.table(section.table_start, section.table_stop, section.table_checksum)

    def _table_bytes(self, number: int) -> bytes:
        """A section's table. If the stored one is lost or damaged, the file is scanned again."""
        if not self._tables and (table := self._fetched.pop(number, None) or self._stored(number)):
            return table
        with self._building:
            if not self._tables and not self._is_stale:
                summary, tables = _build(self.file, self._scanner)
                with contextlib.suppress(StorageError):
                    self._entry.store(tables, summary)
                self._is_stale = summary[1] != self.sections or summary[2]["digest"] != self.digest
                self._tables = [] if self._is_stale else tables
        if not self._tables:
            raise errors.changed(self.file.path)
        return self._tables[number]

    @classmethod
    def load(cls, file: File, scanner: Scanner, shared: Folder | None) -> "Indexed | None":
        """The stored index, or None if there is no good one. It reads nothing of the file."""
        summary = CacheEntry(file, scanner.name, shared).summary()
        return summary and cls._of(file, scanner, shared, summary, [])

    @classmethod
    def build(cls, file: File, scanner: Scanner, shared: Folder | None) -> "Indexed":
        """Scans the file, and stores its index."""
        summary, tables = _build(file, scanner)
        is_stored = CacheEntry(file, scanner.name, shared).store(tables, summary)
        return cls._of(file, scanner, shared, summary, [] if is_stored else tables)

    @classmethod
    def _of(
        cls, file: File, scanner: Scanner, shared: Folder | None, summary: Any, tables: list[bytes]
    ) -> "Indexed":
        is_compressed, sections, notes = summary
        sections = [Section(*x) for x in sections]
        index = cls(file, scanner, shared, is_compressed, sections, notes["digest"])
        index._tables = tables
        return index, notes


Indexed = tuple[FileIndex, dict[str, Any]]
"""A file's index, and the notes of its scan."""


def _build(file: File, scanner: Scanner) -> tuple[Any, list[bytes]]:
    """The summary that is stored for a file, and the tables of its sections."""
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
            start, stop, checksum, label = location
            label_start = len(labels)
            labels += label
            rows.extend((start - first, stop - start, checksum, label_start, len(labels)))
            location = next(locations, None)
        yield len(rows) // _COLUMNS, first, stop, np.asarray(rows, "<u4").tobytes() + labels
