"""Arrays of equal length, gathered in bulk."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.copies import is_mapped
from hybrid_loader._formats import xarrays
from hybrid_loader._formats.bounded_reads import read_bounded
from hybrid_loader._formats.chunked_arrays import (
    common_chunk_edges,
    common_chunk_rows,
    open_array,
    take_slices,
)
from hybrid_loader._formats.listed_images import decode_images, holds_images
from hybrid_loader._schema.tables import without_tables
from hybrid_loader._schema.values import is_leaf, leaf_name, to_array
from hybrid_loader._sources.arrays import LazyArray, is_array, is_sequence, take_rows
from hybrid_loader._sources.pickling import by_path
from hybrid_loader._sources.results import as_records
from hybrid_loader._sources.source import Source

_MOST_BYTES = 2**28
"""A larger read from files yields a few records at a time, so that transforms can shrink them."""


class Columns(Source):
    """A pytree of arrays, in which record i is row i of each."""

    def __init__(self, tree: Any) -> None:
        self._treedef: Any
        given = jax.tree.leaves(tree, _is_column)
        self._xarray_digests = [xarrays.fingerprint(x) for x in given if xarrays.is_xarray(x)]
        if self._xarray_digests:
            tree = jax.tree.map(_without_xarray, tree, is_leaf=_is_column)
        pairs, self._treedef = jax.tree.flatten_with_path(without_tables(tree), _is_column)
        if not pairs:
            raise ValueError("the source is empty. A loader needs at least one column.")
        self._length = _common_length(pairs)
        self._columns = columns = [
            _prepare(x, leaf_name(path, "column") if path else "the array") for path, x in pairs
        ]
        self.row_bytes = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in columns)
        self._chunk_rows = common_chunk_rows(columns)
        self._in_numpy = all(isinstance(column, np.ndarray) for column in columns)
        self.is_in_memory = self._in_numpy and not any(map(is_mapped, columns))
        self.decodes_chunks = any(isinstance(x, LazyArray) and x.decodes_chunks for x in columns)
        self.holds_no_objects = not any(x.dtype.hasobject for x in columns)
        self._with_images = [number for number, x in enumerate(columns) if _holds_images(x)]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_columns": list(map(by_path, self._columns))}

    def __len__(self) -> int:
        return self._length

    @property
    def tree(self) -> Any:
        return self._treedef.unflatten(self._columns)

    @property
    def only_array(self) -> Any:
        """Its one column, or None if the records are dicts or tuples."""
        return self._columns[0] if self._treedef.node_data() is None else None

    def inner_sources(self) -> Sequence[Source]:
        """The columns that are windows."""
        return [x for x in self._columns if isinstance(x, Source)]

    def close(self) -> None:
        for source in self.inner_sources():
            source.close()

    def fingerprint(self) -> str | None:
        digests = [*self._xarray_digests, *(x.fingerprint() or "" for x in self.inner_sources())]
        return " ".join(digests) or None

    def read(self, indices: np.ndarray) -> Any:
        for number in self._with_images:
            decode_images(self._columns[number][indices].tolist())
        if len(indices) == 1 and self._in_numpy:
            # Return views. The loader reads one record to learn its shape, and it may be huge.
            index = int(indices[0])
            return self._treedef.unflatten(x[index : index + 1] for x in self._columns)
        is_large = len(indices) > 1 and len(indices) * self.row_bytes > _MOST_BYTES
        if is_large and not self.is_in_memory:
            return read_bounded(lambda x: as_records(self.read(x), len(x)), indices, self.row_bytes)
        return self.take(indices)

    def take(self, indices: np.ndarray) -> Any:
        """The columns at these indices, which may have several axes."""
        return self._treedef.unflatten(take_rows(column, indices) for column in self._columns)

    def take_slices(self, starts: np.ndarray, length: int) -> Any:
        return self._treedef.unflatten(take_slices(x, starts, length) for x in self._columns)

    def chunk_edges(self) -> np.ndarray | None:
        if self._chunk_rows is None:
            return next((x.chunk_edges() for x in self._chunked_windows()), None)
        return common_chunk_edges(self._columns, self._chunk_rows)

    def chunk_bytes(self) -> np.ndarray | None:
        if self._chunk_rows is None:
            return next((x.chunk_bytes() for x in self._chunked_windows()), None)
        edges = common_chunk_edges(self._columns, self._chunk_rows)
        lazy = [x for x in self._columns if isinstance(x, LazyArray)]
        return np.diff(edges) * sum(x.stored_row_bytes for x in lazy)

    def longest_chunk(self) -> int:
        return self._chunk_rows or next((x.longest_chunk() for x in self._chunked_windows()), 0)

    def _chunked_windows(self) -> Iterator[Source]:
        return (x for x in self.inner_sources() if x.longest_chunk())

    def _hl_only_key(self, key: Any) -> Source | None:
        tree = self.tree
        names = (
            tree if isinstance(tree, dict) else isinstance(tree, np.ndarray) and tree.dtype.names
        )
        return Columns({key: tree[key]}) if names and key in names else None


def _without_xarray(node: Any) -> Any:
    return xarrays.to_columns(node) if xarrays.is_xarray(node) else node


def _holds_images(column: Any) -> bool:
    is_listed = isinstance(column, np.ndarray) and column.dtype == object
    return is_listed and holds_images(column[:1].tolist())


def _is_column(node: Any) -> bool:
    return type(node) is list or is_leaf(node)


def _common_length(pairs: list[tuple[Any, Any]]) -> int:
    lengths = {}
    for path, column in pairs:
        name = leaf_name(path, "column")
        if isinstance(column, LazyArray) and not is_array(column):
            raise TypeError(
                f"{name} is windows of several arrays, but a column is one array. Call hl.windows "
                "once, on a dict of all the columns, with a dict as its length."
            )
        if not is_array(column) and not is_sequence(column):
            raise TypeError(
                f"{name} is a {type(column).__name__}, but a column is an array with one "
                "row for each record. Pass records in a list, or one split of a dataset."
            )
        lengths[name] = column.shape[0] if is_array(column) else len(column)
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"the columns must have one length, but {found}.")
    return lengths[name]


def _prepare(column: Any, name: str) -> Any:
    """Converts a column that is in memory to NumPy. One that reads from a file stays lazy."""
    if not is_array(column):
        column = list(column)
        if is_leaf(column):
            try:
                return to_array(column, name)
            except ValueError:
                pass  # It is ragged or has nulls. A record transform may still fix that.
        return np.fromiter(column, object, len(column))
    if isinstance(column, LazyArray):
        return column
    if hasattr(column, "to_numpy"):
        return np.asarray(column)
    is_unmasked = isinstance(column, np.ma.MaskedArray) and not np.ma.is_masked(column)
    if hasattr(column, "detach") or isinstance(column, jax.Array) or is_unmasked:
        column = to_array(column, name)
    return open_array(column, name)
