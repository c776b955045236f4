"""Copying a record, so that user code which changes it leaves the source as it was.

`copy.deepcopy` will not do. It is slow on lists of numbers, reads lazy arrays whole, and
follows a handle to its file or dataset.
"""

import collections
import copy
import dataclasses
import sys
import types
from typing import Any

import jax
import numpy as np

_IMMUTABLE = frozenset({bool, int, float, complex, str, bytes, type(None)})
_LARGE = 2**22
"""A larger array is likely to be a recording or a file, of which a transform cuts a piece."""


def copy_record(record: Any, most_bytes: float = _LARGE) -> Any:
    """The record in new containers, with copies of its arrays of up to `most_bytes`."""
    kind = type(record)
    if kind in _IMMUTABLE:
        return record
    if kind is np.ndarray and not record.dtype.hasobject:
        return record.copy("K") if record.nbytes <= most_bytes else record
    if kind is dict:
        return {key: copy_record(value, most_bytes) for key, value in record.items()}
    if kind is list or kind is tuple:
        if set(map(type, record)) <= _IMMUTABLE:
            return record[:]
        return kind([copy_record(item, most_bytes) for item in record])
    if isinstance(record, np.ndarray) and record.dtype != object:
        most_bytes = min(most_bytes, _LARGE) if kind is np.memmap else most_bytes
        return record.copy("K") if record.nbytes <= most_bytes else record
    return record if isinstance(record, np.generic) else _copy_other(record, most_bytes)


def _copy_other(record: Any, most_bytes: float) -> Any:
    def inner(item: Any) -> Any:
        return copy_record(item, most_bytes)

    keys: Any
    if isinstance(record, dict | collections.UserDict):
        keys = list(record)
    elif isinstance(record, list | collections.deque | collections.UserList):
        keys = range(len(record))
    elif isinstance(record, np.ndarray):
        keys = np.ndindex(record.shape)
    else:
        return _copy_fields(record, inner, most_bytes)
    try:
        new = copy.copy(record)
        for key in keys:
            new[key] = inner(record[key])
    except TypeError:  # It cannot be assigned into, or not be copied.
        return record
    return new


def _copy_fields(record: Any, inner: Any, most_bytes: float) -> Any:
    if isinstance(record, set | bytearray):
        return copy.copy(record)
    if isinstance(record, types.SimpleNamespace) or dataclasses.is_dataclass(type(record)):
        new = copy.copy(record)
        slots = [x for kind in type(record).__mro__ for x in vars(kind).get("__slots__", ())]
        for name in {*getattr(record, "__dict__", ()), *slots} - {"__dict__", "__weakref__"}:
            if hasattr(record, name):
                object.__setattr__(new, name, inner(getattr(record, name)))
        return new
    if (torch := sys.modules.get("torch")) and isinstance(record, torch.Tensor):
        return record.clone() if record.numel() * record.element_size() <= most_bytes else record
    if (image := sys.modules.get("PIL.Image")) and isinstance(record, image.Image):
        is_animated = getattr(record, "is_animated", False)  # A copy has only one frame.
        # A dataset opens a file anew each time, and a copy would decode it too soon.
        if type(record) is not image.Image and (most_bytes < np.inf or is_animated):
            return record
        new = record.copy()
        new.format, new.filename = record.format, getattr(record, "filename", "")
        return new
    if (pandas := sys.modules.get("pandas")) and isinstance(
        record, pandas.Series | pandas.DataFrame
    ):
        return record.copy()
    if jax.tree_util.all_leaves([record]):
        return record
    return jax.tree.map(inner, record, is_leaf=lambda node: node is not record)
