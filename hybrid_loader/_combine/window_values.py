"""Stacking the values of rows into windows.

A window must not depend on which other windows are read with it. So rows that differ in shape or
dtype stay objects until they have been cut into windows, and each window is then stacked alone.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.errors import MismatchError
from hybrid_loader._schema.leaf import jax_dtype
from hybrid_loader._schema.values import NUMBERS, holds_only_text, to_array
from hybrid_loader._sources.arrays import take_rows


def restack(column: np.ndarray) -> np.ndarray:
    """A column that a source has returned, in the form that `as_column` gives for its values."""
    if column.dtype == object and not holds_only_text(column):
        return as_column(list(column))
    return column if np.ma.isMaskedArray(column) else np.asarray(column)


def as_column(values: Sequence[Any]) -> np.ndarray:
    """Stacks values that have one shape and dtype. Any others become an array of objects."""
    kinds = set(map(type, values))
    with contextlib.suppress(ValueError):
        if len(kinds) == 1 and kinds <= NUMBERS:
            return to_array(list(values), "a row")
        arrays = [x if np.ma.isMaskedArray(x) else _as_array(x) for x in values]
        if len({(x.shape, x.dtype) for x in arrays}) == 1:
            if any(map(np.ma.isMaskedArray, arrays)):
                return np.ma.stack(arrays)
            return np.stack(arrays) if arrays[0].dtype == object else np.array(arrays)
    return np.fromiter(values, object, len(values))


def _as_array(value: Any) -> np.ndarray:
    is_numpy = isinstance(value, np.ndarray | np.generic)
    return np.asarray(value) if is_numpy else to_array(value, "a row")


def cut_windows(columns: Any, places: np.ndarray) -> Any:
    """Takes windows from each column. Each row of `places` lists the rows of one window."""

    def cut(column: np.ndarray) -> np.ndarray:
        if column.dtype != object or holds_only_text(column):
            return take_rows(column, places)
        return np.fromiter((_one_window(column[x].tolist()) for x in places), object, len(places))

    return jax.tree.map(cut, columns)


def _one_window(values: list[Any]) -> np.ndarray:
    """Stacks one window. Ragged or null rows stay objects, so that a transform can mend them."""
    kinds = set(map(type, values))
    if kinds <= NUMBERS:
        return to_array(values, "the window")  # Python's integers become floats among floats.
    if kinds == {list}:
        with contextlib.suppress(ValueError):
            return to_array(values, "the window")
    if kinds & {list, *NUMBERS} and any(isinstance(x, np.ndarray | np.generic) for x in values):
        # One part of a concat may give Python's values, and the next NumPy's.
        with contextlib.suppress(ValueError):
            values = [_as_array(x) if type(x) in {list, *NUMBERS} else x for x in values]
    if all(isinstance(x, np.ndarray | np.generic) for x in values):
        # The parts of a concat may differ in width. A masked scalar has lost its dtype.
        dtypes = {x.dtype for x in values if x is not np.ma.masked}
        if len({jax_dtype(x, x64=False) for x in dtypes}) == 1:
            values = [x.astype(np.result_type(*dtypes)) for x in values]
        elif len(dtypes) > 1 and all(x.kind in "biufc" for x in dtypes):
            raise MismatchError(
                f"the window's rows have the dtypes {sorted(map(str, dtypes))}. Give them one "
                "dtype before hl.windows, for example with hl.mapped."
            )
    return as_column(values)
