"""Reading the input records of a unit, here or in another process."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from hybrid_loader._combine.base import is_in_memory, one_pass
from hybrid_loader._core.errors import Raised
from hybrid_loader._core.failures import Failure, is_skippable
from hybrid_loader._formats.arrow_tables import ArrowTable
from hybrid_loader._formats.datasets import RecordList
from hybrid_loader._formats.indexed_files import IndexedFiles
from hybrid_loader._prepare.encoding import size_of
from hybrid_loader._prepare.workers import Sent
from hybrid_loader._sources.chunk_context import ChunkContext
from hybrid_loader._sources.reading import read_records
from hybrid_loader._sources.source import Source

_MOST_RECORDS, _MOST_BYTES = 256, 2**23
"""The most that one read asks for."""


class Inputs:
    """Reads records by their indices in the whole source. `source` is its part from `first` on."""

    def __init__(self, source: Source, first: int = 0) -> None:
        self._source, self._first = source, first

    def __reduce__(self) -> tuple[Any, ...]:
        return Inputs, (self._source, self._first)

    def read(self, indices: range) -> Iterator[tuple[int, Any, int]]:
        """Each index with its record, `FILTERED` or `Raised`, and the record's size."""
        start, count = indices.start, 1
        while some := range(start, min(start + count, indices.stop)):
            records = self._read(some)
            sizes = list(map(size_of, records))
            yield from zip(some, records, sizes, strict=True)
            fitting = max(1, _MOST_BYTES // max(1, *sizes))
            start, count = some.stop, min(_MOST_RECORDS, 8 * count, fitting)

    def error(self, error: BaseException, index: int) -> Exception:
        """The error that names this record and its file."""
        return Failure.of_record(error, index, self).to_error()

    def file_of(self, index: int) -> str | None:
        return self._source.file_of(index - self._first)

    def place_of(self, index: int) -> str | None:
        return self._source.place_of(index - self._first)

    @functools.cached_property
    def _context(self) -> ChunkContext:
        """It caches only the current chunk, which the next unit may also need."""
        return one_pass(self._source)

    def _read(self, indices: range) -> list[Any]:
        records, own = [], np.arange(indices.start, indices.stop) - self._first
        with self._context.of(len(own)):
            found = read_records(self._source, own, copy=True)
            for index, record in zip(indices, found, strict=True):
                if type(record) is Raised and not is_skippable(record.error):
                    raise self.error(record.error, index)  # In an outage, more reads only wait.
                records.append(record)
        return records


class Supplier:
    """Gives an executor no more of the source than each unit needs, since that is pickled."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._copies_records = is_in_memory(source) or isinstance(source, ArrowTable)
        self._files = source.per_file() if isinstance(source, IndexedFiles) else [source]
        self._firsts = [0, *itertools.accumulate(map(len, self._files))]
        self._place, self._latest = -1, Sent(Inputs(source), "the source")

    def inputs_for(self, indices: range) -> Sent:
        if self._copies_records:
            records = [record for _, record, _ in Inputs(self._source).read(indices)]
            return Sent(Inputs(RecordList(records), indices.start), "a record")
        if (place := bisect.bisect(self._firsts, indices.start) - 1) != self._place:
            if self._place >= 0:
                self._files[self._place].close()
            inputs = Inputs(self._files[place], self._firsts[place])
            self._place, self._latest = place, Sent(inputs, "the source")
        return self._latest
