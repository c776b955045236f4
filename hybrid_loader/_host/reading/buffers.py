"""Reusing the memory of blocks that nobody refers to any more."""

import collections
import math
import weakref
from typing import Any

import numpy as np

_SMALL = 2**17
_SPARE = 4
"""As many as one state has in use at once, so that a steady run allocates none. Each new
reader thread may get another of glibc's arenas, and each arena keeps what is freed in it."""
_SIZES = 16
_ALIGNMENT = 64
"""JAX on a CPU takes an array with this alignment without a copy."""


class Buffers:
    """Large arrays whose memory comes back once the last view of them is gone.

    `malloc` returns such memory to the system, and to fault it in again can take ten
    times as long as to fill it.
    """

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
