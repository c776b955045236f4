"""Converting records to Arrow arrays.

We do not use Arrow's own inference, since it refuses arrays of several axes, fills a missing key
with a null, and rounds integers that lie among floats.
"""

import collections
import contextlib
import dataclasses
import itertools
import math
import operator
from array import array as TypedList
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from hybrid_loader._core.copies import copy_record
from hybrid_loader._core.errors import MismatchError
from hybrid_loader._prepare import forms
from hybrid_loader._prepare.forms import Form
from hybrid_loader._schema.values import to_array

EmptyShapes = dict[str, list[list[int]]]
"""Nested lists do not show the 4 of the shape (0, 4). So for each path, these are the shapes of
its empty arrays of several axes, in order. The last one stands for all that follow."""

_SMALL = 2**24
_NUMBERS = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
_ARRAY_METHODS = "__array__", "__array_interface__"


class Encoded(NamedTuple):
    form: Form
    array: Any
    """An Arrow array with one item for each record."""
    empty_shapes: EmptyShapes


class _Integers:
    """A list of Python integers, such as a tokeniser returns, in compact form."""

    __slots__ = ("data",)

    def __init__(self, values: list[int]) -> None:
        # NumPy and Arrow take several times as long to check and convert them.
        try:
            self.data = TypedList("I")  # An unsigned type is twice as fast.
            self.data.fromlist(values)
        except OverflowError:
            self.data = TypedList("q", values)


def snapshot(value: Any) -> Any:
    """A copy of a result for `encode`, which stays the same if the function reuses its buffers."""
    if type(value) is dict:
        return {key: snapshot(item) for key, item in value.items()}
    if type(value) is list and value and type(value[0]) is int:
        with contextlib.suppress(OverflowError, TypeError):
            return _Integers(value)
    return copy_record(value)


def encode(records: Sequence[Any]) -> Encoded:
    """Raises `MismatchError` if the records disagree, or hold what cannot be stored."""
    shapes: EmptyShapes = {}
    return Encoded(*_encode(records, "", shapes), shapes)


def size_of(value: Any) -> int:
    """About how many bytes a record holds. It is the same on every machine."""
    kind = type(value)
    if kind is str or kind is bytes:
        return len(value) + 4
    if kind is _Integers:
        return 8 * len(value.data)
    if kind is dict or isinstance(value, Mapping):
        return sum(map(size_of, value.values()))
    if isinstance(value, list | tuple):
        is_numbers = kind is list and value and type(value[0]) in _NUMBERS
        return 8 * len(value) if is_numbers else sum(map(size_of, value)) + 4
    if kind is np.ndarray and value.dtype == object:
        return size_of(value.tolist())
    nbytes = getattr(value, "nbytes", 8)
    return nbytes + 4 if isinstance(nbytes, int) else 8


def _encode(values: Sequence[Any], path: str, shapes: EmptyShapes) -> tuple[Form, Any]:
    types = set(map(type, values))
    if not types:
        return forms.UNKNOWN, pa.nulls(0)
    if len(types) == 1 and (kind := types.pop()) in (*_NUMBERS, str, bytes):
        return _encode_scalars(values, kind, path)
    values = [_plain(value, path) for value in values]
    groups = collections.defaultdict(list)
    for place, value in enumerate(values):
        groups[_group_of(value)].append(place)
    found = [_encode_alike([values[x] for x in group], path, shapes) for group in groups.values()]
    if len(found) == 1:
        return found[0]
    form = forms.UNKNOWN
    for own, _ in found:
        form = forms.merged(form, own, path)
    joined = pa.concat_arrays([forms.cast(array, form) for _, array in found])
    return form, joined.take(np.concatenate(list(groups.values())).argsort())


def _plain(value: Any, path: str) -> Any:
    """The value as one of Python's own types, or as an array of numbers or times."""
    kind = type(value)
    if value is None or kind in (dict, list, tuple, str, bytes, _Integers) or kind in _NUMBERS:
        return value
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "OSUT":
        return _plain(value.tolist(), path)
    if any(hasattr(value, name) for name in _ARRAY_METHODS):
        array = value if kind is np.ndarray and value.dtype.kind != "V" else _as_array(value, path)
        # NumPy makes floats of an empty list, so an empty array of floats is taken for one.
        if array.dtype == object or (array.shape == (0,) and array.dtype == np.float64):
            return array.tolist()
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    error = _cannot_store(path, f"has the type {kind.__name__}")
    if dataclasses.is_dataclass(kind) or hasattr(kind, "_asdict"):
        call = "dataclasses.asdict(x)" if dataclasses.is_dataclass(kind) else "x._asdict()"
        raise MismatchError(f"{error} For this type, return {call}.")
    raise error


