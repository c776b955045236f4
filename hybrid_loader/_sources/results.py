"""Checking what `Source.read` returns, and converting it to columns or to records."""

import abc
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from hybrid_loader._core import buffers
from hybrid_loader._core.copies import copy_each, copy_record, is_mapped
from hybrid_loader._core.errors import MismatchError
from hybrid_loader._schema.schema import plain_columns
from hybrid_loader._schema.tables import without_tables
from hybrid_loader._schema.values import to_array


class CountError(MismatchError):
    """A read gave too few or too many records, so none of them can be trusted."""

    def __init__(self, found: str, count: int) -> None:
        super().__init__(found, count)
        self.found, self._count = found, count

    def __str__(self) -> str:
        return (
            f"the source gave {self.found} where {self._count} were asked for. Give one record "
            "for each index, in their order, and again for an index that repeats."
        )


class RecordsOrColumns(Iterator[Any]):
    """An iterator of records that can also give them as columns, in wider dtypes."""

    @abc.abstractmethod
    def columns(self) -> Any: ...


def as_columns(result: Any, count: int) -> Any:
    """The result as a pytree of NumPy arrays with `count` rows, or None if it is records."""
    if isinstance(result, RecordsOrColumns):
        return result.columns()
    if isinstance(result, list | Iterator):
        return None
    tree = plain_columns(result) if isinstance(result, Mapping) else result
    columns = jax.tree.map(
        _as_column, without_tables(tree), is_leaf=lambda node: type(node) is list
    )
    lengths = {len(column) if column.ndim else None for column in jax.tree.leaves(columns)}
    if not lengths or None in lengths:
        raise MismatchError(
            f"the source's read returned a {type(result).__name__}. It must return a list of "
            "records, or columns: an array, a dict or tuple of arrays, or an Arrow table."
        )
    if wrong := lengths - {count}:
        raise CountError(f"a column of {wrong.pop()} rows", count)
    return columns


def as_records(result: Any, count: int, *, copy: bool = False) -> Iterator[Any]:
    """The result's `count` records. With `copy`, the caller may change them."""
    if isinstance(result, list):
        if len(result) != count:
            raise CountError(f"{len(result)} records", count)
        return copy_each(result) if copy else iter(result)
    if isinstance(result, Iterator):
        # Always copies, since a generator may fill one buffer again for its next record.
        return _exactly(map(copy_record, result), count)
    treedef: Any
    columns, treedef = jax.tree.flatten(as_columns(result, count))
    if copy:
        columns = list(map(_copied_rows, columns))
    return map(treedef.unflatten, zip(*columns, strict=True))


def settled(result: Any, count: int, *, copy: bool = False) -> Any:
    """The result as a list of records or as columns, but never as a lazy iterator.

    With `copy`, it does not change when the source reuses its buffers for the next read.
    """
    if isinstance(result, list | Iterator):
        return list(as_records(result, count, copy=copy))
    columns = as_columns(result, count)
    return jax.tree.map(_copy_column, columns) if copy else columns


def take(result: Any, offsets: np.ndarray) -> Any:
    """The records at these offsets in a result from `settled`."""
    if isinstance(result, list):
        return list(map(result.__getitem__, offsets.tolist()))
    # `take` is faster, but would first copy the whole of an array that is not contiguous.
    return jax.tree.map(
        lambda x: x.take(offsets, axis=0) if x.flags.c_contiguous else x[offsets], result
    )


def _copied_rows(column: np.ndarray) -> Iterable[Any]:
    """The rows of a column, as `copy_record` would give each."""
    if column.dtype == object or is_mapped(column):
        return map(copy_record, column)
    return _copy_column(column)


def _copy_column(column: np.ndarray) -> np.ndarray:
    if column.dtype != object:
        return column if buffers.is_new(column) else column.copy()
    copied = column.copy()
    copied.reshape(-1)[:] = np.fromiter(map(copy_record, column.flat), object, column.size)
    return copied


def _as_column(values: Any) -> np.ndarray:
    if isinstance(values, list):
        return np.fromiter(values, object, len(values))
    if hasattr(values, "detach"):
        return to_array(values, "a column")
    return np.asarray(values) if isinstance(values, np.memmap) else np.asanyarray(values)


def _exactly(records: Iterator[Any], count: int) -> Iterator[Any]:
    given = 0
    for given, record in enumerate(records, 1):
        # Check before yielding the last record, since no caller asks for more than `count`.
        if given == count and any(True for _ in records):
            raise CountError("more records", count)
        yield record
    if given < count:
        raise CountError(f"{given} records", count)
