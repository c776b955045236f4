"""Converting a stored row group back to records. It is the inverse of `encoding.py`."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from hybrid_loader._prepare import forms
from hybrid_loader._prepare.encoding import EmptyShapes
from hybrid_loader._prepare.forms import Form
from hybrid_loader._schema.arrow_values import lengths, objects


def decode(columns: dict[str, Any], form: Form, shapes: EmptyShapes) -> Any:
    """The records as columns. A column whose rows differ in shape is an array of objects."""
    arrays = {key: forms.cast(columns[key], x) for key, x in forms.column_forms(form).items()}
    if "fields" not in form:
        return _column(arrays[forms.BARE_COLUMN], form, "", shapes)
    return _column(pa.StructArray.from_arrays(arrays.values(), list(arrays)), form, "", shapes)


def _column(array: Any, form: Form, path: str, shapes: EmptyShapes) -> Any:
    if form in (forms.NONE, forms.UNKNOWN):
        return np.full(len(array), None)
    if array.null_count and not pa.types.is_temporal(array.type):  # Among times, a null is NaT.
        column = np.full(len(array), None)
        rows = _rows(_column(array.drop_null(), form, path, shapes))
        column[np.asarray(array.is_valid())] = objects(rows)
        return column
    if form["kind"] == "array":
        return _arrays(array, form, shapes.get(path, []))
    if form["kind"] == "list":
        return _lists(array, form, path, shapes)
    fields = {
        key: _column(child, field, forms.field_path(path, form, key), shapes)
        for (key, field), child in zip(form["fields"].items(), array.flatten(), strict=True)
    }
    return fields if form["kind"] == "dict" else tuple(fields.values())


def _rows(column: Any) -> list[Any]:
    if isinstance(column, dict):
        return [dict(zip(column, row, strict=True)) for row in _rows(tuple(column.values()))]
    if isinstance(column, tuple):
        return list(zip(*map(_rows, column), strict=True))
    return list(column)


def _arrays(array: Any, form: Form, empty_shapes: list[list[int]]) -> np.ndarray:
    count, levels = len(array), []
    for _ in range(form["ndim"]):
        levels.append(lengths(array))
        array = array.flatten()
    flat = _flat(array, forms.numpy_dtype(form["dtype"]))
    if not empty_shapes and all(len(x) and x.min() == x.max() for x in levels):
        return flat.reshape(count, *(int(x[0]) for x in levels))
    # Follows the first item of each row down through the levels, which gives the row's shape.
    starts, sizes = np.arange(count + 1), []
    for level in levels:
        sizes.append(np.append(level, 0)[starts[:-1]].tolist())
        starts = np.append(0, level.cumsum(dtype=np.int64))[starts]
    bounds = itertools.pairwise(starts.tolist())
    if len(levels) == 1:
        return objects([flat[start:stop] for start, stop in bounds])
    empty = itertools.chain(empty_shapes, itertools.cycle(empty_shapes[-1:]))
    return objects(
        [
            flat[start:stop].reshape(shape if stop > start else next(empty))
            for (start, stop), shape in zip(bounds, zip(*sizes, strict=True), strict=True)
        ]
    )


def _flat(array: Any, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "c":
        halves = [half.to_numpy() for half in array.flatten()]
        return np.stack(halves, axis=1).view(dtype).ravel()
    return array.to_numpy(zero_copy_only=False).astype(dtype, copy=False)


def _lists(array: Any, form: Form, path: str, shapes: EmptyShapes) -> np.ndarray:
    """Lists of scalars, nested or not, become arrays. Other lists stay lists."""
    item, sizes = form["item"], lengths(array)
    flat = array.flatten()
    items = _column(flat, item, f"{path}[...]", shapes)
    bounds = itertools.pairwise([0, *sizes.cumsum().tolist()])
    if (dtype := _scalar_dtype(item)) is None:
        rows = _rows(items)
        return objects([rows[start:stop] for start, stop in bounds])
    if items.dtype == object and (item["kind"] == "list" or flat.null_count):
        return objects([_stacked(list(items[start:stop]), dtype) for start, stop in bounds])
    if len(sizes) and 0 < sizes.min() == sizes.max():
        return items.reshape(len(sizes), int(sizes[0]), *items.shape[1:])
    empty = np.empty(0, dtype)
    return objects([items[start:stop] if stop > start else empty for start, stop in bounds])


def _scalar_dtype(form: Form) -> np.dtype | None:
    """The dtype of a scalar, or of the scalars in lists. None for any other form."""
    if form["kind"] == "list":
        return _scalar_dtype(form["item"])
    if form == forms.UNKNOWN:
        return np.dtype(float)  # NumPy's dtype for an empty list.
    return forms.numpy_dtype(form["dtype"]) if form.get("ndim") == 0 else None


def _stacked(items: list[Any], dtype: np.dtype) -> Any:
    """One array, unless there is a None among the items or they differ in shape."""
    if any(x is None or type(x) is list for x in items):
        return items
    shapes = {getattr(x, "shape", ()) for x in items}
    return np.array(items, dtype) if len(shapes) < 2 else items
