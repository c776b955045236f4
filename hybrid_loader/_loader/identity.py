"""The numbers with which a loader marks its caches, so that it never takes another's for its own.

They are constants in compiled programs, which must be the same in every process and run. So
they are a digest of the loader, and a count that this process never uses twice.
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
    """Gives the same range each time: one number, or one for each origin of a stream."""

    def __init__(self, settings: Any, first_record: str, is_stream: bool) -> None:
        self._settings, self._first_record = repr(settings), first_record
        self._is_stream = is_stream
        self._range: range | None = None

    def __call__(self) -> range:
        """Settled at first use, when JAX knows its processes."""
        if self._range is None:
            # One process's data may differ from another's, but their programs must not.
            key = self._settings + (self._first_record if jax.process_count() == 1 else "")
            with _lock:
                self._range = self._range or self._unused(hashlib.sha256(key.encode()).hexdigest())
        return self._range

    def _unused(self, key: str) -> range:
        while True:
            count = next(_counts.setdefault(key, itertools.count()))
            number = int.from_bytes(hashlib.sha256(f"{key}{count}".encode()).digest()[:8])
            # Never 0, which marks an empty cache. Streams have the negative ones to themselves.
            first, size = 1 + number % (2**31 - 1), 1
            if self._is_stream:
                first, size = -MAX_ORIGINS * (1 + number % (2**31 // MAX_ORIGINS)), MAX_ORIGINS
            if first not in _used:
                _used.add(first)
                return range(first, first + size)


def name_of(function: Any) -> str:
    """Of a transform, with no address in it."""
    function = getattr(function, "fn", function)
    return str(getattr(function, "__qualname__", type(function).__qualname__))
