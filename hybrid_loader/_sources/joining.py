"""Joining the records from several chunks or sources into the result of one read."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from numpy.ma import MaskedArray

from hybrid_loader._core import buffers
from hybrid_loader._schema.leaf import jax_dtype
from hybrid_loader._sources.results import RecordsOrColumns, as_records, take

Placed = tuple[np.ndarray, Any]
"""The places of some records in the joined result, and those records as a list or as columns."""


def join(results: Iterable[Placed], count: int) -> Any:
    """Joins results into one of `count` records, as columns if their structure and types agree.

    Otherwise it returns records, so that no record's dtype depends on those that are read with it.
    """
    remaining, joined = iter(results), _JoinedColumns(count)
    for places, result in remaining:
        if len(places) == count:
            return result
        if not joined.add(places, result):
            every = [*joined.added(), (places, result), *remaining]
            if _differ_only_in_width([result for _, result in every]):
                return _Widened(every, count)
            return _join_records(every, count)
    return joined.columns()


class _JoinedColumns:
    """Copies the rows of one result at a time, so that the next result can reuse their memory."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._form: Any = None
        self._columns: list[np.ndarray] = []
        self._places: list[np.ndarray] = []

    def add(self, places: np.ndarray, result: Any) -> bool:
        """Returns False, and adds nothing, if the result does not fit those before it."""
        columns, form = _flatten(result)
        if form is None or self._form not in (None, form):
            return False
        if self._form is None:
            self._form = form
            self._columns = [_empty_like(column, self._count) for column in columns]
        for target, column in zip(self._columns, columns, strict=True):
            target[places] = column
        self._places.append(places)
        return True

    def columns(self) -> Any:
        return self._form[0].unflatten(self._columns) if self._form else []

    def added(self) -> list[Placed]:
        """The results that were added."""
        return [(places, take(self.columns(), places)) for places in self._places]


class _Widened(RecordsOrColumns):
    """Columns whose dtypes differ only in width, as int32 and int64 do. A batch has just one."""

    def __init__(self, results: list[Placed], count: int) -> None:
        self._results, self._count = results, count

    def __next__(self) -> Any:
        return next(self._records)

    def columns(self) -> Any:
        places, results = zip(*self._results, strict=True)
        order = np.concatenate(places).argsort()
        return take(jax.tree.map(lambda *columns: np.concatenate(columns), *results), order)

    @functools.cached_property
    def _records(self) -> Iterator[Any]:
        return iter(_join_records(self._results, self._count))


def _flatten(result: Any) -> tuple[list[np.ndarray], Any]:
    """The columns, and their structure and types, which are None for records or masked arrays."""
    if isinstance(result, list):
        return [], None
    columns, treedef = jax.tree.flatten(result)
    if any(isinstance(column, MaskedArray) for column in columns):
        return [], None
    return columns, (treedef, [(type(x), x.shape[1:], x.dtype) for x in columns])


def _differ_only_in_width(results: list[Any]) -> bool:
    forms = [_flatten(result)[1] for result in results]
    if None in forms:
        return False
    narrowed = {
        (treedef, *((shape, jax_dtype(dtype, x64=False)) for _, shape, dtype in columns))
        for treedef, columns in forms
    }
    return len(narrowed) == 1


def _empty_like(column: np.ndarray, count: int) -> np.ndarray:
    array = buffers.empty((count, *column.shape[1:]), column.dtype)
    # A subclass may give its rows in a form of its own, as Hugging Face's columns do.
    return array if type(column) is np.ndarray else array.view(type(column))


def _join_records(results: list[Placed], count: int) -> list[Any]:
    records: list[Any] = [None] * count
    for places, result in results:
        for place, record in zip(places.tolist(), as_records(result, len(places)), strict=True):
            records[place] = record
    return records
