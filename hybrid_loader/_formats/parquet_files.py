"""The footer of one Parquet file, and the columns of its row groups."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hybrid_loader._core.errors import MismatchError, StorageError
from hybrid_loader._core.limits import CHUNK_LIMIT, RECORD_LIMIT
from hybrid_loader._schema import arrow_values
from hybrid_loader._storage.files import ByteRange, FetchedRanges, File, SeekableFile

_MAGIC = b"PAR1"
_GAP = 2**13
"""Fetching this many unwanted bytes is cheaper than making another request."""
_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "BYTE_ARRAY": 4}
"""The least bytes of a decoded value, if not 8."""


def read_footer(file: File) -> bytes:
    """The footer as it is stored."""
    guess = min(file.size, _GAP if file.is_remote else 8)  # A small footer takes one request.
    end = file.read(file.size - guess, file.size) if file.size >= 12 else b""
    size = int.from_bytes(end[-8:-4], "little")
    if end[-4:] != _MAGIC or not 0 < size <= min(file.size - 12, RECORD_LIMIT):
        raise ValueError(
            f"{file.path} is not a whole Parquet file: it is empty, cut short, encrypted or "
            "in another format. Copy or write it again, or leave it out of the paths."
        )
    if size + 8 > guess:
        end = file.read(file.size - 8 - size, file.size - guess) + end
    return end[-8 - size : -8]


class Footer:
    """A file's parsed metadata, with methods to read its row groups.

    `stored` is the footer, or one that has only the row groups from number `first` on.
    """

    def __init__(self, file: File, stored: bytes, first: int = 0) -> None:
        self._file, self._first = file, first
        self._metadata: Any = None
        data = b"".join([_MAGIC, stored, len(stored).to_bytes(4, "little"), _MAGIC])
        with self._naming("its footer"):
            opened = self._open(pa.BufferReader(data))
            self._metadata, self.schema = opened.metadata, opened.schema_arrow

    def note(self, key: bytes) -> bytes | None:
        """What the writer has put under this key of the file's metadata."""
        return (self._metadata.metadata or {}).get(key)

    def group_sizes(self) -> list[int]:
        """The number of rows in each row group."""
        return [group.num_rows for group in self._groups()]

    def all_null(self) -> frozenset[str]:
        """The columns of scalars in which the statistics count a null for each row."""
        return frozenset(
            leaf.path
            for leaf in self._leaves(set(self.schema.names))
            if all(_is_all_null(group.column(leaf.number)) for group in self._groups())
        )

    def group_bytes(self, names: set[str]) -> list[int]:
        """About how much memory the named columns of each row group take, once decoded."""
        leaves = self._leaves(names)
        return [_decoded_size(group, leaves) for group in self._groups()]

    def stored_bytes(self, names: set[str]) -> list[int]:
        """How many bytes are read for the named columns of each row group."""
        leaves = self._leaves(names)
        return [sum(y - x for x, y in _ranges(group, leaves)) for group in self._groups()]

    def fetch(self, number: int, names: set[str]) -> FetchedRanges:
        """The bytes that `read` needs."""
        group = self._metadata.row_group(number - self._first)
        leaves = self._leaves(names & set(self.schema.names))
        self._check_size(number, _decoded_size(group, leaves))
        return FetchedRanges(self._file, _ranges(group, leaves))

    def read(self, number: int, names: set[str]) -> dict[str, Any]:
        """Those of the named columns that the file has, each as one array."""
        group = self._metadata.row_group(number - self._first)
        names = names & set(self.schema.names)
        leaves = self._leaves(names)
        stored = [group.column(leaf.number) for leaf in leaves]
        size = _decoded_size(group, leaves)
        self._check_size(number, size)
        # The footer counts repeated strings only once. If a column's repeats could take a large
        # part of the limit, measure its decoded size before decoding it in full.
        unknown = [x for x in stored if _may_pass(x, CHUNK_LIMIT // 16 // len(stored))]
        repeating = [x.path_in_schema for x in unknown if _holds_only_codes(x)]
        prefixed = [x.path_in_schema for x in unknown if "DELTA_BYTE_ARRAY" in x.encodings]
        source = _Fetched(FetchedRanges(self._file, _ranges(group, leaves)))
        if prefixed:
            size += self._measure(source, number, prefixed)
            self._check_size(number, size)
        with self._naming(f"row group {number}"):
            table = self._open(source, as_codes=repeating).read_row_group(
                number - self._first, sorted(names), use_threads=False
            )
            if names and table.num_rows != group.num_rows:
                raise OSError(f"it has {table.num_rows} rows, not {group.num_rows}")
        if repeating:
            arrays = {x: table[x] for x in names if any(_lies_in(path, {x}) for path in repeating)}
            chunks = [chunk for column in arrays.values() for chunk in column.chunks]
            self._check_size(number, size + sum(map(_text_bytes, chunks)))
        arrays = {name: arrow_values.one_array(table[name]) for name in names}
        old = [x.path for x in leaves if x.physical_type == "INT96"]
        if times := {x: arrays[x] for x in names if any(_lies_in(path, {x}) for path in old)}:
            self._check_microseconds(source, number, times)
        return arrays

    def _groups(self) -> Iterator[Any]:
        return map(self._metadata.row_group, range(self._metadata.num_row_groups))

    def _leaves(self, names: set[str]) -> list["_StoredColumn"]:
        return [
            _StoredColumn(number, x.path, x.physical_type, _width(x))
            for number, x in enumerate(self._metadata.schema)
            if _lies_in(x.path, names)
        ]

    def _measure(self, source: Any, number: int, paths: list[str]) -> int:
        """The decoded size of delta-encoded strings. It holds only a few rows at a time."""
        with self._naming(f"row group {number}"):
            groups = [number - self._first]
            batches = self._open(source).iter_batches(256, groups, paths, use_threads=False)
            return sum(batch.nbytes for batch in batches)

    def _check_size(self, number: int, size: int) -> None:
        if size > CHUNK_LIMIT:
            # Its records are good, and `on_error="skip"` never hides an error of this class.
            raise MismatchError(
                f"row group {number} of {self._file.path} would take {size / 2**30:,.1f} GiB, "
                f"past the limit of {CHUNK_LIMIT / 2**30:g} GiB. Ask for fewer columns, or write "
                "it with a smaller row_group_size."
            )

    def _open(self, source: Any, unit: str = "us", as_codes: list[str] | None = None) -> Any:
        """In nanoseconds, Spark's int96 times would wrap round past the year 2262."""
        return pq.ParquetFile(
            source,
            metadata=self._metadata,
            read_dictionary=as_codes or None,
            pre_buffer=False,  # It would read on Arrow's threads.
            coerce_int96_timestamp_unit=unit,
            page_checksum_verification=True,
        )

    def _check_microseconds(self, source: Any, number: int, times: dict[str, Any]) -> None:
        fine = self._open(source, "ns").read_row_group(
            number - self._first, list(times), use_threads=False
        )
        for name, array in times.items():
            in_nanoseconds = arrow_values.one_array(fine[name])
            pairs = zip(_timestamps(array), _timestamps(in_nanoseconds), strict=True)
            if not all(x.cast(exact.type, safe=False).equals(exact) for x, exact in pairs):
                raise ValueError(
                    f"column {name!r} of {self._file.path} holds int96 times finer than "
                    "microseconds. Write it as a timestamp, or leave it out of columns."
                )

    @contextlib.contextmanager
    def _naming(self, place: str) -> Iterator[None]:
        """Adds the file to Arrow's errors, which do not know it."""
        try:
            yield
        except (MemoryError, StorageError):
            raise
        except (OSError, ValueError, pa.ArrowException) as error:
            raise OSError(
                f"{self._file.path} is damaged in {place}: {str(error).strip()} Copy or write it "
                "again."
            ) from None


class _StoredColumn(NamedTuple):
    """Parquet stores each field of a struct as a column of its own."""

    number: int
    path: str
    physical_type: str
    width: int


class _Fetched(SeekableFile):
    """A file of which some byte ranges were read ahead of time, all at once."""

    def __init__(self, fetched: FetchedRanges) -> None:
        super().__init__(fetched.file)
        self._fetched = fetched

    def read(self, size: int | None = -1) -> Any:
        start = self.tell()
        if size and size > 0 and (data := self._fetched.get(start, start + size, copy=False)):
            self.seek(start + size)
            return data
        return super().read(size)


def _lies_in(path: str, names: set[str]) -> bool:
    """True if the path leads into one of these columns, whose names may have dots too."""
    while path not in names and "." in path:
        path = path.rpartition(".")[0]
    return path in names


def _timestamps(array: Any) -> Iterator[Any]:
    """The arrays of timestamps in this one, at any depth."""
    array = arrow_values.decoded(array)
    if pa.types.is_timestamp(array.type):
        yield array
    elif pa.types.is_struct(array.type):
        for field in array.flatten():
            yield from _timestamps(field)
    elif pa.types.is_nested(array.type):
        yield from _timestamps(array.values)


def _width(leaf: Any) -> int:
    is_fixed = leaf.physical_type == "FIXED_LEN_BYTE_ARRAY"
    return leaf.length if is_fixed else _WIDTHS.get(leaf.physical_type, 8)


def _decoded_size(group: Any, leaves: list[_StoredColumn]) -> int:
    size = 0
    for leaf in leaves:
        column = group.column(leaf.number)
        size += max(column.total_uncompressed_size, column.num_values * leaf.width)
    return size or 8 * group.num_rows


def _is_all_null(column: Any) -> bool:
    counts = column.statistics
    return not column.num_values or (counts is not None and counts.null_count == column.num_values)


def _may_pass(column: Any, limit: int) -> bool:
    """True for a column of strings that could exceed the limit once its repeats are expanded."""
    most = column.num_values * column.total_uncompressed_size
    return most > limit and column.physical_type == "BYTE_ARRAY"


def _holds_only_codes(column: Any) -> bool:
    """True if it is fully dictionary-encoded. Arrow reads others as dictionaries only slowly."""
    if not column.has_dictionary_page or "DELTA_BYTE_ARRAY" in column.encodings:
        return False
    return _byte_range(column)[1] - column.data_page_offset <= 4 * column.num_values + _GAP


def _text_bytes(array: Any) -> int:
    """The size of the text that dictionaries' codes stand for, at any depth."""
    if isinstance(array, pa.ExtensionArray):
        return _text_bytes(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return pc.sum(pc.binary_length(array.dictionary).take(array.indices)).as_py() or 0
    if pa.types.is_struct(array.type):
        return sum(map(_text_bytes, array.flatten()))
    return _text_bytes(array.values) if pa.types.is_nested(array.type) else 0


def _byte_range(column: Any) -> ByteRange:
    start = min(column.data_page_offset, column.dictionary_page_offset or column.data_page_offset)
    return start, start + column.total_compressed_size


def _ranges(group: Any, leaves: list[_StoredColumn]) -> list[ByteRange]:
    """Where these columns lie. Those that are close together make one range."""
    joined: list[ByteRange] = []
    for start, stop in sorted(_byte_range(group.column(leaf.number)) for leaf in leaves):
        if joined and start - joined[-1][1] <= _GAP:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined
