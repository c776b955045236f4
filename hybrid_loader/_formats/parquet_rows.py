"""The rows of Parquet files as one source, whose chunks are their row groups."""

import copy
import functools
import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from hybrid_loader._formats import arrow_fill, hive
from hybrid_loader._formats.parquet_columns import Header, column_types
from hybrid_loader._formats.parquet_footers import Footers
from hybrid_loader._schema import arrow_types, arrow_values
from hybrid_loader._schema.values import default_float, refuse_rounding
from hybrid_loader._sources.chunked import ChunkedSource
from hybrid_loader._sources.chunks import locate
from hybrid_loader._storage.files import FetchedRanges, File
from hybrid_loader._storage.threads import at_once


class Parquet(ChunkedSource):
    """See `hl.parquet`."""

    _hl_copies_chunks = False  # Arrow decodes each row group into new memory.

    def __init__(
        self, files: list[File], columns: Sequence[str] | None, fill: Mapping[str, Any]
    ) -> None:
        self.files, self.fill = files, dict(fill)
        self._keys = hive.partition_keys([file.path for file in files])
        self._footers = Footers(files)
        found = at_once(functools.partial(self._inspect, columns), range(len(files)))
        headers, sizes, nbytes, remote_bytes, digests = zip(*found, strict=True)
        self._fingerprint = _fingerprint(digests, self._keys)

        self.chunk_sizes = [size for of_file in sizes for size in of_file]
        self._chunk_bytes = np.array([size for of_file in nbytes for size in of_file], np.int64)
        if any(file.is_remote for file in files):
            self._hl_remote_bytes = np.array([x for y in remote_bytes for x in y], np.int64)
        self._first_groups = np.cumsum([0, *map(len, sizes)])
        self._first_rows = np.cumsum([0, *map(sum, sizes)])

        # Ignore files with no rows, since writers give them arbitrary types or no columns.
        full = [header for header, of_file in zip(headers, sizes, strict=True) if any(of_file)]
        self._kinds = column_types(full or headers[:1], columns)
        self._floats = default_float()
        arrow_fill.check(fill, self._kinds)

    def __repr__(self) -> str:
        paths = [file.path for file in self.files]
        return f"parquet({paths!r}, columns={list(self._kinds)!r}, fill={self.fill or None!r})"

    def fingerprint(self) -> str:
        return self._fingerprint

    def chunk_bytes(self) -> np.ndarray | None:
        return self._chunk_bytes

    def read_chunk(self, number: int) -> Any:
        place, group = locate(self._first_groups, number)
        file, footer = self.files[place], self._footers.of_group(place, group)
        stored = footer.read(group, set(self._kinds))
        arrays = {}
        for name, kind in self._kinds.items():
            array = stored.get(name)
            if array is None:
                array = pa.repeat(pa.scalar(self._keys[place][name]), self.chunk_sizes[number])
            # A column that was read as a dictionary may stay one.
            if array.type != kind and (
                name not in stored or footer.schema.field(name).type != kind
            ):
                array = _cast(array, kind, f"column {name!r} of {file.path}", self._floats)
            if name in self.fill:
                array = arrow_fill.filled(array, self.fill[name])
            arrays[name] = array
        return pa.table(arrays)

    def lengths_of(self, indices: np.ndarray) -> np.ndarray | None:
        if not all(arrow_types.is_list(arrow_types.bare(x)) for x in self._kinds.values()):
            return None
        columns = self.read(indices)
        if isinstance(columns, list):  # The row groups differ in form.
            return None
        try:
            found = [list(map(len, column)) for column in jax.tree.leaves(columns)]
        except TypeError:  # A list is null.
            return None
        return np.array(found[0], np.int64) if found.count(found[0]) == len(found) else None

    def file_of(self, index: int) -> str:
        return self.files[locate(self._first_rows, index)[0]].path

    def place_of(self, index: int) -> str:
        return f"row {locate(self._first_rows, index)[1]}"

    def _hl_only_key(self, key: Any) -> "Parquet | None":
        """The same files with only this column, in which `hl.windows` looks for episodes."""
        if key not in self._kinds:
            return None
        narrowed = copy.copy(self)
        narrowed._kinds = {key: self._kinds[key]}
        return narrowed

    def _hl_fetch(self, number: int) -> FetchedRanges:
        place, group = locate(self._first_groups, number)
        return self._footers.of_group(place, group).fetch(group, set(self._kinds))

    def _inspect(
        self, columns: Sequence[str] | None, place: int
    ) -> tuple[Header, list[int], list[int], list[int], str]:
        """A file's header, each row group's rows, decoded bytes and remote bytes, and a digest."""
        file, (footer, stored) = self.files[place], self._footers.whole(place)
        names, sizes = set(columns or footer.schema.names), footer.group_sizes()
        remote_bytes = footer.stored_bytes(names) if file.is_remote else [0] * len(sizes)
        header = Header(file.path, footer.schema, self._keys[place], footer.all_null())
        digest = hashlib.sha256(stored).hexdigest()
        return header, sizes, footer.group_bytes(names), remote_bytes, digest


def _fingerprint(digests: Sequence[str], keys: Sequence[hive.Keys]) -> str:
    """A digest of the footers and partition keys. Checkpoints store it, so it must never change.

    It ignores `columns` and `fill`, since they do not change which record is which.
    """
    files = [[digest, sorted(x.items())] for digest, x in zip(digests, keys, strict=True)]
    return hashlib.sha256(json.dumps(files).encode()).hexdigest()[:32]


def _cast(array: Any, kind: Any, name: str, floats: np.dtype) -> Any:
    """Casts to the type that all the files share. `floats` is the dtype that JAX gives float64."""
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    for integers in _integers_among_floats(array, kind):
        remedy = "Other files hold floats in it. Write all with one type."
        refuse_rounding(integers.drop_null().to_numpy(), floats, name, remedy)
    try:
        return array.cast(kind)
    except pa.ArrowException as error:
        raise ValueError(
            f"{name} does not fit {kind}, the type that other files give it: {error}. Write all "
            "with one type."
        ) from None


def _integers_among_floats(array: Any, kind: Any) -> Iterator[Any]:
    """The integers in the array, at any depth, of which a cast to `kind` makes floats."""
    array, kind = arrow_values.decoded(array), arrow_types.bare(kind)
    if pa.types.is_integer(array.type) and pa.types.is_floating(kind):
        yield array
    elif pa.types.is_struct(array.type):
        for name, field in zip(array.type.names, array.flatten(), strict=True):
            yield from _integers_among_floats(field, kind.field(name).type)
    elif pa.types.is_map(array.type):
        yield from _integers_among_floats(array.keys, kind.key_type)
        yield from _integers_among_floats(array.items, kind.item_type)
    elif arrow_types.is_list(array.type):
        yield from _integers_among_floats(array.flatten(), kind.value_type)
