"""Converting pandas and Polars series to Arrow arrays, where that changes no value."""

import datetime
import decimal
import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from hybrid_loader._schema.arrow_values import objects
from hybrid_loader._schema.values import default_float, first_rounded, is_null

_TIMES = datetime.date, datetime.datetime, datetime.time, datetime.timedelta
_SCALARS = frozenset({bool, int, float, str, bytes, decimal.Decimal, *_TIMES})


def from_pandas(series: Any) -> Any:
    """The series as an Arrow array, or as a NumPy array if Arrow cannot hold it unchanged."""
    is_numpy = isinstance(series.dtype, np.dtype)
    if is_numpy and series.dtype == object and not _keeps_values(list(series)):
        return np.asarray(series)
    try:
        # Keep NaNs as they are. Converting them to nulls and back would copy the column.
        return pa.array(series, from_pandas=not (is_numpy and series.dtype.kind == "f"))
    except (pa.ArrowException, ValueError, TypeError, OverflowError):
        return np.asarray(series)


def from_polars(series: Any) -> Any:
    """The series as an Arrow array, or as a NumPy array of objects if Arrow cannot hold it."""
    if series.dtype.is_object():  # Arrow would get the objects' memory addresses.
        return objects(series.to_list())
    try:
        return series.to_arrow()
    except pa.ArrowInvalid:  # Arrow has no 128-bit integers.
        return objects(series.to_list())


def holds_lists(series: Any) -> bool:
    """True for a pandas column that holds Python lists."""
    return series.dtype == object and any(type(value) is list for value in series)


def as_lists(rows: Any) -> Any:
    """Converts arrays of numbers or objects back to Python lists, at any depth.

    Code that was written for a column of lists needs lists. For example, `record["ids"] + [eos]`
    appends to a list, but adds to each item of an array.
    """
    if isinstance(rows, dict):
        return {key: as_lists(value) for key, value in rows.items()}
    if isinstance(rows, np.ndarray | np.generic) and rows.dtype.kind in "biuf":
        return rows.tolist()
    return list(map(as_lists, rows)) if isinstance(rows, np.ndarray | list) else rows


def _keeps_values(values: list[Any], in_lists: bool = False) -> bool:
    """True if Arrow would change none of these Python objects.

    Arrow silently picks one type for a column: text mixed with bytes becomes bytes, a datetime
    mixed with dates loses its time, and a pandas `Timestamp` loses its nanoseconds.
    """
    kinds = set(map(type, values))
    if len(kinds) > 1 or not kinds <= _SCALARS:
        values = [x for x in values if not is_null(x) and type(x).__name__ != "NaTType"]
        kinds = set(map(type, values))
    if kinds == {int, float}:
        # Ints may become floats within one field, but not within a list, whose items may be
        # different fields, as in `[label, weight]`.
        integers = [x for x in values if type(x) is int]
        return not in_lists and first_rounded(integers, default_float()) is None
    if kinds == {list}:
        return _keeps_values(list(itertools.chain.from_iterable(values)), in_lists=True)
    if kinds == {dict}:
        keys = set().union(*values)
        return all(type(key) is str and _keeps_values([x.get(key) for x in values]) for key in keys)
    if kinds == {np.ndarray}:
        dtypes = {value.dtype for value in values}
        if dtypes == {np.dtype(object)}:  # This is how pandas reads nested lists from Parquet.
            return _keeps_values([item for value in values for item in value.flat])
        return len(dtypes) == 1
    return len(kinds) <= 1 and all(x in _SCALARS or issubclass(x, np.generic) for x in kinds)
