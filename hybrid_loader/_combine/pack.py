"""Rows of one length, each holding several records."""

import functools
import operator
import reprlib
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from hybrid_loader._combine import documents
from hybrid_loader._combine.base import Combined, Drawn, MadeOf, finite, is_listed
from hybrid_loader._combine.integers import compact, digest, search
from hybrid_loader._combine.lengths import measure
from hybrid_loader._combine.pack_plans import ConcatPlan, FitPlan, Segments
from hybrid_loader._combine.pack_rows import RowFiller
from hybrid_loader._core import buffers
from hybrid_loader._core.arguments import checked_lengths, integer
from hybrid_loader._core.copies import is_mapped
from hybrid_loader._schema.padding import resolve_pad_values
from hybrid_loader._sources.chunks import Chunks
from hybrid_loader._sources.reading import read_record
from hybrid_loader._sources.source import Source

_PLANS = {"fit": FitPlan, "concat": ConcatPlan}
_MAX_LENGTH = 2**24
_LONG = 4
"""A record of more rows than this is kept like a chunk, and not read again for each."""
_CHUNKS_TOGETHER = 4
_CHUNK_TOKENS = 2**23
"""The rows at a chunk's border need its neighbour too. So the source's chunks go several to
one of a packing, as far as they stay within so many tokens."""


