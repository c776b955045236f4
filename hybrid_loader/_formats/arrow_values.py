"""Arrow arrays as NumPy arrays and as the values of records, with no value changed."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from hybrid_loader._core.errors import MismatchError, ShapeError
from hybrid_loader._formats import arrow_types


class NullError(MismatchError):
    """A null integer, boolean or list, which no array can hold."""


def decoded(array: Any) -> Any:
    """Without a dictionary or an extension type. A tensor becomes nested lists."""
    if isinstance(array, pa.FixedShapeTensorArray) and len(array.type.shape) > 1:
        items, shape = array.storage.values, array.type.shape
        for size in reversed(shape[1:]):
            items = pa.FixedSizeListArray.from_arrays(items, size)
        items = items.slice(array.offset * shape[0], len(array) * shape[0])
        return pa.FixedSizeListArray.from_arrays(items, shape[0], mask=array.is_null())
    if isinstance(array, pa.ExtensionArray):
        return decoded(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return decoded(_with_take(array.dictionary).take(array.indices))
    return array


def take(array: Any, rows: np.ndarray) -> Any:
    try:
        return array.take(rows)
    except pa.ArrowNotImplementedError:  # It has no `take` for the string views of Polars.
        return pa.concat_arrays([array.slice(row, 1) for row in rows.tolist()])


def lengths(lists: Any) -> np.ndarray:
    """0 for a null."""
    if isinstance(lists, pa.ListArray | pa.LargeListArray) and len(lists) and not lists.null_count:
        offsets = lists.offsets.to_numpy()
        return offsets[1:] - offsets[:-1]
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def view(array: Any) -> np.ndarray | None:
    """All the rows with no copy, if they are numbers of one shape and none is null."""
    if array.null_count or isinstance(array, pa.DictionaryArray):
        return None
    array = decoded(array)
    if arrow_types.is_number(array.type):
        return array.to_numpy()
    if not arrow_types.is_list(array.type) or (width := _width(array)) is None:
        return None
    items = view(array.flatten())
    return None if items is None else items.reshape(len(array), width, *items.shape[1:])


def stacked(array: Any, name: str) -> np.ndarray:
    """Scalars, or lists of them, as one array, which may be a view."""
    array = decoded(array)
    kind = array.type
    if array.null_count and (_has_no_null(kind) or arrow_types.is_list(kind)):
        raise NullError(f"column {name!r} holds a null {_noun(kind)}")
    if arrow_types.is_list(kind):
        if (width := _width(array)) is None:
            raise ShapeError(
                f"column {name!r} holds lists of different lengths",
                "Pad or crop them in a record transform.",
            )
        items = stacked(array.flatten(), name)
        return items.reshape(len(array), width, *items.shape[1:])
    if types.is_time(kind):  # `datetime.time` has no nanoseconds.
        counts = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        array = counts.cast(pa.int64()).view(pa.duration(kind.unit))
    if types.is_null(kind):
        return np.full(len(array), None)
    return array.to_numpy(zero_copy_only=False)


def leaves(array: Any, name: str) -> list[np.ndarray]:
    """A column of a type that stacks, with the fields of structs in sorted order."""
    array = decoded(array)
    if not types.is_struct(array.type):
        return [stacked(array, name)]
    fields = dict(zip(array.type.names, array.flatten(), strict=True))
    return [leaf for key in sorted(fields) for leaf in leaves(fields[key], f"{name}.{key}")]


def values(array: Any) -> list[Any]:
    """What each record holds. No array among them shares memory with Arrow."""
    array = decoded(array)
    kind = array.type
    if types.is_struct(kind):
        return dicts(kind.names, list(map(values, array.flatten())), len(array))
    if types.is_map(kind):
        entries = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        return [None if row is None else _mapping(row) for row in values(entries)]
    if arrow_types.is_list(kind):
        found = _lists(array)
    elif array.null_count and _has_no_null(kind):
        found = list(stacked(array.fill_null(pa.scalar(0).cast(kind)), ""))
    else:
        return list(stacked(array, ""))
    if array.null_count:
        for place in np.flatnonzero(array.is_null()).tolist():
            found[place] = None
    return found


def dicts(names: list[str], columns: list[list[Any]], count: int) -> list[dict[str, Any]]:
    rows = zip(*columns, strict=True) if columns else [()] * count
    return [dict(zip(names, row, strict=True)) for row in rows]


def _with_take(array: Any) -> Any:
    is_view = types.is_string_view(array.type) or types.is_binary_view(array.type)
    return array.cast(arrow_types.plain(array.type)) if is_view else array


def _lists(array: Any) -> list[Any]:
    items = array.flatten()
    bounds = list(itertools.pairwise([0, *lengths(array).cumsum().tolist()]))
    if types.is_nested(arrow_types.innermost(items.type)):
        found = values(items)
        return [found[start:stop] for start, stop in bounds]
    try:
        flat = stacked(items, "").copy()
    except MismatchError:
        return [_one_list(items[start:stop]) for start, stop in bounds]
    # The shape of an empty list of lists must not depend on its neighbours.
    empty = _one_list(items[:0]) if flat.ndim > 1 else flat[:0]
    return [flat[start:stop] if stop > start else empty[:] for start, stop in bounds]


def _one_list(items: Any) -> np.ndarray:
    try:
        return stacked(items, "").copy()
    except MismatchError:
        return np.fromiter(values(items), object, len(items))


def _mapping(entries: list[dict[str, Any]]) -> dict[Any, Any]:
    pairs = (entry.values() for entry in entries)
    found = {key.item() if isinstance(key, np.number) else key: value for key, value in pairs}
    if len(found) < len(entries):
        raise MismatchError("a map holds one key twice. Store it as a list of structs.")
    return found


def _width(lists: Any) -> int | None:
    if types.is_fixed_size_list(lists.type):
        return int(lists.type.list_size)
    found = lengths(lists)
    width = int(found.max(initial=0))
    return width if found.min(initial=width) == width else None


def _has_no_null(kind: Any) -> bool:
    return bool(types.is_integer(kind) or types.is_boolean(kind))


def _noun(kind: Any) -> str:
    return "integer" if types.is_integer(kind) else "boolean" if _has_no_null(kind) else "list"
