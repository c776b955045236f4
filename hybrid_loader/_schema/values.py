"""What counts as one leaf of a record, and how it becomes an array."""

import datetime
import decimal
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.errors import MismatchError, ShapeError

OBJECT = np.dtype(object)
"""The dtype of text, bytes, decimals, Python's times and None. NumPy's strings drop end NULs."""

NUMBERS = frozenset({bool, int, float, complex})
_TIMES = datetime.date, datetime.time, datetime.timedelta
_OBJECTS = str, bytes, type(None), decimal.Decimal, *_TIMES
_SCALARS = (*NUMBERS, *_OBJECTS, np.generic)


class NullText(float):
    """The NaN that stands for missing text in a data frame. It is None in a batch."""


def is_leaf(node: Any) -> bool:
    """True for a list of scalars, nested or not, and for None, which JAX would hide."""
    if type(node) is list:
        return all(isinstance(item, _SCALARS) for item in node) or all(
            type(item) is list and is_leaf(item) for item in node
        )
    return node is None


def is_python_number(value: Any) -> bool:
    """True for numbers, and lists of them, that bring no dtype of their own."""
    while type(value) is list and value:
        value = value[0]
    return type(value) in NUMBERS


def is_null(value: Any) -> bool:
    """True for None, NaN and pandas' NA."""
    if isinstance(value, float):
        return value != value
    return value is None or type(value).__name__ == "NAType"


def holds_only_text(array: np.ndarray) -> bool:
    """True if an array of objects is a leaf as it is."""
    return all(issubclass(kind, _OBJECTS) for kind in set(map(type, array.ravel().tolist())))


def refuse_masked(value: Any, name: str) -> None:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise MismatchError(
            f"{name} has masked values. Give them one in a record transform, with "
            "np.ma.filled(x, value)."
        )


def to_array(value: Any, name: str) -> np.ndarray:
    """The leaf as an array of numbers, times or `OBJECT`s, with no copy if it is one."""
    refuse_masked(value, name)
    if hasattr(value, "detach"):
        value = _from_torch(value)
    try:
        array = np.asarray(None if type(value) is NullText else value)
    except ValueError:
        raise ShapeError(
            f"{name} is a ragged list", "Pad or crop it in a record transform."
        ) from None
    if array.dtype.kind in "OSUT":
        return _to_objects(np.asarray(value, OBJECT), name)
    if array.dtype.type is np.void or array.dtype.names:
        raise MismatchError(
            f"{name} has dtype {array.dtype}, which JAX does not have. Convert it to "
            "plain numbers, with one leaf for each field."
        )
    return array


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
    if len(others) < len(items) and all(isinstance(x, (*NUMBERS, np.generic)) for x in others):
        raise MismatchError(
            f"{name} holds {kinds}: numbers beside nulls or text. Fill in the nulls, or give "
            "all one type, in a record transform."
        )
    raise MismatchError(
        f"{name} holds {kinds}, but a leaf is an array, a number or a string. Convert "
        "it in a record transform, or put its fields in a dict."
    )


def leaf_name(path: tuple[Any, ...], noun: str = "leaf") -> str:
    """How messages name the leaf at a pytree path."""
    return f"{noun} {jax.tree_util.keystr(path)}" if path else "the value"