class Packed(Combined):
    """A finite source of packed rows.

    Attributes:
        lengths: Of each record. Save them, and pass them to `pack` next time.
        fill: The share of real tokens in the rows.
    """

    def __init__(
        self, source: Source, length: int, method: str, lengths: Any, most: int, pad_value: Any
    ) -> None:
        self._source, self._length, self._settings = source, length, (length, method, most)
        self.lengths = compact(measure(source) if lengths is None else lengths)
        self._form = documents.DocumentForm(source, self.lengths)
        self._pad_values = resolve_pad_values(pad_value, self._form.schema)
        self._plan = _PLANS[method](self.lengths, length, most)
        self._tokens = int(self.lengths.sum(dtype=np.int64))
        self.fill = self._tokens / (self._plan.rows * length)
        self._long_records = Chunks(1)
        # No row holds a record that is said to be empty, so it is checked with a neighbour.
        self._empty = self._checked_with = np.zeros(0, np.int32)
        if lengths is not None and not self.lengths.all():
            self._empty, kept = compact(np.flatnonzero(lengths == 0)), np.flatnonzero(lengths)
            self._checked_with = compact(kept[(kept.searchsorted(self._empty) - 1).clip(0)])
        super().__init__([source], self._plan.rows)

    def __repr__(self) -> str:
        return f"pack({self._source!r}, {self._length}, {self.digest})"

    def records(self, row: int) -> np.ndarray:
        """The index of the record in each segment of a row."""
        if not 0 <= (row := operator.index(row)) < len(self):
            raise IndexError(f"row {row} is out of range: the rows are 0 to {len(self) - 1}.")
        return self._plan.segments(np.array([row])).record

    def read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        segments, shape = self._plan.segments(indices), (len(indices), self._length)
        filler, form = RowFiller(segments, self._length), self._form
        # The documents' arrays vary in size, and would push the batches' out of the loader's pool.
        with buffers.Buffers().serving():
            columns = self._columns(segments)
        rows = {}
        for key, leaf, pad_value, arrays in zip(
            form.keys, form.schema.leaves, self._pad_values, columns, strict=True
        ):
            rows[key] = buffers.empty(shape + leaf.shape, leaf.dtype)
            filler.write(rows[key], arrays, pad_value)
        added = {key: buffers.empty(shape, np.dtype(np.int32)) for key in documents.ADDED_KEYS}
        filler.number(*added.values())
        return rows | added

    def drawn_from(self, indices: np.ndarray) -> Iterator[Drawn]:
        segments = self._plan.segments(indices)
        yield Drawn(self._source, segments.place, segments.record.astype(np.int64))

    def padding_row(self) -> dict[str, np.ndarray]:
        """A row that holds no record, as the masked rows of a loader do."""
        form, shape = self._form, (self._length,)
        leaves = zip(form.keys, form.schema.leaves, self._pad_values, strict=True)
        row = {key: np.full(shape + leaf.shape, value, leaf.dtype) for key, leaf, value in leaves}
        return row | {key: np.zeros(shape, np.int32) for key in documents.ADDED_KEYS}

    def place_of(self, index: int) -> str:
        return f"a row packed from the records {reprlib.repr(self.records(index).tolist())}"

    def chunk_edges(self) -> np.ndarray | None:
        if (edges := self._source.chunk_edges()) is None:
            return None
        edges = np.unique(edges)
        together = min(_CHUNKS_TOGETHER, _CHUNK_TOKENS * (len(edges) - 1) // self._tokens) or 1
        return np.unique([0, *self._plan.borders(edges[:-1:together]), len(self)])

    def close(self) -> None:
        super().close()
        self._long_records.close()

    @functools.cached_property
    def digest(self) -> str:
        return digest(*self._settings, self.lengths)

    def _made_of(self, index: int) -> MadeOf:
        return MadeOf(self._source, self.records(index).tolist())

    def _columns(self, segments: Segments) -> list[list[np.ndarray]]:
        """For each key, the array of each segment."""
        arrays = self._read_documents(np.unique(segments.record))
        columns = [list(map(x.__getitem__, segments.record.tolist())) for x in arrays]
        cut = np.flatnonzero(segments.size < self.lengths[segments.record])
        starts, stops = segments.start[cut], (segments.start + segments.size)[cut]
        for number, start, stop in zip(cut.tolist(), starts.tolist(), stops.tolist(), strict=True):
            for column in columns:
                column[number] = column[number][start:stop]
        return columns

    def _read_documents(self, records: np.ndarray) -> list[dict[int, np.ndarray]]:
        """For each key, the array of each of these ascending records."""
        is_long = self.lengths[records] > _LONG * self._length
        # The long ones come first and are copied, since the next read may fill the same buffer.
        long = list(self._long_records.visit(records[is_long], self._read_long))
        wanted = records[~is_long].tolist()
        if len(self._empty):
            bounds = (search(self._checked_with, records, x).tolist() for x in ("left", "right"))
            wanted += [x for a, b in zip(*bounds, strict=True) for x in self._empty[a:b].tolist()]
        found = [dict(zip(wanted, x, strict=True)) for x in self._form.columns(wanted)]
        for index, arrays, _, _ in long:
            for by_record, array in zip(found, arrays, strict=True):
                by_record[index] = array
        return found

    def _read_long(self, index: int) -> tuple[list[np.ndarray], int]:
        listed = is_listed(self._source)
        arrays = self._form.arrays(index, read_record(self._source, index, copy=not listed))
        return arrays, 0 if listed else sum(x.nbytes for x in arrays if not is_mapped(x))


def pack(
    source: Any,
    length: int,
    *,
    method: Literal["fit", "concat"] = "fit",
    lengths: Any = None,
    max_records: int | None = None,
    pad_value: Any = 0,
) -> Packed:
    """Rows of `length` tokens, each holding several records, with no token lost or repeated.

    A row has the record's keys (a bare array becomes "tokens"), "segment_ids" (1, 2, ... and
    0 for padding) and "positions" (from 0 in each segment).

    Args:
        source: A finite source of arrays, or of dicts of arrays that share their first axis.
        length: Of a row.
        method: "fit" cuts only a record that is longer than a row. "concat" lays the records
            end to end, and cuts where a row ends.
        lengths: Of each record, such as `.lengths` from an earlier run. Without them, it goes
            over the source once.
        max_records: The most segments in a row.
        pad_value: A scalar, or by key, as in `{"labels": -100}`.

    >>> row = pack([[1, 2], [3]], 4)[0]
    >>> row["tokens"].tolist(), row["segment_ids"].tolist(), row["positions"].tolist()
    ([1, 2, 3, 0], [1, 1, 2, 0], [0, 1, 0, 0])
    """
    opened = finite(source, "the source of hl.pack")
    length = integer("length", length, 1, _MAX_LENGTH)
    if method not in ("fit", "concat"):
        raise ValueError(f"method must be 'fit' or 'concat', but is {method!r}.")
    most = length if max_records is None else min(length, integer("max_records", max_records, 1))
    if len(opened) >= 2**32:
        raise ValueError(
            f"hl.pack keeps a plan for each record, up to its limit of 2^32 - 1, but the source "
            f"has {len(opened)}. Pack it once, and store the rows."
        )
    lengths = None if lengths is None else checked_lengths(lengths, len(opened))
    return Packed(opened, length, method, lengths, most, pad_value)
