"""Rows of one length, each holding several records."""

import functools
import operator
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal, cast

import numpy as np

from hybrid_loader._combine import empty_packs
from hybrid_loader._combine.base import Combined, Drawn, finite, is_listed
from hybrid_loader._combine.integers import compact, digest, search
from hybrid_loader._combine.pack_form import DocumentForm
from hybrid_loader._combine.pack_lengths import apply_too_long, given_lengths, measure
from hybrid_loader._combine.pack_options import PackOptions
from hybrid_loader._combine.pack_plans import ConcatPlan, FitPlan, Plan, Segments
from hybrid_loader._combine.pack_rows import RowLayout
from hybrid_loader._core import buffers
from hybrid_loader._core.copies import is_mapped
from hybrid_loader._formats.datasets import RecordList
from hybrid_loader._sources.chunks import Chunks
from hybrid_loader._sources.reading import read_record
from hybrid_loader._sources.source import Source

_LONG = 4
"""A record that fills more rows than this is cached like a chunk, and not read again for each."""
_CHUNKS_TOGETHER = 4
_CHUNK_TOKENS = 2**23
"""A row at the border of a chunk needs records from the next chunk too. So a chunk of packed rows
covers up to `_CHUNKS_TOGETHER` chunks of the source, if they have at most this many tokens."""


