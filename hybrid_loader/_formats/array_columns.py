"""Arrays of equal length, gathered in bulk."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.copies import copy_record
from hybrid_loader._core.errors import Raised, pass_on_interrupt
from hybrid_loader._formats.chunked_arrays import by_chunks, common_chunk_rows
from hybrid_loader._schema.tables import without_tables
from hybrid_loader._schema.values import (
    holds_only_text,
    is_leaf,
    leaf_name,
    refuse_masked,
    to_array,
)
from hybrid_loader._sources.arrays import (
    LazyArray,
    is_array,
    is_sequence,
    mapped_file,
    rows_at_once,
    take,
)
from hybrid_loader._sources.old import Empty, Source
from hybrid_loader._sources.pickling import by_path

_RECORDS_AT_ONCE = 256
_HUGE_ROW = 2**26


class Columns(Source):
    """A pytree of arrays, in which record i is row i of each."""

    columnar = True

    def __init__(self, tree: Any) -> None:
        self._treedef: Any
        pairs, self._treedef = jax.tree.flatten_with_path(without_tables(tree), _is_column)
        if not pairs:
            raise ValueError("the source is empty. A loader needs at least one column.")
        self.num_records = _common_length(pairs)
        self._paths = [path for path, _ in pairs]
        self._columns = columns = [_prepare(x, leaf_name(path, "column")) for path, x in pairs]
        self._row_bytes = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in columns)
        in_numpy = all(isinstance(column, np.ndarray) for column in columns)
        self.in_memory = in_numpy and all(mapped_file(column) is None for column in columns)
        self.may_mask = not in_numpy or any(map(np.ma.isMaskedArray, columns))
        self._chunk_rows = common_chunk_rows(columns)
        self.decodes_chunks = any(getattr(x, "decodes_chunks", False) for x in columns)
        self.least_read = 1 if in_numpy else _RECORDS_AT_ONCE
        # Other objects, such as lists of any length, must be stacked one by one.
        self.can_gather = all(
            isinstance(x, np.ndarray) and holds_only_text(x) for x in columns if x.dtype == object
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_columns": list(map(by_path, self._columns))}

    def read_each(self, indices: Sequence[int]) -> Iterator[Any]:
        return self._read(indices, copy_objects=False)

    def read_copies(self, indices: Sequence[int]) -> Iterator[Any]:
        return self._read(indices, copy_objects=not self.can_gather)

    def _read(self, indices: Sequence[int], copy_objects: bool) -> Iterator[Any]:
        size = min(_RECORDS_AT_ONCE, rows_at_once(self._row_bytes))
        for start in range(0, len(indices), size):
            yield from self._read_together(indices[start : start + size], copy_objects)

    def _read_together(self, indices: Sequence[int], copy_objects: bool) -> Iterator[Any]:
        try:
            taken = [take(column, np.array(indices)) for column in self._columns]
            if copy_objects:
                taken = [copy_record(x) if x.dtype == object else x for x in taken]
        except BaseException as error:
            pass_on_interrupt(error)
            if len(indices) == 1:
                yield Raised(error)
                return
            taken = []
        if taken:
            yield from map(self._treedef.unflatten, zip(*taken, strict=True))
        else:
            for index in indices:
                yield from self._read_together([index], copy_objects)

    def gather(self, indices: np.ndarray, empty: Empty) -> Any:
        return self._treedef.unflatten(
            take(column, indices, functools.partial(empty, number))
            for number, column in enumerate(self._columns)
        )

    def chunk_edges(self) -> np.ndarray | None:
        if self._chunk_rows is None:
            return None
        return np.append(np.arange(0, len(self), self._chunk_rows), len(self))

    def longest_chunk(self) -> int:
        return self._chunk_rows or 0

    def blank(self) -> Any:
        if self._row_bytes < _HUGE_ROW:
            return None
        return self._treedef.unflatten(
            np.broadcast_to(np.array("" if x.dtype == object else 0, x.dtype), x.shape[1:])
            for x in self._columns
        )

    def check_plain(self, x64: bool) -> None:
        for path, column in zip(self._paths, self._columns, strict=True):
            name = leaf_name(path, "column")
            refuse_masked(column, name)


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
    return by_chunks(column)
