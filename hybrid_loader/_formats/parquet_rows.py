"""The rows of Parquet files as one source, whose chunks are their row groups."""

import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from hybrid_loader._formats import arrow_fill, hive
from hybrid_loader._formats.parquet_columns import Header, column_types
from hybrid_loader._formats.parquet_footers import Footers
from hybrid_loader._schema import arrow_types
from hybrid_loader._sources.chunked import ChunkedSource
from hybrid_loader._storage import urls
from hybrid_loader._storage.files import File


class Parquet(ChunkedSource):
    """See `hl.parquet`."""

    _hl_copies_chunks = False  # Arrow decodes each row group into new memory.

    def __init__(
        self, files: list[File], columns: Sequence[str] | None, fill: Mapping[str, Any]
    ) -> None:
        self._files, self._fill = files, dict(fill)
        self._keys = hive.partition_keys([file.path for file in files])
        self._footers = Footers(files)
        found = urls.at_once(functools.partial(self._inspect, columns), range(len(files)))
        schemas, sizes, nbytes, digests = zip(*found, strict=True)
        self._fingerprint = _fingerprint(digests, self._keys)

        self.chunk_sizes = [size for of_file in sizes for size in of_file]
        self._chunk_bytes = np.array([size for of_file in nbytes for size in of_file], np.int64)
        self._first_groups = np.cumsum([0, *map(len, sizes)])
        self._first_rows = np.cumsum([0, *map(sum, sizes)])

        headers = list(map(Header, (file.path for file in files), schemas, self._keys))
        # Writers give a file with no rows any types, or no columns.
        full = [header for header, of_file in zip(headers, sizes, strict=True) if any(of_file)]
        self._kinds = column_types(full or headers[:1], columns)
        arrow_fill.check(fill, self._kinds)

    def __repr__(self) -> str:
        paths = [file.path for file in self._files]
        return f"parquet({paths!r}, columns={list(self._kinds)!r}, fill={self._fill or None!r})"

    def fingerprint(self) -> str:
        return self._fingerprint

    def chunk_bytes(self) -> np.ndarray | None:
        return self._chunk_bytes

    def read_chunk(self, number: int) -> Any:
        place = _run_of(self._first_groups, number)
        file, group = self._files[place], number - int(self._first_groups[place])
        stored = self._footers.of_group(place, group).read(group, set(self._kinds))
        arrays = {}
        for name, kind in self._kinds.items():
            array = stored.get(name)
            if array is None:
                array = pa.repeat(pa.scalar(self._keys[place][name]), self.chunk_sizes[number])
            if array.type != kind:
                array = _cast(array, kind, f"column {name!r} of {file.path}")
            if name in self._fill:
                array = arrow_fill.filled(array, self._fill[name])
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
        return self._files[_run_of(self._first_rows, index)].path

    def place_of(self, index: int) -> str:
        return f"row {index - self._first_rows[_run_of(self._first_rows, index)]}"

    def _inspect(
        self, columns: Sequence[str] | None, place: int
    ) -> tuple[Any, list[int], list[int], str]:
        """A file's schema, the rows and the bytes of each row group, and its footer's digest."""
        footer, stored = self._footers.whole(place)
        nbytes = footer.group_bytes(set(columns or footer.schema.names))
        return footer.schema, footer.group_sizes(), nbytes, hashlib.sha256(stored).hexdigest()


def _fingerprint(digests: Sequence[str], keys: Sequence[hive.Keys]) -> str:
    """Checkpoints hold it, so it must never change.

    `columns` and `fill` have no part in it, since they do not change which record is which.
    """
    files = [[digest, sorted(x.items())] for digest, x in zip(digests, keys, strict=True)]
    return hashlib.sha256(json.dumps(files).encode()).hexdigest()[:32]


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
    """The number of the last start that is not past the index."""
    return int(starts.searchsorted(index, side="right")) - 1
