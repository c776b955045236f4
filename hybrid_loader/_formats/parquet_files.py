"""The footer of one Parquet file, and the columns of its row groups."""

import contextlib
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from hybrid_loader._core.errors import MismatchError, StorageError
from hybrid_loader._core.limits import CHUNK_LIMIT
from hybrid_loader._formats.parquet_metadata import (
    byte_ranges,
    decoded_size,
    holds_only_codes,
    is_all_null,
    lies_in,
    may_exceed,
    stored_columns,
)
from hybrid_loader._schema import arrow_values
from hybrid_loader._storage.files import FetchedRanges, File, SeekableFile

MAGIC = b"PAR1"


class Footer:
    """A file's parsed metadata, with methods to read its row groups.

    `stored` is the footer, or one that has only the row groups from number `first` on.
    """

    def __init__(self, file: File, stored: bytes, first: int = 0) -> None:
        self._file, self._first = file, first
        self._metadata: Any = None
        data = b"".join([MAGIC, stored, len(stored).to_bytes(4, "little"), MAGIC])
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
            for leaf in stored_columns(self._metadata, set(self.schema.names))
            if all(is_all_null(group.column(leaf.number)) for group in self._groups())
        )

    def group_bytes(self, names: set[str]) -> list[int]:
        """About how much memory the named columns of each row group take, once decoded."""
        leaves = stored_columns(self._metadata, names)
        return [decoded_size(group, leaves) for group in self._groups()]

    def stored_bytes(self, names: set[str]) -> list[int]:
        """How many bytes are read for the named columns of each row group."""
        leaves = stored_columns(self._metadata, names)
        return [sum(y - x for x, y in byte_ranges(group, leaves)) for group in self._groups()]

    def fetch(self, number: int, names: set[str]) -> FetchedRanges:
        """The bytes that `read` needs."""
        group = self._metadata.row_group(number - self._first)
        leaves = stored_columns(self._metadata, names & set(self.schema.names))
        self._check_size(number, decoded_size(group, leaves))
        return FetchedRanges(self._file, byte_ranges(group, leaves))

    def read(self, number: int, names: set[str]) -> dict[str, Any]:
        """Those of the named columns that the file has, each as one array."""
        group = self._metadata.row_group(number - self._first)
        names = names & set(self.schema.names)
        leaves = stored_columns(self._metadata, names)
        stored = [group.column(leaf.number) for leaf in leaves]
        size = decoded_size(group, leaves)
        self._check_size(number, size)
        # The footer counts repeated strings only once. If a column's repeats could take a large
        # part of the limit, measure its decoded size before decoding it in full.
        unknown = [x for x in stored if may_exceed(x, CHUNK_LIMIT // 16 // len(stored))]
        repeating = [x.path_in_schema for x in unknown if holds_only_codes(x)]
        prefixed = [x.path_in_schema for x in unknown if "DELTA_BYTE_ARRAY" in x.encodings]
        source = _FetchedFile(FetchedRanges(self._file, byte_ranges(group, leaves)))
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
            chunks = [chunk for x in _owners(repeating, names) for chunk in table[x].chunks]
            self._check_size(number, size + sum(map(_text_bytes, chunks)))
        arrays = {name: arrow_values.one_array(table[name]) for name in names}
        int96 = [x.path for x in leaves if x.physical_type == "INT96"]
        if times := {x: arrays[x] for x in _owners(int96, names)}:
            self._check_microseconds(source, number, times)
        return arrays

    def _groups(self) -> Iterator[Any]:
        return map(self._metadata.row_group, range(self._metadata.num_row_groups))

    def _measure(self, source: Any, number: int, paths: list[str]) -> int:
        """The decoded size of delta-encoded strings. It holds only a few rows at a time."""
        with self._naming(f"row group {number}"):
            groups = [number - self._first]
            batches = self._open(source).iter_batches(256, groups, paths, use_threads=False)
            return sum(batch.nbytes for batch in batches)

    def _check_size(self, number: int, size: int) -> None:
        if size > CHUNK_LIMIT:
            # The records are not bad, so raise an error that `on_error="skip"` does not skip.
            raise MismatchError(
                f"row group {number} of {self._file.path} would take {size / 2**30:,.1f} GiB, "
                f"past the limit of {CHUNK_LIMIT / 2**30:g} GiB. Ask for fewer columns, or write "
                "it with a smaller row_group_size."
            )

    def _open(self, source: Any, unit: str = "us", as_codes: list[str] | None = None) -> Any:
        """`unit` is for Spark's int96 times, which in nanoseconds would overflow after 2262."""
        return pq.ParquetFile(
            source,
            metadata=self._metadata,
            read_dictionary=as_codes or None,
            pre_buffer=False,  # It would read on Arrow's threads.
            coerce_int96_timestamp_unit=unit,
            page_checksum_verification=True,
        )

    def _check_microseconds(self, source: Any, number: int, times: dict[str, Any]) -> None:
        """Raises if reading these columns' int96 times in microseconds has truncated any."""
        fine = self._open(source, "ns").read_row_group(
            number - self._first, list(times), use_threads=False
        )
        for name, array in times.items():
            in_nanoseconds = arrow_values.one_array(fine[name])
            pairs = zip(_flat_arrays(array), _flat_arrays(in_nanoseconds), strict=True)
            pairs_of_times = ((x, exact) for x, exact in pairs if pa.types.is_timestamp(x.type))
            if not all(x.cast(exact.type, safe=False).equals(exact) for x, exact in pairs_of_times):
                raise ValueError(
                    f"column {name!r} of {self._file.path} holds int96 times finer than "
                    "microseconds. Write it as a timestamp, or leave it out of columns."
                )

    @contextlib.contextmanager
    def _naming(self, place: str) -> Iterator[None]:
        """Adds the file's path and this place in it to Arrow's errors."""
        try:
            yield
        except (MemoryError, StorageError):
            raise
        except (OSError, ValueError, pa.ArrowException) as error:
            raise OSError(
                f"{self._file.path} is damaged in {place}: {str(error).strip()} Copy or write it "
                "again."
            ) from None


class _FetchedFile(SeekableFile):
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


def _owners(paths: list[str], names: set[str]) -> list[str]:
    """Those of the named columns that contain one of the stored columns at these paths."""
    return [name for name in names if any(lies_in(path, {name}) for path in paths)]


def _flat_arrays(array: Any) -> Iterator[Any]:
    """The arrays of scalars inside this one, at any depth."""
    if isinstance(array, pa.ExtensionArray):
        yield from _flat_arrays(array.storage)
    elif pa.types.is_struct(array.type):
        for field in array.flatten():
            yield from _flat_arrays(field)
    elif pa.types.is_nested(array.type):
        yield from _flat_arrays(array.values)
    else:
        yield array


def _text_bytes(array: Any) -> int:
    """The size of the text that the dictionary codes in this array stand for."""
    coded = (x for x in _flat_arrays(array) if isinstance(x, pa.DictionaryArray))
    return sum(pc.sum(pc.binary_length(x.dictionary).take(x.indices)).as_py() or 0 for x in coded)
