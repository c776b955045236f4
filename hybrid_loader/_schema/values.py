"""What counts as one leaf of a record, and how it becomes an array."""

import collections
import datetime
import decimal
import functools
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.errors import MismatchError, ShapeError

OBJECT = np.dtype(object)
"""The dtype of text, bytes, decimals, Python's times and None.

NumPy's string dtypes are not used, because they drop trailing NULs.
"""

FILL_NULLS = (
    "Give nulls a value, with fill= in hl.parquet, a table's fill_null or fillna, or a record "
    "transform. Check too that each transform returns its result."
)

NUMBERS = frozenset({bool, int, float, complex})
_TIMES = datetime.date, datetime.time, datetime.timedelta
_OBJECTS = str, bytes, type(None), decimal.Decimal, *_TIMES
_SEQUENCES = list, tuple, collections.deque, collections.UserList
_SCALARS = (*NUMBERS, *_OBJECTS, np.generic)


def is_leaf(node: Any) -> bool:
    """True for a list of scalars, nested or not, and for None, which JAX would not count."""
    if type(node) is list:
        return all(isinstance(item, _SCALARS) for item in node) or all(
            is_leaf(item) for item in node
        )
    return node is None


def is_batch_leaf(node: Any) -> bool:
    """Like `is_leaf`, but a tuple of strings, as PyTorch collates them, is one leaf too."""
    strings = type(node) is tuple and all(isinstance(item, str | bytes) for item in node)
    return (strings and bool(node)) or is_leaf(node)


def is_python_number(value: Any) -> bool:
    """True for Python numbers and lists of them, which have no dtype of their own."""
    while type(value) is list and value:
        value = value[0]
    return type(value) in NUMBERS


def is_null(value: Any) -> bool:
    """True for None, NaN and pandas' NA."""
    if isinstance(value, float):
        return value != value
    return value is None or type(value).__name__ == "NAType"


def holds_only_text(array: np.ndarray) -> bool:
    """True if an array of objects holds only the types that `OBJECT` stands for."""
    return all(issubclass(kind, _OBJECTS) for kind in set(map(type, array.ravel().tolist())))


def refuse_masked(value: Any, name: str) -> None:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise MismatchError(
            f"{name} has masked values. Fill them in a record transform, with "
            "np.ma.filled(x, value)."
        )


def default_float() -> np.dtype:
    """The dtype that a Python float gets in a batch."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def first_rounded(integers: Any, dtype: np.dtype) -> int | None:
    """The first of these integers that a float of this dtype cannot hold exactly, if any."""
    array = integers if isinstance(integers, np.ndarray) else np.array(integers, OBJECT)
    limit = _exact_limit(dtype)
    for value in map(int, array[(array > limit) | (array < -limit)].tolist()):
        # An integer is exact if its bits, without the trailing zeros, fit in the mantissa.
        if abs(value) // (value & -value) >= limit:
            return value
    return None


def refuse_rounding(
    integers: Any,
    dtype: np.dtype,
    name: str,
    remedy: str = "Make it a float yourself, or keep it apart from the floats.",
) -> None:
    """Raises if one of these integers would be rounded when it is stored as a float of `dtype`."""
    if (value := first_rounded(integers, dtype)) is not None:
        raise MismatchError(
            f"{name} holds integers that go into an array of floats, but {dtype} cannot hold "
            f"{value} exactly. {remedy}"
        )


@functools.cache
def _exact_limit(dtype: np.dtype) -> int:
    """Floats of this dtype hold every integer up to this one."""
    return 2 ** (int(jax.dtypes.finfo(dtype).nmant) + 1)


def to_array(value: Any, name: str, floats: np.dtype | None = None) -> np.ndarray:
    """Converts a leaf to an array of numbers, times or `OBJECT`s. Such an array is not copied.

    `floats` is the dtype that a list's floats will have in the batch. It defaults to JAX's float.
    """
    refuse_masked(value, name)
    if hasattr(value, "detach"):
        value = _from_torch(value)
    try:
        array = np.asarray(value)
    except ValueError:
        raise ShapeError(
            f"{name} is a ragged list", "Pad or crop it in a record transform."
        ) from None
    if array.dtype.kind in "fc" and isinstance(value, _SEQUENCES):
        if array.size and _holds_only_integers(value):
            return as_integers(np.array(value, OBJECT), name)
        _check_integers_among_floats(
            value, array, default_float() if floats is None else floats, name
        )
    if array.dtype.kind in "OSUT":
        return _to_objects(np.asarray(value, OBJECT), name)
    if array.dtype.type is np.void or array.dtype.names:
        raise MismatchError(
            f"{name} has dtype {array.dtype}, which JAX does not have. Convert it to "
            "plain numbers, with one leaf for each field."
        )
    return array


def as_integers(objects: np.ndarray, name: str) -> np.ndarray:
    """Converts a mix of signed integers and uint64s, which NumPy would turn into floats."""
    values = list(map(int, objects.flat))
    least, most = min(values, default=0), max(values, default=0)
    if least < 0 and most >= 2**63:
        raise MismatchError(
            f"{name} holds both {least} and {most}, and no integer dtype can hold both. Keep them "
            "in separate arrays."
        )
    return np.array(values, np.uint64 if most >= 2**63 else np.int64).reshape(objects.shape)


def _holds_only_integers(value: Any) -> bool:
    if isinstance(value, _SEQUENCES):
        return all(map(_holds_only_integers, value))
    return np.asarray(value).dtype.kind in "biu"


def _check_integers_among_floats(
    values: Any, array: np.ndarray, dtype: np.dtype, name: str
) -> None:
    """Raises if the list `values`, now the floats of `array`, has an integer that is rounded."""
    large = np.abs(array) >= np.float64(_exact_limit(dtype))
    if large.any():
        given = np.array(values, OBJECT)[large].tolist()
        refuse_rounding([x for x in given if isinstance(x, int | np.integer)], dtype, name)


def _from_torch(tensor: Any) -> np.ndarray:
    tensor = tensor.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        return tensor.float().numpy().astype(jax.dtypes.bfloat16)
    return tensor.numpy()


def _to_objects(array: np.ndarray, name: str) -> np.ndarray:
    if holds_only_text(array):
        return array
    items = [None if is_null(item) else item for item in array.ravel().tolist()]
    others = [item for item in items if not isinstance(item, _OBJECTS)]
    if not others:
        return np.fromiter(items, OBJECT, len(items)).reshape(array.shape)
    if huge := [item for item in others if type(item) is int and abs(item) >= 2**63]:
        raise MismatchError(
            f"{name} holds {huge[0]}, which does not fit 64 bits. Turn it into a float "
            "or a string in a record transform."
        )
    kinds = ", ".join(sorted({type(item).__name__ for item in items}))
    if any(item is None for item in items):
        raise MismatchError(f"{name} holds {kinds}: None mixed with numbers or lists. {FILL_NULLS}")
    if len(others) < len(items) and all(isinstance(x, (*NUMBERS, np.generic)) for x in others):
        raise MismatchError(
            f"{name} holds {kinds}: numbers mixed with text. Convert them to one type in a record "
            "transform."
        )
    raise MismatchError(
        f"{name} holds {kinds}, but a leaf is an array, a number or a string. Convert "
        "it in a record transform, or put its fields in a dict."
    )


def leaf_name(path: tuple[Any, ...], noun: str = "leaf") -> str:
    """How messages name the leaf at a pytree path."""
    return f"{noun} {jax.tree_util.keystr(path)}" if path else "the value"
