"""Large arrays whose memory is used again once nothing refers to them.

`malloc` returns such memory to the system, and to fault it in again can take ten times as long
as to fill it.
"""

import collections
import contextlib
import math
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

_SMALL = 2**17
_SPARE = 4
"""As many as one loop has in use at once, so that a steady run allocates none."""
_SIZES = 16
_ALIGNMENT = 64
"""JAX on a CPU takes an array with this alignment without a copy."""


class Buffers:
    """The spare memory of one loader in one process."""

    def __init__(self) -> None:
        # No lock, since the garbage collector may give memory back at any point.
        self._spare: dict[int, collections.deque[memoryview]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffers, ()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALL or dtype.hasobject:
            return np.empty(shape, dtype)
        if size not in self._spare and len(self._spare) >= _SIZES:
            self.clear()
        spare = self._spare.setdefault(size, collections.deque(maxlen=_SPARE))
        try:
            memory = spare.pop()
        except IndexError:
            fresh = np.empty(size + _ALIGNMENT, np.uint8)
            memory = fresh[-fresh.ctypes.data % _ALIGNMENT :].data
        # A view refers to the last array in its chain of bases. The memoryview ends it here.
        root = np.frombuffer(memory, np.uint8, size)
        weakref.finalize(root, spare.append, memory).atexit = False
        return root.view(dtype).reshape(shape)

    def clear(self) -> None:
        self._spare = {}

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Inside, the function `empty` takes from these buffers, in this thread."""
        outer, _local.read = _local.read, (self, weakref.WeakValueDictionary())
        try:
            yield
        finally:
            _local.read = outer


class _Local(threading.local):
    read: tuple[Buffers, "weakref.WeakValueDictionary[int, np.ndarray]"] | None = None


_local = _Local()


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An array for a source's `read` to fill and return. The loader keeps it without a copy."""
    if _local.read is None:
        return np.empty(shape, dtype)
    buffers, made = _local.read
    array = buffers.empty(shape, np.dtype(dtype))
    if not array.dtype.hasobject:
        made[id(array)] = array
    return array


def is_new(array: np.ndarray) -> bool:
    """True, once, for an array of numbers that `empty` has made in the current read."""
    return _local.read is not None and _local.read[1].pop(id(array), None) is array
