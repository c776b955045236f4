"""An Arrow table, in memory or mapped from a file, read where it lies."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from hybrid_loader._core.errors import MismatchError
from hybrid_loader._formats import arrow_types, arrow_values
from hybrid_loader._formats.arrow_rows import ArrowRows, Piece
from hybrid_loader._formats.arrow_scattered import MOST_ROW_BYTES, ScatteredColumn
from hybrid_loader._sources.chunks import Visit, split

_PIECE_ROWS = 2**20
"""Bounds the work of the first read from a piece, which looks at each list's length."""
_FEW = 64
"""With fewer rows than this from each piece, most of a visit's time is overhead."""


class ArrowTable(ArrowRows):
    """A `pyarrow.Table` or `RecordBatch`."""

    def __init__(self, data: Any) -> None:
        self._table = table = data if isinstance(data, pa.Table) else pa.table(data)
        if not table.num_columns:
            raise ValueError("the source is empty. A loader needs at least one column.")
        arrow_types.check_readable(pa.struct(table.schema), "the table")
        self._batches = table.to_batches(_PIECE_ROWS)
        self._edges = np.cumsum([0, *map(len, self._batches)])
        self._piece = functools.cache(functools.partial(_piece, self._batches))
        first = next(filter(len, self._batches), None)
        row_bytes = 0 if first is None else first.nbytes // len(first)
        kinds = dict(zip(table.schema.names, table.schema.types, strict=True))
        super().__init__(kinds, table.num_rows, row_bytes)
        self._columns = {x: ScatteredColumn(x, self._piece, len(self._batches)) for x in kinds}
        # To join slices, Arrow would go through the whole dictionary of each.
        self._joins = row_bytes <= MOST_ROW_BYTES and not any(
            map(arrow_types.has_dictionary, kinds.values())
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Arrow's own pickle holds the whole of a buffer for each slice of it."""
        sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(use_threads=False)
        with pa.ipc.new_stream(sink, self._table.schema, options=options) as writer:
            writer.write_table(self._table, _PIECE_ROWS)
        return _from_stream, (sink.getvalue(),)

    def __repr__(self) -> str:
        return f"ArrowTable({len(self)} rows of {self._table.schema.names})"

    def visit(self, indices: np.ndarray) -> Iterator[Visit]:
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"an index is outside the {len(self)} records.")
        numbers = self._edges.searchsorted(indices, side="right") - 1
        if self._joins and self._is_scattered(numbers):
            rows, places = indices - self._edges[numbers], np.arange(len(indices))
            arrays = {name: column.take(numbers, rows) for name, column in self._columns.items()}
            yield Visit(0, Piece(arrays, is_taken=True), places, places)
            return
        for number, places, rows in split(self._edges, indices):
            yield Visit(number, self._piece(number), places, rows)

    def _is_scattered(self, numbers: np.ndarray) -> bool:
        """True if rows of these pieces are quicker to take together than piece by piece."""
        pieces = np.unique(numbers)
        if len(pieces) > max(1, len(numbers) // _FEW):
            return True
        return len(pieces) > 1 and all(x.has_views(pieces) for x in self._columns.values())

    def null_remedy(self) -> str:
        return "Give it a value with pyarrow's fill_null"


def as_column(array: Any) -> np.ndarray:
    """An Arrow array for a place beside other arrays: of objects, if its rows do not stack."""
    arrow_types.check_readable(array.type, "a column")
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if not pa.types.is_nested(arrow_types.innermost(array.type)):
        try:
            return arrow_values.stacked(array, "")
        except MismatchError:
            pass  # Ragged or with nulls, which a record transform may yet mend.
    return np.fromiter(arrow_values.values(array), object, len(array))


def _piece(batches: list[Any], number: int) -> Piece:
    return Piece(dict(zip(batches[number].schema.names, batches[number].columns, strict=True)))


def _from_stream(buffer: Any) -> ArrowTable:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return ArrowTable(pa.ipc.open_stream(buffer, options=options).read_all())
