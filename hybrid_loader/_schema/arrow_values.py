"""Converting Arrow to NumPy, by the rules of "Arrow values" in docs/tables.md.

A column that no plain array can hold, such as one with null integers or with lists of different
lengths, becomes an array of objects. Each row then has the same value and dtype as it would in a
plain array, so a record never depends on which other rows were converted with it.
"""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from hybrid_loader._core.errors import MismatchError
from hybrid_loader._schema import arrow_types


def to_columns(array: Any) -> Any:
    """Converts an Arrow array to a NumPy array, which may be a view. A struct becomes a dict."""
    if isinstance(array, pa.ChunkedArray):
        array = one_array(array)
    if _repeats_text(array):
        return _shared_text(array)
    array = decoded(array)
    if types.is_struct(array.type):
        return dict(zip(array.type.names, map(to_columns, array.flatten()), strict=True))
    plain = _plain_array(array)
    return objects(_rows(array)) if plain is None else plain


def objects(values: list[Any]) -> np.ndarray:
    """A one-dimensional array of objects, even if the values are sequences."""
    return np.fromiter(values, object, len(values))


def one_array(column: Any) -> Any:
    """A `ChunkedArray` as one array."""
    return joined(column.chunks or [pa.nulls(0, column.type)])


def joined(arrays: list[Any]) -> Any:
    """Concatenates Arrow arrays of one type. A single array is not copied."""
    if len(arrays) == 1:
        return arrays[0]
    try:
        return pa.concat_arrays(list(map(decoded, arrays)))
    except pa.ArrowInvalid:  # The result would overflow 32-bit offsets, or a dictionary's codes.
        return pa.concat_arrays([x.cast(arrow_types.plain(x.type)) for x in arrays])


def decoded(array: Any) -> Any:
    """The array without its dictionary or extension type. A tensor becomes nested lists."""
    if isinstance(array, pa.FixedShapeTensorArray) and len(array.type.shape) > 1:
        items, shape = array.storage.values, array.type.shape
        for size in reversed(shape[1:]):
            items = pa.FixedSizeListArray.from_arrays(items, size)
        items = items.slice(array.offset * shape[0], len(array) * shape[0])
        return pa.FixedSizeListArray.from_arrays(items, shape[0], mask=array.is_null())
    if isinstance(array, pa.ExtensionArray):
        return decoded(array.storage)
    if isinstance(array, pa.DictionaryArray):
        values = array.dictionary
        if arrow_types.is_text(values.type):
            # Arrow cannot `take` from views, and the result may overflow offsets of 32 bits.
            values = values.cast(arrow_types.plain(values.type))
        return decoded(values.take(array.indices))
    return array


def lengths(lists: Any) -> np.ndarray:
    """The length of each list, and 0 for a null."""
    if isinstance(lists, pa.ListArray | pa.LargeListArray) and len(lists) and not lists.null_count:
        offsets = lists.offsets.to_numpy()
        return offsets[1:] - offsets[:-1]
    return pc.list_value_length(lists).fill_null(0).to_numpy()


def view(array: Any) -> np.ndarray | None:
    """The same as `to_columns` for numbers of one shape with no nulls. None if it must copy."""
    if array.null_count or isinstance(array, pa.DictionaryArray):
        return None
    array = decoded(array)
    if arrow_types.is_number(array.type):
        return array.to_numpy()
    is_contiguous = isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
    if not is_contiguous or types.is_map(array.type) or (width := _width(array)) is None:
        return None
    # With no nulls this is `flatten`, which takes longer since it goes through `pyarrow.compute`.
    is_fixed = isinstance(array, pa.FixedSizeListArray)
    start = array.offset * width if is_fixed or not width else array.offsets[0].as_py()
    items = view(array.values.slice(start, len(array) * width))
    return None if items is None else items.reshape(len(array), width, *items.shape[1:])


def _plain_array(array: Any) -> np.ndarray | None:
    """Converts scalars, or lists of scalars, to one array. None if the rows cannot be stacked."""
    if _repeats_text(array):
        return _shared_text(array)
    array = decoded(array)
    kind = array.type
    if arrow_types.is_list(kind):
        if array.null_count or (width := _width(array)) is None:
            return None
        items = _plain_array(array.flatten())
        return None if items is None else items.reshape(len(array), width, *items.shape[1:])
    if types.is_nested(kind) or (array.null_count and _lacks_null(kind)):
        return None
    if types.is_null(kind):
        return np.full(len(array), None)
    if types.is_time(kind):  # Arrow would give `datetime.time`, which has no nanoseconds.
        counts = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        array = counts.cast(pa.int64()).view(pa.duration(kind.unit))
    return array.to_numpy(zero_copy_only=False)


def _repeats_text(array: Any) -> bool:
    is_text = isinstance(array, pa.DictionaryArray) and arrow_types.is_text(array.type.value_type)
    return is_text and len(array.dictionary) < len(array)


def _shared_text(array: Any) -> np.ndarray:
    """Decodes dictionary-encoded text so that equal rows share one object, which saves memory."""
    values = np.append(to_columns(array.dictionary), objects([None]))
    return values[array.indices.cast(pa.int64()).fill_null(-1).to_numpy()]


def _rows(array: Any) -> list[Any]:
    """Converts an array to a list with one value for each row."""
    array = decoded(array)
    kind = array.type
    if types.is_struct(kind):
        fields = zip(*map(_rows, array.flatten()), strict=True) if kind.names else [()] * len(array)
        return [dict(zip(kind.names, row, strict=True)) for row in fields]
    if types.is_map(kind):
        entries = array.cast(pa.list_(pa.struct([kind.key_field, kind.item_field])))
        return [None if row is None else _mapping(row) for row in _rows(entries)]
    if arrow_types.is_list(kind):
        rows = _lists(array)
    elif array.null_count and _lacks_null(kind):
        rows = list(to_columns(array.fill_null(pa.scalar(0).cast(kind))))
    else:
        return list(to_columns(array))
    if array.null_count:
        for place in np.flatnonzero(array.is_null()).tolist():
            rows[place] = None
    return rows


def _lists(array: Any) -> list[Any]:
    items = array.flatten()
    bounds = itertools.pairwise([0, *lengths(array).cumsum().tolist()])
    if types.is_nested(arrow_types.innermost(items.type)):
        values = _rows(items)
        return [values[start:stop] for start, stop in bounds]
    flat = _plain_array(items)
    if flat is None:
        return [to_columns(items[start:stop]) for start, stop in bounds]
    # An empty list of lists must not inherit the inner length of the other rows.
    empty = to_columns(items[:0]) if flat.ndim > 1 else flat[:0]
    return [flat[start:stop] if stop > start else empty for start, stop in bounds]


def _mapping(entries: list[dict[str, Any]]) -> dict[Any, Any]:
    pairs = (entry.values() for entry in entries)
    found = {key.item() if isinstance(key, np.number) else key: value for key, value in pairs}
    if len(found) < len(entries):
        raise MismatchError("a map holds one key twice. Store it as a list of structs.")
    return found


def _width(lists: Any) -> int | None:
    """The length that all the lists have, or None if their lengths differ."""
    if types.is_fixed_size_list(lists.type):
        return int(lists.type.list_size)
    found = lengths(lists)
    width = int(found.max(initial=0))
    return width if found.min(initial=width) == width else None


def _lacks_null(kind: Any) -> bool:
    """True if NumPy has nothing like NaN for this type."""
    return bool(types.is_integer(kind) or types.is_boolean(kind))
