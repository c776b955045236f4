"""The numbers that mark a loader's caches, so that it never uses another loader's cache.

They are constants in compiled programs, which must be identical in every process and run. So each
is a hash of the loader's settings, and of a counter that separates equal loaders in one process.
"""

import contextlib
import hashlib
import itertools
import threading
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.limits import MAX_ORIGINS
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._loader.options import Options

_DIGESTED = 2**16
"""How many of each leaf's values go into a record's digest."""

_lock = threading.Lock()
_used: set[int] = set()
_counts: dict[str, "itertools.count[int]"] = {}


class Identities:
    """A callable that returns a loader's numbers: one, or one for each origin of a stream."""

    def __init__(
        self,
        options: Options,
        description: dict[str, Any],
        plan: ReadPlan,
        first_record: str,
        is_stream: bool,
    ) -> None:
        host = options.host
        settings = (
            description,
            [(leaf.name, leaf.shape, leaf.dtype.name) for leaf in plan.schemas.batch.leaves],
            [_name_of(x) for x in (*host.record, host.collate, *host.batch)],
            (str(plan.pad_values), plan.repeats, options.skip, options.cache_size),
            # Count the loaders that span processes separately, since only some processes may make
            # the others.
            options.spans_processes,
        )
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


def record_digest(record: Any) -> str:
    """A hash of a record's numbers and text, which tells most different sources apart."""
    digest = hashlib.sha256()
    with contextlib.suppress(ValueError):  # JAX cannot sort some dicts' keys.
        for leaf in jax.tree.leaves(record):
            if isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
                digest.update(np.asarray(leaf).flat[:_DIGESTED].tobytes())
            elif isinstance(leaf, str | bytes):
                digest.update(ascii(leaf[:_DIGESTED]).encode())
            elif isinstance(leaf, int | float) or hasattr(leaf, "detach"):
                digest.update(ascii(leaf).encode())
    return digest.hexdigest()


def _name_of(function: Any) -> str:
    """A transform's name, without the memory address that its `repr` would contain."""
    function = getattr(function, "fn", function)
    return str(getattr(function, "__qualname__", type(function).__qualname__))