def _as_array(value: Any, path: str) -> np.ndarray:
    try:
        return to_array(value, forms.name_of(path))
    except MismatchError as error:
        raise MismatchError(str(error).replace("a record transform", "fn")) from None


def _group_of(value: Any) -> Any:
    """Values of one group can be encoded together."""
    kind = type(value)
    if kind is np.ndarray:
        return value.dtype, value.ndim
    return kind, frozenset(value) if kind is dict else len(value) if kind is tuple else None


def _encode_alike(values: list[Any], path: str, shapes: EmptyShapes) -> tuple[Form, Any]:
    first = values[0]
    if first is None:
        return forms.NONE, pa.nulls(len(values))
    if type(first) is np.ndarray:
        return _encode_arrays(values, path, shapes)
    if type(first) is _Integers:
        item, items = _encode_integers(np.concatenate([x.data for x in values], dtype=np.int64))
        return {"kind": "list", "item": item}, _nested(items, [len(x.data) for x in values])
    if type(first) is list:
        item, items = _encode(list(itertools.chain.from_iterable(values)), f"{path}[...]", shapes)
        return {"kind": "list", "item": item}, _nested(items, list(map(len, values)))
    if type(first) not in (dict, tuple):
        return _encode_scalars(values, type(first), path)
    if not first:
        raise _cannot_store(path, f"is an empty {type(first).__name__}")
    if type(first) is dict and (others := [x for x in first if not isinstance(x, str)]):
        raise _cannot_store(path, f"has the key {others[0]!r}, and not a string")
    form: Form = {"kind": type(first).__name__, "fields": {}}
    arrays = []
    for key in sorted(first) if type(first) is dict else range(len(first)):
        column = list(map(operator.itemgetter(key), values))
        inner = forms.field_path(path, form, str(key))
        form["fields"][str(key)], array = _encode(column, inner, shapes)
        arrays.append(array)
    return form, pa.StructArray.from_arrays(arrays, list(form["fields"]))


def _encode_scalars(values: Sequence[Any], kind: type, path: str) -> tuple[Form, Any]:
    try:
        if kind not in _NUMBERS:
            return forms.array_form(kind.__name__), pa.array(values, forms.TEXT[kind.__name__])
        flat = np.fromiter(values, _NUMBERS[kind], len(values))
    except OverflowError:
        raise _cannot_store(path, "is an integer outside the range of int64") from None
    except UnicodeError:
        raise _cannot_store(path, "is a string with a lone surrogate, and not UTF-8") from None
    if kind is int:
        return _encode_integers(flat)
    return forms.array_form(_NUMBERS[kind]), _flat(flat, path)


def _encode_integers(flat: np.ndarray) -> tuple[Form, Any]:
    is_small = -_SMALL <= flat.min() <= flat.max() <= _SMALL
    return forms.array_form(forms.SMALL_INT if is_small else "int64"), pa.array(flat)


def _encode_arrays(arrays: list[np.ndarray], path: str, shapes: EmptyShapes) -> tuple[Form, Any]:
    ndim = arrays[0].ndim
    flat = np.concatenate(arrays, axis=None)
    sizes = np.array([x.shape for x in arrays], np.int64).reshape(len(arrays), ndim)
    if ndim > 1 and (empty := sizes[~sizes.all(axis=1)].tolist()):
        while len(empty) > 1 and empty[-1] == empty[-2]:
            empty.pop()
        shapes[path] = empty
    if max(math.prod(filter(None, x)) for x in sizes.tolist()) >= 2**31:
        raise _cannot_store(path, "has axes that are too long")
    nested = _flat(flat, path)
    for axis in reversed(range(ndim)):
        nested = _nested(nested, sizes[:, axis].repeat(sizes[:, :axis].prod(axis=1)))
    return forms.array_form(str(flat.dtype), ndim), nested


def _flat(values: np.ndarray, path: str) -> Any:
    dtype = values.dtype
    if dtype.type in (np.longdouble, np.clongdouble):
        raise _cannot_store(path, f"has the dtype {dtype}")
    if dtype.kind == "c":
        return pa.StructArray.from_arrays([values.real, values.imag], ["real", "imag"])
    stored = values.astype(forms.stored_dtype(dtype), copy=False)
    if dtype.kind in "mM" and not np.array_equal(stored.astype(dtype), values, equal_nan=True):
        raise _cannot_store(path, f"has the dtype {dtype}")
    return pa.array(stored)


def _nested(items: Any, lengths: Any) -> Any:
    return pa.ListArray.from_arrays(pa.array(np.append(0, np.cumsum(lengths)), pa.int32()), items)


def _cannot_store(path: str, finding: str) -> MismatchError:
    return MismatchError(
        f"{forms.name_of(path)} {finding}, which hl.prepare cannot store in Parquet. Make fn "
        "return arrays, numbers, strings or bytes, alone or in plain dicts, tuples and lists."
    )
