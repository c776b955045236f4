"""Where each record of a file lies, in one table for each chunk."""

import array
import itertools
import math
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from io import BufferedReader
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._core import limits
from hybrid_loader._storage.compression import open_contents
from hybrid_loader._storage.files import File, LocalFile
from hybrid_loader._storage.index_cache import CacheEntry

STRETCH = 4 * 2**20
"""A record that starts this far from its chunk's start opens a new one. Checkpoints rest on it."""
_CLOCK_TICK = 0.01

Found = tuple[int, int, bytes]
"""A record's start and stop in the file's contents, and a label in the format's own terms."""


class Layout(NamedTuple):
    """How a format finds its records."""

    name: str
    """Names entries of the cache, so it must change when `scan` gives something else."""
    scan: Callable[[str, BufferedReader, dict[str, Any]], Iterator[Found]]
    """`scan(path, contents, notes)` reads to the end, and may put what JSON can hold in `notes`."""


class Stretch(NamedTuple):
    records: int
    start: int
    stop: int
    table_start: int
    table_stop: int
    table_checksum: int


class Table:
    """The records of one chunk. Offsets count from the chunk's start."""

    def __init__(self, data: bytes, records: int) -> None:
        self._rows = np.frombuffer(data, "<u4", 4 * records).reshape(records, 4)
        self._data, self.nbytes = data, len(data)

    def spans(self, offsets: np.ndarray) -> Iterator[tuple[int, int]]:
        """The start and size of each of these records."""
        return zip(*self._rows.take(offsets, 0).T[:2].tolist(), strict=True)

    def labels(self, offsets: np.ndarray) -> list[bytes]:
        data, first = self._data, self._rows.nbytes
        return [data[first + a : first + b] for a, b in self._rows[offsets, 2:].tolist()]


class FileIndex:
    """It holds the tables only if the cache cannot, and never pickles them."""

    def __init__(
        self, file: File, layout: Layout, is_compressed: bool, stretches: list[Stretch]
    ) -> None:
        self.file, self.is_compressed, self.stretches = file, is_compressed, stretches
        self._layout, self._entry = layout, CacheEntry(file, layout.name)
        self._held: list[bytes] = []
        self._building = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return FileIndex, (self.file, self._layout, self.is_compressed, self.stretches)

    @classmethod
    def of(cls, file: File, layout: Layout) -> tuple["FileIndex", dict[str, Any]]:
        """The index, from the cache or else built, and the notes of its scan."""
        summary, held = CacheEntry(file, layout.name).summary(), list[bytes]()
        if summary is None:
            summary, tables = _build(file, layout)
            held = [] if CacheEntry(file, layout.name).store(tables, summary) else tables
        is_compressed, stretches, notes = summary
        index = cls(file, layout, is_compressed, [Stretch(*x) for x in stretches])
        index._held = held
        return index, notes

    def table(self, number: int) -> Table:
        stretch = self.stretches[number]
        place = stretch.table_start, stretch.table_stop, stretch.table_checksum
        data = None if self._held else self._entry.table(*place)
        return Table(data or self._rebuilt()[number], stretch.records)

    def contents(self, number: int) -> bytes:
        stretch = self.stretches[number]
        if not self.is_compressed:
            return self.file.read(stretch.start, stretch.stop)
        with open_contents(self.file, limits.CHUNK_LIMIT)[0] as stream:
            stream.seek(stretch.start)
            data = stream.read(stretch.stop - stretch.start)
            stream.seek(limits.CHUNK_LIMIT)  # The file's checksum comes last.
        return data

    def _rebuilt(self) -> list[bytes]:
        with self._building:
            if not self._held:
                summary, tables = _build(self.file, self._layout)
                if summary[1] != self.stretches:
                    raise self.file.changed_error()
                self._entry.store(tables, summary)
                self._held = tables
        return self._held


def _build(file: File, layout: Layout) -> tuple[Any, list[bytes]]:
    if isinstance(file, LocalFile) and abs(time.time() - file.modified_ns / 1e9) < _CLOCK_TICK:
        time.sleep(_CLOCK_TICK)  # A write within the same tick would not alter the version.
    notes: dict[str, Any] = {}
    stretches, tables, written = [], [], 0
    stream, is_compressed = open_contents(file, limits.CHUNK_LIMIT)
    with stream:
        found = layout.scan(file.path, stream, notes)
        for start, stop, records, table in _tables(found, math.inf if is_compressed else STRETCH):
            place = written, written + len(table), zlib.crc32(table)
            stretches.append(Stretch(records, start, stop, *place))
            tables.append(table)
            written += len(table)
    if not stretches:
        raise ValueError(f"{file.path} is empty: it holds no records. Leave it out of the paths.")
    return (is_compressed, stretches, notes), tables


def _tables(found: Iterable[Found], length: float) -> Iterator[tuple[int, int, int, bytes]]:
    """For each chunk its start, its stop, its number of records and its table."""
    rows, labels, first, last = array.array("I"), bytearray(), 0, 0
    for record in itertools.chain(found, [None]):
        if rows and (record is None or record[0] - first >= length):
            yield first, last, len(rows) // 4, np.asarray(rows, "<u4").tobytes() + labels
            rows, labels = array.array("I"), bytearray()
        if record:
            start, last, label = record
            first = first if rows else start
            rows.extend((start - first, last - start, len(labels), len(labels) + len(label)))
            labels += label
