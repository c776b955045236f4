"""Putting the user's values in the place of nulls."""

import datetime
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from hybrid_loader._schema import arrow_types, arrow_values


def filled(array: Any, value: Any) -> Any:
    """A list fills null lists, a scalar the nulls inside them, and a dict a struct's fields."""
    if types.is_null(array.type):
        return pa.repeat(pa.scalar(_python(value)), len(array))
    array = arrow_values.decoded(array)
    kind = array.type
    if types.is_struct(kind):
        if not isinstance(value, Mapping) or not value.keys() <= set(kind.names):
            raise ValueError(f"a struct takes a dict with keys among {kind.names}")
        pairs = zip(kind.names, array.flatten(), strict=True)
        fields = [filled(field, value[key]) if key in value else field for key, field in pairs]
        return pa.StructArray.from_arrays(fields, kind.names)
    if arrow_types.is_list(kind) and not isinstance(value, list | tuple | np.ndarray):
        offsets = np.concatenate([[0], arrow_values.lengths(array).cumsum(dtype=np.int64)])
        items = filled(array.flatten(), value)
        return pa.LargeListArray.from_arrays(offsets, items, mask=array.is_null())
    if not types.is_fixed_size_list(kind):
        array = array.cast(arrow_types.plain(kind))
    scalar = _exact(_python(value), array.type)
    return array.fill_null(scalar) if array.null_count else array


def check(fill: Mapping[str, Any], kinds: dict[str, Any]) -> None:
    """Raises unless each value fits the column that it names."""
    for name, value in fill.items():
        if name not in kinds:
            raise ValueError(f"fill names {name!r}, which is none of the columns {list(kinds)}.")
        try:
            filled(pa.nulls(1, kinds[name]), value)
        except (ValueError, TypeError, OverflowError, pa.ArrowException) as error:
            raise ValueError(
                f"fill gives {value!r} for column {name!r}, which holds {kinds[name]}: {error}. "
                "Give a value of that type."
            ) from None


def _python(value: Any) -> Any:
    is_numeric = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
    return value.tolist() if is_numeric else value


def _exact(value: Any, kind: Any) -> Any:
    if types.is_timestamp(kind) or types.is_date(kind) or types.is_duration(kind):
        return _exact_time(value, kind)
    scalar = pa.scalar(value, kind)
    if not scalar.is_valid or _differs(value, scalar.as_py()):
        raise ValueError(f"it would become {scalar.as_py()!r}")
    return scalar


def _exact_time(value: Any, kind: Any) -> Any:
    """Arrow truncates a time that is too fine, and refuses most of NumPy's units."""
    dtype = arrow_values.to_columns(pa.nulls(1, kind)).dtype
    if isinstance(value, datetime.datetime | datetime.timedelta):  # With a zone, or from pandas.
        fine = pa.timestamp if isinstance(value, datetime.datetime) else pa.duration
        given = pa.array([value], fine(getattr(value, "unit", "us"))).to_numpy(False)
    elif isinstance(value, str | datetime.date):
        given = np.array([value], "M8")
    else:
        given = np.array([value])
    if given.dtype.kind != dtype.kind:
        raise TypeError(f"it is no {dtype.type.__name__}")
    stored = given.astype(dtype)
    if (stored.astype(given.dtype) != given).any():
        raise ValueError(f"it would become {stored[0]}")
    return pa.array(stored).cast(kind)[0]


def _differs(given: Any, stored: Any) -> bool:
    """Arrow truncates a float to an integer, and lets one overflow."""
    if isinstance(stored, list):
        return any(map(_differs, given, stored))
    if isinstance(stored, float):
        return bool(np.isfinite(stored) != np.isfinite(float(given)))
    return isinstance(stored, int) and stored != given
