"""Arrays of equal length, gathered in bulk."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.copies import is_mapped
from hybrid_loader._formats.chunked_arrays import common_chunk_rows, open_array
from hybrid_loader._formats.listed_images import decode_images, holds_images
from hybrid_loader._schema.tables import without_tables
from hybrid_loader._schema.values import is_leaf, leaf_name, to_array
from hybrid_loader._sources.arrays import LazyArray, is_array, is_sequence, rows_at_once, take_rows
from hybrid_loader._sources.pickling import by_path
from hybrid_loader._sources.results import as_records
from hybrid_loader._sources.source import Source

_MOST_BYTES = 2**28
"""A larger read from files gives a few records at a time, which a transform may shrink."""


class Columns(Source):
    """A pytree of arrays, in which record i is row i of each."""

    def __init__(self, tree: Any) -> None:
        self._treedef: Any
        pairs, self._treedef = jax.tree.flatten_with_path(without_tables(tree), _is_column)
        if not pairs:
            raise ValueError("the source is empty. A loader needs at least one column.")
        self._length = _common_length(pairs)
        self._columns = columns = [
            _prepare(x, leaf_name(path, "column") if path else "the array") for path, x in pairs
        ]
        self._row_bytes = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in columns)
        self._chunk_rows = common_chunk_rows(columns)
        self._in_numpy = all(isinstance(column, np.ndarray) for column in columns)
        self.is_in_memory = self._in_numpy and not any(map(is_mapped, columns))
        self.decodes_chunks = any(isinstance(x, LazyArray) and x.decodes_chunks for x in columns)
        self._with_images = [number for number, x in enumerate(columns) if _holds_images(x)]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_columns": list(map(by_path, self._columns))}

    def __len__(self) -> int:
        return self._length

    @property
    def arrays(self) -> list[Any]:
        return self._columns

    def read(self, indices: np.ndarray) -> Any:
        for number in self._with_images:
            decode_images(self._columns[number][indices].tolist())
        if len(indices) == 1 and self._in_numpy:
            # Views, since the loader reads one record for its form, and it may be huge.
            index = int(indices[0])
            return self._treedef.unflatten(x[index : index + 1] for x in self._columns)
        is_large = len(indices) > 1 and len(indices) * self._row_bytes > _MOST_BYTES
        if is_large and not self.is_in_memory:
            return self._take_few_at_a_time(indices)
        return self._treedef.unflatten(take_rows(column, indices) for column in self._columns)

    def chunk_edges(self) -> np.ndarray | None:
        if self._chunk_rows is None:
            return None
        return np.append(np.arange(0, len(self), self._chunk_rows), len(self))

    def chunk_bytes(self) -> np.ndarray | None:
        if (edges := self.chunk_edges()) is None:
            return None
        lazy = [x for x in self._columns if isinstance(x, LazyArray)]
        return np.diff(edges) * sum(x.stored_row_bytes for x in lazy)

    def longest_chunk(self) -> int:
        return self._chunk_rows or 0

    def _take_few_at_a_time(self, indices: np.ndarray) -> Iterator[Any]:
        size = rows_at_once(self._row_bytes)
        for start in range(0, len(indices), size):
            some = indices[start : start + size]
            yield from as_records(self.read(some), len(some))


def _holds_images(column: Any) -> bool:
    is_listed = isinstance(column, np.ndarray) and column.dtype == object
    return is_listed and holds_images(column[:1].tolist())


def _is_column(node: Any) -> bool:
    return type(node) is list or is_leaf(node)


def _common_length(pairs: list[tuple[Any, Any]]) -> int:
    lengths = {}
    for path, column in pairs:
        name = leaf_name(path, "column")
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
    """Brings to NumPy what is in memory, and leaves alone what reads from a file."""
    if not is_array(column):
        column = list(column)
        if is_leaf(column):
            try:
                return to_array(column, name)
            except ValueError:
                pass  # Ragged or with nulls, which a record transform may yet mend.
        return np.fromiter(column, object, len(column))
    if isinstance(column, LazyArray):
        return column
    if hasattr(column, "to_numpy"):
        return np.asarray(column)
    is_unmasked = isinstance(column, np.ma.MaskedArray) and not np.ma.is_masked(column)
    if hasattr(column, "detach") or isinstance(column, jax.Array) or is_unmasked:
        column = to_array(column, name)
    return open_array(column, name)
