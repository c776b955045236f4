"""The columns of pandas and Polars as NumPy arrays, with nothing rounded silently."""

import re
import sys
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from hybrid_loader._schema.values import NullText, is_null

_EXACT = 2**53


class Converted(NamedTuple):
    array: Any
    integers: np.ndarray | None = None
    """The values of a column of integers with nulls, which `array` cannot hold as integers."""


def is_frame(value: Any) -> bool:
    return hasattr(value, "to_numpy") and hasattr(value, "columns")


def convert(column: Any) -> Converted:
    """A series, or a frame as rows of numbers."""
    if not is_frame(column):
        _check_structs(column)
        return _convert_series(_with_one_length(column))
    series = [x for _, x in column.items()] if hasattr(column, "items") else column.get_columns()
    # pandas would make objects of floats beside booleans.
    converted = list(map(_convert_series, series))
    arrays = [x.array for x in converted]
    is_numeric = arrays and all(array.dtype.kind in "biuf" for array in arrays)
    rows = np.column_stack(arrays) if is_numeric else np.asarray(column)
    if rows.dtype.kind == "f":
        _warn_of_rounding(zip((x.name for x in series), arrays, strict=True))
    integers = [x.integers for x in converted if x.integers is not None]
    return Converted(rows, np.concatenate(integers) if integers else None)


def rounded(integers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Those that this dtype of floats would change."""
    with np.errstate(invalid="ignore"):  # The largest round up, and out of range.
        return integers[integers.astype(dtype).astype(integers.dtype) != integers]


def _warn_of_rounding(columns: Iterable[tuple[Any, np.ndarray]]) -> None:
    """For columns that become one array of floats. It is no error, since a feature may not mind."""
    dtype = jax.dtypes.canonicalize_dtype(np.float64)
    for name, array in columns:
        if array.dtype.kind in "iu" and len(changed := rounded(array, dtype)):
            warnings.warn(
                f"the integers of {name!r} go into one array of floats with other columns, but "
                f"{dtype} cannot hold {changed[0]} exactly. Pass them as a column of their own, "
                "or make them floats yourself.",
                stacklevel=2,
            )


def _check_structs(series: Any) -> None:
    """Polars makes one array of a struct's fields, inside a list too."""
    polars = sys.modules.get("polars")
    if polars is None or not isinstance(series, polars.Series):
        return
    inner = series.dtype
    while inner in (polars.List, polars.Array):
        inner = inner.inner
    if inner != polars.Struct:
        return
    while series.dtype != polars.Struct:
        series = series.explode()
    structs = series.drop_nulls()
    if np.asarray(structs[:1]).dtype.kind == "f":
        fields = [  # The cast is for 128 bits, which NumPy lacks.
            x if x.dtype == polars.UInt64 else x.cast(polars.Int64, strict=False)
            for x in structs.struct.unnest()
            if x.dtype.is_integer()
        ]
        _warn_of_rounding((x.name, np.asarray(x.drop_nulls())) for x in fields)


def _with_one_length(series: Any) -> Any:
    """Polars' lists of numbers as its arrays, if all have one length and nothing is null."""
    polars = sys.modules.get("polars")
    if polars is None or not isinstance(series, polars.Series) or series.dtype != polars.List:
        return series
    inner, lengths = series.dtype.inner, series.list.len()
    is_plain = inner.is_integer() or inner.is_float() or inner == polars.Boolean
    if not is_plain or series.has_nulls() or lengths.n_unique() != 1 or not lengths[0]:
        return series
    arrays = series.list.to_array(lengths[0])
    return series if arrays.reshape((-1,)).has_nulls() else arrays


def _convert_series(series: Any) -> Converted:
    array = np.asarray(series)
    dtype = getattr(series, "dtype", None)
    categories = getattr(dtype, "categories", None) if array.dtype.kind == "f" else None
    name = str(getattr(categories, "dtype", dtype)).lower()
    if array.dtype.kind == "f" and re.search(r"\bu?int\d", name) and np.isnan(array).any():
        present = array == np.floor(array)
        if array.ndim > 1 or not (abs(array[present]) >= _EXACT).any():
            return Converted(array, array[present])
        values = np.array(series.to_list(), object)
        values[~present] = None
        return Converted(values, values[present])
    if array.dtype == object and hasattr(series, "isna") and (null := series.isna()).any():
        null = np.asarray(null)
        if all(isinstance(item, str | bytes) for item in array[~null]):
            array = array.copy()
            array[null] = [NullText(x) if isinstance(x, float) else x for x in array[null]]
    return Converted(array)


def is_text(array: np.ndarray) -> bool:
    """True for an array of objects that holds strings, and perhaps nulls."""
    items = array.ravel().tolist()
    others = set(map(type, items)) - {str, bytes, NullText, type(None)}
    return not others or all(is_null(item) for item in items if type(item) in others)
