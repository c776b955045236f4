"""A pool of large arrays, whose memory is reused once nothing refers to them.

`malloc` returns large allocations to the system. The page faults of allocating them again can take
ten times as long as filling them.
"""

import collections
import contextlib
import math
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

POOLED_BYTES = 2**17
"""The smallest array whose memory is reused."""
_SPARE, _SPARE_BYTES = 4, 2**26
"""How many free buffers to keep of each size: this number, or more if they fit in these bytes.

That is enough that a steady loop allocates none, even with a block for each of several chains.
"""
_SIZES = 16
"""The pool is emptied when it would have buffers of more sizes than this."""
_ALIGNMENT = 64
"""On a CPU, JAX uses an array with this alignment without copying it."""


class Buffers:
    """The free buffers of one loader in one process."""

    def __init__(self) -> None:
        # There is no lock, since the garbage collector may return a buffer at any point.
        self._spare: dict[int, collections.deque[memoryview]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Buffers, ()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size < POOLED_BYTES or dtype.hasobject:
            return np.empty(shape, dtype)
        if size not in self._spare and len(self._spare) >= _SIZES:
            self.clear()
        most = max(_SPARE, _SPARE_BYTES // size)
        spare = self._spare.setdefault(size, collections.deque(maxlen=most))
        try:
            memory = spare.pop()
        except IndexError:
            fresh = np.empty(size + _ALIGNMENT, np.uint8)
            memory = fresh[-fresh.ctypes.data % _ALIGNMENT :].data
        # NumPy sets a view's base to the last array in its chain of bases. The memoryview ends that
        # chain at `root`, so `root` lives exactly as long as any view of it.
        root = np.frombuffer(memory, np.uint8, size)
        weakref.finalize(root, _give_back, weakref.ref(spare), memory).atexit = False
        return root.view(dtype).reshape(shape)

    def clear(self) -> None:
        self._spare = {}

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Makes the module's `empty` function allocate from this pool, in the current thread."""
        outer, _local.read = _local.read, (self, weakref.WeakValueDictionary())
        try:
            yield
        finally:
            _local.read = outer


def _give_back(reference: "weakref.ref[collections.deque[memoryview]]", memory: memoryview) -> None:
    """The reference is weak, so that one kept batch does not keep a closed loader's buffers."""
    if (spare := reference()) is not None:
        spare.append(memory)


class _Local(threading.local):
    read: tuple[Buffers, "weakref.WeakValueDictionary[int, np.ndarray]"] | None = None
    """The pool of this thread's current read, and by id the arrays that were marked as new."""


_local = _Local()


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocates an array for a source's `read` to fill and return, which the loader won't copy."""
    if _local.read is None:
        return np.empty(shape, dtype)
    return mark_new(_local.read[0].empty(shape, np.dtype(dtype)))


def mark_new(array: np.ndarray) -> np.ndarray:
    """Tells the loader that it need not copy this array, since the source keeps no reference."""
    if _local.read is not None and not array.dtype.hasobject:
        _local.read[1][id(array)] = array
    return array


def is_new(array: np.ndarray) -> bool:
    """True if this array was marked as new in the current read. The call removes the mark."""
    return _local.read is not None and _local.read[1].pop(id(array), None) is array
