"""Converting the tables and columns of Arrow, pandas and Polars to NumPy, always through Arrow.

pyarrow is imported only when a table is first seen, since importing it would slow the start of
every worker.
"""

import sys
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.errors import MismatchError
from hybrid_loader._schema.values import (
    as_integers,
    default_float,
    is_null,
    refuse_rounding,
    to_array,
)


def is_arrow_table(value: Any) -> bool:
    return _is_instance(value, "pyarrow", "Table", "RecordBatch")


def is_table(value: Any) -> bool:
    """True for an Arrow table or a data frame."""
    return is_arrow_table(value) or (hasattr(value, "to_numpy") and hasattr(value, "columns"))


def is_column(value: Any) -> bool:
    """True for an Arrow array, or for a series, index or array of pandas or Polars."""
    return _is_arrow_array(value) or _is_pandas(value) or _is_instance(value, "polars", "Series")


def without_tables(tree: Any) -> Any:
    """Replaces the tables, series and Arrow arrays in a pytree with NumPy arrays.

    A table at the top level becomes a dict of its columns. A table inside a tuple or a dict becomes
    one array of rows.
    """
    if is_table(tree):
        return _table_columns(tree)

    def convert(node: Any) -> Any:
        if type(node) is np.ndarray:
            return node
        if is_table(node):
            return _rows_of(node)
        return _column(node) if is_column(node) else node

    return jax.tree.map(convert, tree, is_leaf=lambda node: type(node) is list)


def as_one_array(value: Any) -> Any:
    """A table as rows of numbers, and a series, an Arrow array or a list as a NumPy array.

    Anything else is returned as it is.
    """
    if is_table(value):
        return _rows_of(value)
    if isinstance(value, list | tuple):
        array = np.asarray(value)
        return to_array(value, "the list") if array.dtype.kind in "fc" else array
    if not is_column(value):
        return value
    column = _column(value)
    if isinstance(column, dict):
        raise TypeError(f"the column holds structs. Pass one of their fields, {list(column)}.")
    _refuse_null_integers(column, "the column")
    return column


def _is_instance(value: Any, module: str, *classes: str) -> bool:
    """`isinstance` that imports nothing: a module that is not loaded can have no instances."""
    return isinstance(value, tuple(getattr(sys.modules.get(module), x, ()) for x in classes))


def _is_arrow_array(value: Any) -> bool:
    return _is_instance(value, "pyarrow", "Array", "ChunkedArray")


def _is_pandas(value: Any) -> bool:
    is_array = _is_instance(value, "pandas.api.extensions", "ExtensionArray")
    return is_array or _is_instance(value, "pandas", "Series", "Index")


def _named_columns(table: Any) -> list[tuple[Any, Any]]:
    if is_arrow_table(table):
        return list(zip(table.column_names, table.columns, strict=True))
    if hasattr(table, "items"):
        return list(table.items())
    return [(name, table[name]) for name in table.columns]


def _table_columns(table: Any) -> dict[Any, Any]:
    pairs = _named_columns(table)
    if len(dict(pairs)) < len(pairs):
        raise ValueError("the table has two columns with the same name. Rename one of them.")
    if len({isinstance(name, str) for name, _ in pairs}) > 1:
        raise TypeError(
            "some of the frame's column names are strings and some are not, so JAX cannot "
            "sort them. Pass frame.rename(columns=str)."
        )
    return {name: _column(column, f"column {name!r}") for name, column in pairs}


def _column(column: Any, name: str = "a column") -> Any:
    """A NumPy array, or for a struct a dict of them."""
    if not is_column(column):
        return np.asarray(column)  # It is from another library's frame.
    from hybrid_loader._schema import arrow_types, arrow_values, frames

    is_pandas, array = _is_pandas(column), column
    if not _is_arrow_array(column):
        array = frames.from_pandas(column) if is_pandas else frames.from_polars(column)
    if isinstance(array, np.ndarray):  # Arrow cannot hold it.
        return array
    arrow_types.check_readable(array.type, name)
    converted = arrow_values.to_columns(array)
    if is_pandas and frames.holds_lists(column):
        return arrow_values.objects(frames.as_lists(converted))
    return converted


def _rows_of(table: Any) -> np.ndarray:
    """Stacks a table's columns into one array of rows, for a source such as `(frame, labels)`."""
    columns = [
        (f"column {name!r}", leaf)
        for name, column in _named_columns(table)
        for leaf in _fields(_column(column, f"column {name!r}"))
    ]
    if not columns:
        raise ValueError("the table is empty. A loader needs at least one column.")
    for name, column in columns:
        _refuse_null_integers(column, name)
    arrays = [column for _, column in columns]
    if any(x.dtype.kind not in "biufc" for x in arrays) and len({x.dtype for x in arrays}) > 1:
        # `astype(object)` would turn nanosecond times into integers.
        arrays = [np.fromiter(x.flat, object).reshape(x.shape) for x in arrays]
    rows = np.column_stack(arrays)
    if rows.dtype.kind == "f" and all(x.dtype.kind in "biu" for x in arrays):
        return as_integers(np.column_stack([x.astype(object) for x in arrays]), "the table")
    if rows.dtype.kind in "fc":
        for name, column in columns:
            if column.dtype.kind in "iu":
                remedy = "Pass it as a column of its own, or make it a float yourself."
                refuse_rounding(column, default_float(), name, remedy)
    return rows


def _fields(column: Any) -> list[np.ndarray]:
    """The arrays of a struct in field order. `jax.tree.leaves` would sort them by name."""
    if isinstance(column, dict):
        return [leaf for field in column.values() for leaf in _fields(field)]
    return [column]


def _refuse_null_integers(column: np.ndarray, name: str) -> None:
    """Raises for a null among integers or booleans, which would make the whole array objects."""
    if column.dtype != object or not any(isinstance(x, np.integer | np.bool) for x in column.flat):
        return
    for row, value in enumerate(column):
        if is_null(value):
            raise MismatchError(
                f"{name} holds a null in row {row}, which an array of integers or booleans cannot "
                "hold. Fill it in, with pandas' fillna or with fill_null."
            )
