"""An Arrow table, in memory or mapped from a file, which is read without copying it."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa

from hybrid_loader._formats.arrow_columns import ArrowColumn
from hybrid_loader._schema import arrow_types, arrow_values
from hybrid_loader._sources.source import Source

_MOST_ROWS = 2**20
"""Limits the work of the first read from an array, which checks the length of every list."""


class ArrowTable(Source):
    """A `pyarrow.Table` or `RecordBatch`. Only the rows that are read are converted."""

    def __init__(self, data: Any) -> None:
        self._table = table = data if isinstance(data, pa.Table) else pa.table(data)
        if not table.num_columns:
            raise ValueError("the source is empty. A loader needs at least one column.")
        arrow_types.check_readable(pa.struct(table.schema), "the table")
        batches = table.to_batches(_MOST_ROWS)
        self._edges = np.cumsum([0, *map(len, batches)])
        sizes = np.diff(self._edges)
        is_even = len(sizes) and (sizes[:-1] == sizes.max()).all()
        self._even_rows = int(sizes[0]) if is_even else 0
        """The rows in each array but the last, if they agree. Dividing is faster than searching."""
        self._columns = {
            name: ArrowColumn([batch.column(number) for batch in batches])
            for number, name in enumerate(table.column_names)
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """Arrow's own pickle would repeat a whole buffer for each slice of it."""
        sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(use_threads=False)
        with pa.ipc.new_stream(sink, self._table.schema, options=options) as writer:
            writer.write_table(self._table, _MOST_ROWS)
        return _from_stream, (sink.getvalue(),)

    def __repr__(self) -> str:
        return f"ArrowTable({len(self)} rows of {self._table.column_names})"

    def __len__(self) -> int:
        return int(self._edges[-1])

    def read(self, indices: np.ndarray) -> dict[str, Any]:
        # `ArrowColumn` reads by address, so a wrong index would read memory outside the table.
        if not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"an index is outside the {len(self)} records.")
        if self._even_rows:
            numbers = indices // self._even_rows
        else:
            numbers = self._edges.searchsorted(indices, side="right") - 1
        rows = indices - self._edges[numbers]
        return {name: column.take(numbers, rows) for name, column in self._columns.items()}

    def lengths_of(self, indices: np.ndarray) -> np.ndarray | None:
        return None if self._lengths is None else self._lengths[indices].astype(np.int64)

    def _hl_only_key(self, key: Any) -> Source | None:
        return ArrowTable(self._table.select([key])) if key in self._columns else None

    @functools.cached_property
    def _lengths(self) -> np.ndarray | None:
        """Each row's length, if all the columns are lists of equal lengths and none is null."""
        found = []
        for column in self._table.columns:
            if column.null_count or not arrow_types.is_list(arrow_types.bare(column.type)):
                return None
            lists = map(arrow_values.decoded, column.chunks)
            found.append(np.concatenate(list(map(arrow_values.lengths, lists))))
        return found[0] if all(np.array_equal(x, found[0]) for x in found) else None


def _from_stream(buffer: Any) -> ArrowTable:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return ArrowTable(pa.ipc.open_stream(buffer, options=options).read_all())
