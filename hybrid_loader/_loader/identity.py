"""The numbers that mark a loader's caches, so that it never uses another loader's cache.

They are constants in compiled programs, which must be identical in every process and run. So each
is a hash of the loader's settings, and of a counter that separates equal loaders in one process.
"""

import hashlib
import itertools
import threading
from typing import Any

import jax

from hybrid_loader._core.limits import MAX_ORIGINS

_lock = threading.Lock()
_used: set[int] = set()
_counts: dict[str, "itertools.count[int]"] = {}


class Identities:
    """A callable that returns a loader's numbers: one, or one for each origin of a stream."""

    def __init__(self, settings: Any, first_record: str, is_stream: bool) -> None:
        self._settings, self._first_record = repr(settings), first_record
        self._is_stream = is_stream
        self._range: range | None = None

    def __call__(self) -> range:
        """Chooses the numbers on the first call, when JAX knows the number of processes."""
        if self._range is None:
            # Processes may have different data, but must compile the same programs.
            key = self._settings + (self._first_record if jax.process_count() == 1 else "")
            with _lock:
                self._range = self._range or self._unused(hashlib.sha256(key.encode()).hexdigest())
        return self._range

    def _unused(self, key: str) -> range:
        while True:
            count = next(_counts.setdefault(key, itertools.count()))
            number = int.from_bytes(hashlib.sha256(f"{key}{count}".encode()).digest()[:8])
            # 0 marks an empty cache, and negative numbers are reserved for streams.
            first, size = 1 + number % (2**31 - 1), 1
            if self._is_stream:
                first, size = -MAX_ORIGINS * (1 + number % (2**31 // MAX_ORIGINS)), MAX_ORIGINS
            if first not in _used:
                _used.add(first)
                return range(first, first + size)


def name_of(function: Any) -> str:
    """A transform's name, without the memory address that its `repr` would contain."""
    function = getattr(function, "fn", function)
    return str(getattr(function, "__qualname__", type(function).__qualname__))
