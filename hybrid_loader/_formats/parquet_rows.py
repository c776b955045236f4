"""The rows of Parquet files as one source, whose chunks are their row groups."""

import collections
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hybrid_loader._formats import arrow_fill, hive
from hybrid_loader._formats.arrow_rows import ArrowRows, Piece
from hybrid_loader._formats.parquet_columns import Header, column_types
from hybrid_loader._formats.parquet_files import Footer
from hybrid_loader._sources.chunks import Chunks, Visit
from hybrid_loader._storage import urls
from hybrid_loader._storage.files import File

_FOOTER_BYTES = 2**23
"""How much of the footers to keep, as stored. Parsed, they take about ten times as much."""


class Part(NamedTuple):
    file: File
    keys: hive.Keys
    group_rows: list[int]


class Footers:
    """The ones that were used last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: collections.OrderedDict[File, Footer] = collections.OrderedDict()
        self._size = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Footers, ()

    def of(self, file: File) -> Footer:
        footer = self._kept.get(file) or Footer(file)
        with self._lock:
            self._size += 0 if self._kept.pop(file, None) else footer.size
            self._kept[file] = footer
            while self._size > _FOOTER_BYTES and len(self._kept) > 1:
                self._size -= self._kept.popitem(last=False)[1].size
        return footer


class Parquet(ArrowRows):
    decodes_chunks = True

    def __init__(
        self,
        parts: list[Part],
        kinds: dict[str, Any],
        fill: dict[str, Any],
        row_bytes: int,
        footers: Footers,
    ) -> None:
        self._arguments = parts, kinds, fill, row_bytes, footers
        self._parts, self._kinds, self._fill, self._footers = parts, kinds, fill, footers
        self._chunks = Chunks(np.cumsum([0, *(x for part in parts for x in part.group_rows)]))
        self._first_groups = np.cumsum([0, *(len(part.group_rows) for part in parts)])
        self._starts = self._chunks.edges[self._first_groups]
        given = {x: arrow_fill.filled(pa.nulls(1, kinds[x]), fill[x]).type for x in fill}
        super().__init__(kinds | given, int(self._starts[-1]), row_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Parquet, self._arguments

    def __repr__(self) -> str:
        paths = [part.file.path for part in self._parts]
        return f"parquet({paths!r}, columns={list(self._kinds)!r}, fill={self._fill or None!r})"

    def visit(self, indices: np.ndarray) -> Iterator[Visit]:
        return self._chunks.visit(indices, self._decode)

    def null_remedy(self) -> str:
        return "Give it a value with hl.parquet(..., fill={column: value})"

    def chunk_edges(self) -> np.ndarray:
        return self._chunks.edges

    def file_of(self, index: int) -> str:
        return self._parts[_run_of(self._starts, index)].file.path

    def place_of(self, index: int) -> str:
        return f"row {index - self._starts[_run_of(self._starts, index)]}"

    def close(self) -> None:
        self._chunks.close()

    def _decode(self, number: int) -> tuple[Piece, int]:
        place = _run_of(self._first_groups, number)
        file, keys, group_rows = self._parts[place]
        group = number - int(self._first_groups[place])
        stored = self._footers.of(file).read(group, set(self._kinds))
        arrays = {}
        for name, kind in self._kinds.items():
            array = stored.get(name)
            if array is None:
                array = pa.repeat(pa.scalar(keys[name]), group_rows[group])
            if array.type != kind:
                array = _cast(array, kind, f"column {name!r} of {file.path}")
            if name in self._fill:
                array = arrow_fill.filled(array, self._fill[name])
            arrays[name] = array
        return Piece(arrays), sum(array.get_total_buffer_size() for array in arrays.values())


def open_parquet(
    files: list[File], columns: Sequence[str] | None, fill: Mapping[str, Any]
) -> Parquet:
    footers = Footers()

    def inspect(file: File) -> tuple[Any, list[int], int]:
        footer = footers.of(file)
        return footer.schema, *footer.group_sizes()

    schemas, rows, sizes = zip(*urls.at_once(inspect, files), strict=True)
    parts = list(map(Part, files, hive.partition_keys([file.path for file in files]), rows))
    headers = [Header(x.file.path, y, x.keys) for x, y in zip(parts, schemas, strict=True)]
    # Writers give a file with no rows any types, or no columns.
    full = [header for header, counts in zip(headers, rows, strict=True) if any(counts)]
    kinds = column_types(full or headers[:1], columns)
    arrow_fill.check(fill, kinds)
    return Parquet(parts, kinds, dict(fill), sum(sizes) // max(1, sum(map(sum, rows))), footers)


def _cast(array: Any, kind: Any, name: str) -> Any:
    if pa.types.is_null(array.type):
        return pa.nulls(len(array), kind)
    try:
        return array.cast(kind)
    except pa.ArrowException as error:
        raise ValueError(
            f"{name} does not fit {kind}, the type that other files give it: {error}. Write all "
            "with one type."
        ) from None


def _run_of(starts: np.ndarray, index: int) -> int:
    return int(starts.searchsorted(index, side="right")) - 1
