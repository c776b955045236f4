"""Copying a record, so that user code can change it without changing the source.

`copy.deepcopy` is not used because it is slow on lists of numbers, reads the whole of a lazy array,
and follows a handle to copy its file or dataset.
"""

import collections
import copy
import dataclasses
import mmap
import operator
import sys
import types
from array import ArrayType
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.errors import FILTERED

_NUMBERS = frozenset({int, float})
_IMMUTABLE = frozenset({bool, int, float, complex, str, bytes, type(None), type(FILTERED)}).union(
    kind for kind in np.sctypeDict.values() if kind is not np.void
)
_LARGE = 2**22
_nbytes, _has_objects = operator.attrgetter("nbytes"), operator.attrgetter("dtype.hasobject")


def copy_record(record: Any) -> Any:
    """A deep copy of a record, except for the parts that have not been read from a file yet.

    Those parts are views of a mapped file above 4 MiB, from which a transform is likely to crop a
    piece, and objects that are not plain data, such as an HDF5 array or an undecoded image.
    """
    kind = type(record)
    if kind is dict:
        copied = record.copy()
        for key, value in record.items():
            if type(value) not in _IMMUTABLE:
                copied[key] = copy_record(value)
        return copied
    if kind is np.ndarray and record.nbytes <= _LARGE and not record.dtype.hasobject:
        return record.copy("K")
    if kind is list:
        return record.copy() if _holds_only_scalars(record) else list(map(copy_record, record))
    if kind is tuple:
        return tuple(map(copy_record, record))
    return record if kind in _IMMUTABLE else _copy_other(record)


def copy_each(records: list[Any]) -> Iterator[Any]:
    """`copy_record` of each record. Small arrays are copied at once, and others when reached."""
    kinds = set(map(type, records))
    if kinds <= _IMMUTABLE:
        return iter(records)
    is_small = kinds == {np.ndarray} and sum(map(_nbytes, records)) <= _LARGE
    if is_small and not any(map(_has_objects, records)):
        return iter(list(map(np.ndarray.__copy__, records)))
    return map(copy_record, records)


def is_mapped(array: np.ndarray) -> bool:
    """True if the array is a view of a mapped file."""
    base: Any = array
    while isinstance(base, np.ndarray | memoryview):
        base = base.obj if isinstance(base, memoryview) else base.base
    return isinstance(base, mmap.mmap)


def attribute_names(value: Any) -> set[str]:
    """The names in an object's `__dict__`, and in the `__slots__` of its classes."""
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    return {*getattr(value, "__dict__", ()), *slots}


def _is_file_data(array: np.ndarray) -> bool:
    """True for a view of an `np.memmap` or of a read-only mapping.

    Any other mapping may be overwritten later, as a camera's shared memory is.
    """
    base: Any = array
    while isinstance(base, np.ndarray | memoryview) and not isinstance(base, np.memmap):
        base = base.obj if isinstance(base, memoryview) else base.base
    if isinstance(base, np.memmap):
        return is_mapped(base)
    return isinstance(base, mmap.mmap) and memoryview(base).readonly


def _holds_only_scalars(items: list[Any]) -> bool:
    if items and type(items[0]) in _NUMBERS and type(items[-1]) in _NUMBERS:
        # Summing is five times as fast as checking each type. If any item is a list, an array or a
        # string, the sum raises or has another type.
        try:
            return type(sum(items)) in _NUMBERS
        except Exception:
            pass
    return _IMMUTABLE.issuperset(map(type, items))


def _copy_other(record: Any) -> Any:
    if (torch := sys.modules.get("torch")) and isinstance(record, torch.Tensor):
        return record.clone()
    if isinstance(record, np.ndarray):
        if record.dtype == object:
            return _copy_items(record, np.ndindex(record.shape))
        return record if record.nbytes > _LARGE and _is_file_data(record) else record.copy("K")
    if isinstance(record, dict | collections.UserDict):
        return _copy_items(record, list(record))
    if isinstance(record, list | collections.deque | collections.UserList):
        return _copy_items(record, range(len(record)))
    if isinstance(record, set | bytearray | np.void | ArrayType):
        return copy.copy(record)
    if isinstance(record, memoryview):
        return copy_record(np.asarray(record)).data
    if isinstance(record, types.SimpleNamespace) or dataclasses.is_dataclass(type(record)):
        return _copy_fields(record)
    if (pillow := sys.modules.get("PIL.Image")) and isinstance(record, pillow.Image):
        return _copy_image(record)
    if (pandas := sys.modules.get("pandas")) and isinstance(
        record, pandas.Series | pandas.DataFrame
    ):
        return record.copy()
    if jax.tree_util.all_leaves([record]):
        return record
    return jax.tree.map(copy_record, record, is_leaf=lambda node: node is not record)


def _copy_items(container: Any, keys: Any) -> Any:
    try:
        copied = copy.copy(container)
        for key in keys:
            copied[key] = copy_record(container[key])
    except TypeError:  # It cannot be copied, or is read-only.
        return container
    return copied


def _copy_fields(record: Any) -> Any:
    copied = copy.copy(record)
    for name in attribute_names(record) - {"__dict__", "__weakref__"}:
        if hasattr(record, name):
            object.__setattr__(copied, name, copy_record(getattr(record, name)))
    return copied


def _copy_image(image: Any) -> Any:
    # A copy would decode an open file too soon, and keep only one frame of an animation.
    if getattr(image, "fp", None) is not None or getattr(image, "is_animated", False):
        return image
    copied = image.copy()
    copied.format, copied.filename = image.format, getattr(image, "filename", "")
    return copied