class Packed(Combined):
    """A finite source of packed rows.

    Attributes:
        fill: The fraction of the rows that is real tokens, over all keys.
        truncated: The indices of the records that `too_long="truncate"` has shortened.
        dropped: The indices of the records that `too_long="drop"` has left out.
    """

    def __init__(
        self, source: Source, options: PackOptions, lengths: np.ndarray | None, pad_value: Any
    ) -> None:
        self._source, self._options, capacities = source, options, options.capacities
        self._lengths, is_told = (
            measure(source, options.keys) if lengths is None else (compact(lengths), True)
        )
        self._form = DocumentForm(source, self._lengths, options.keys)
        self._layout = RowLayout(self._form, options.keys, capacities, pad_value)
        has_one_array = len(self._form.keys) - len(self._form.scalars) == 1
        kept = apply_too_long(source, self._lengths, options, has_one_array)
        self.truncated, self.dropped = kept.truncated, kept.dropped
        self._plan: Plan
        if options.method == "fit":
            self._plan = FitPlan(kept.lengths, capacities, options.max_records)
        else:
            self._plan = ConcatPlan(kept.lengths[0], capacities[0], options.max_records)
        self.fill = int(kept.lengths.sum(dtype=np.int64)) / (self._plan.rows * sum(capacities))
        self._long_records = Chunks(1)
        # A record is in no row if its length says that it is empty or must be dropped. If that came
        # from `lengths` or `lengths_of` and is wrong, the record would be lost silently. So each
        # record in `_left_out` is read and checked whenever its neighbour in `_checked_with` is.
        self._left_out = self._checked_with = np.zeros(0, np.int32)
        is_packed = kept.lengths.any(0)
        # The records that `too_long` has dropped are listed in `dropped`, and may be huge.
        is_doubtful = ~is_packed if lengths is not None else is_told & ~self._lengths.any(0)
        if is_doubtful.any():
            self._left_out, packed = compact(np.flatnonzero(is_doubtful)), np.flatnonzero(is_packed)
            self._checked_with = compact(packed[(packed.searchsorted(self._left_out) - 1).clip(0)])
        super().__init__([source], self._plan.rows)

    def __repr__(self) -> str:
        return f"pack({self._source!r}, {self._options.length}, {self.digest})"

    @property
    def lengths(self) -> Any:
        """The whole length of each record: an array, or a dict of them if `length` is a dict.

        Save them, and pass them to `pack` next time.
        """
        keys = self._options.keys
        return dict(zip(keys, self._lengths, strict=True)) if keys else self._lengths[0]

    @property
    def segment_keys(self) -> list[str]:
        """The keys of a row that hold segment ids."""
        return self._layout.segment_keys

    def records(self, row: int) -> np.ndarray:
        """The index of the record in each segment of a row."""
        if not 0 <= (row := operator.index(row)) < len(self):
            raise IndexError(f"row {row} is out of range: the rows are 0 to {len(self) - 1}.")
        return self._plan.segments(np.array([row])).record

    def read(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        segments = self._plan.segments(indices)
        # The documents' arrays vary in size, and would push the batches' out of the loader's pool.
        with buffers.Buffers().serving():
            columns = self._columns(segments)
        return self._layout.rows(len(indices), segments, columns)

    def drawn_from(self, indices: np.ndarray) -> Iterator[Drawn]:
        segments = self._plan.segments(indices)
        yield Drawn(self._source, segments.place, segments.record.astype(np.int64))

    def padding_row(self) -> dict[str, np.ndarray]:
        """A row that holds no record, as the masked rows of a loader do."""
        none = self._plan.segments(np.zeros(0, np.int64))
        return {key: x[0] for key, x in self._layout.rows(1, none, self._columns(none)).items()}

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
        """`too_long` is part of the digest only if it has truncated or dropped a record."""
        options = self._options
        effect = [options.too_long] if len(self.truncated) or len(self.dropped) else []
        return digest(options.length, options.method, options.max_records, *self._lengths, *effect)

    @functools.cached_property
    def _tokens(self) -> int:
        return int(self._lengths.sum(dtype=np.int64))

    def _columns(self, segments: Segments) -> list[Any]:
        """For each key, a list of the segments' arrays, or an array of their scalars."""
        form, columns = self._form, []
        records, places = np.unique(segments.record, return_inverse=True)
        values, places = self._read_documents(records), places.tolist()
        is_cut = segments.size < self._lengths[:, segments.record]
        for key, leaf, by_record in zip(form.keys, form.schema.leaves, values, strict=True):
            column: Any = list(map(by_record.__getitem__, places))
            if key in form.scalars:
                column = np.array(column, leaf.dtype)
            else:
                cut = np.flatnonzero(is_cut[row := form.length_row(key)])
                starts, sizes = segments.start[row, cut].tolist(), segments.size[row, cut].tolist()
                for number, start, size in zip(cut.tolist(), starts, sizes, strict=True):
                    column[number] = column[number][start : start + size]
            columns.append(column)
        return columns

    def _read_documents(self, records: np.ndarray) -> list[list[Any]]:
        """For each key, the values of these ascending records, and then of any left-out ones."""
        longest = _LONG * np.array(self._options.capacities)[:, None]
        is_long = (self._lengths[:, records] > longest).any(0) & (not len(self.truncated))
        # The long ones are read first and copied, since the next read may fill the same buffer.
        visits = self._long_records.visit(records[is_long], self._read_long)
        long = {visit.number: visit.chunk for visit in visits}
        wanted = [records[~is_long]]
        if len(self._left_out):
            bounds = (search(self._checked_with, records, x).tolist() for x in ("left", "right"))
            wanted += (self._left_out[a:b] for a, b in zip(*bounds, strict=True) if a < b)
        columns = list(map(list, self._form.columns(np.concatenate(wanted))))
        for place in np.flatnonzero(is_long).tolist():
            for column, value in zip(columns, long[records[place]], strict=True):
                column.insert(place, value)
        return columns

    def _read_long(self, index: int) -> tuple[list[np.ndarray], int]:
        """The arrays of a long record, and the memory that it takes to cache them."""
        listed = is_listed(self._source)
        arrays = self._form.arrays(index, read_record(self._source, index, copy=not listed))
        return arrays, 0 if listed else sum(x.nbytes for x in arrays if not is_mapped(x))


def pack(
    source: Any,
    length: int | Mapping[str, int],
    *,
    method: Literal["fit", "concat"] = "fit",
    too_long: Literal["split", "truncate", "drop", "error"] | None = None,
    lengths: Any = None,
    max_records: int | None = None,
    pad_value: Any = 0,
) -> Packed:
    """Rows of `length` tokens, each holding several records.

    A row has the record's keys (a bare array becomes "tokens"), "segment_ids" (1, 2, ... and
    0 for padding) and "positions" (from 0 in each segment). A scalar in a record is repeated over
    its segment.

    Args:
        source: A finite source of arrays, or of dicts of arrays and scalars.
        length: The length of a row. A dict, such as `{"inputs": 512, "targets": 128}`, gives each
            array a length of its own, with its own "<key>_segment_ids" and "<key>_positions".
        method: "fit" keeps records whole. "concat" lays them end to end, and cuts where a row ends.
        too_long: What "fit" does with a record that is longer than a row. The default is "split"
            for records of one array, and "error" for records of several.
        lengths: The length of each record, such as `.lengths` from an earlier run. Without them,
            `pack` goes over the source once.
        max_records: The most segments in a row.
        pad_value: A scalar, or one by key, as in `{"labels": -100}`.

    >>> row = pack([[1, 2], [3]], 4)[0]
    >>> row["tokens"].tolist(), row["segment_ids"].tolist(), row["positions"].tolist()
    ([1, 2, 3, 0], [1, 1, 2, 0], [0, 1, 0, 0])
    """
    opened = finite(source, "the source of hl.pack")
    options = PackOptions.checked(length, method, too_long, max_records)
    if len(opened) >= 2**32:
        raise ValueError(
            f"hl.pack keeps a plan for each record, up to its limit of 2^32 - 1, but the source "
            f"has {len(opened)}. Pack it once, and store the rows."
        )
    lengths = None if lengths is None else given_lengths(lengths, options.keys, len(opened))
    try:
        return Packed(opened, options, lengths, pad_value)
    except empty_packs.NothingToPackError:
        if not empty_packs.is_allowed.get():
            raise
        return cast(Packed, RecordList([]))
