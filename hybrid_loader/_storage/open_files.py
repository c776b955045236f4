"""Keeping files open between reads, as far as the process's descriptor limit allows."""

import collections
import itertools
import resource
import weakref
from collections.abc import Callable
from typing import Any

_RESERVED = 256
"""Descriptors left to the rest of the program, or half of them if there are few."""

_pools: weakref.WeakValueDictionary[int, "OpenFiles"] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def descriptor_limit() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return 2**20 if limit == resource.RLIM_INFINITY else limit


def most_open() -> int:
    """How many files all sources together may keep open."""
    limit = descriptor_limit()
    return max(limit - _RESERVED, limit // 2)


class OpenFiles:
    """The handles of one source's files. A thread takes one, reads, and gives it back.

    `functools.lru_cache` will not do: it would give one handle to two threads at once, and could
    not both share one limit among all sources and close the files of one.
    There is no lock, since a fork or the garbage collector could find it held.
    """

    def __init__(self, open_file: Callable[[int], Any]) -> None:
        self._open = open_file
        self._idle: dict[int, list[Any]] = collections.defaultdict(list)
        self._handles = weakref.WeakSet[Any]()
        _pools[next(_numbers)] = self

    def take(self, file: int) -> Any:
        try:
            return self._idle[file].pop()
        except IndexError:
            pass
        # Unlike iteration, `valuerefs` is safe while another thread makes a source.
        pools = [pool for reference in _pools.valuerefs() if (pool := reference())]
        if sum(len(pool._handles) for pool in pools) >= most_open():
            max(pools, key=lambda pool: len(pool._handles))._close_one()
        handle = self._open(file)
        self._handles.add(handle)
        return handle

    def give_back(self, file: int, handle: Any) -> None:
        self._idle[file].append(handle)

    def close(self) -> None:
        self._idle.clear()

    def _close_one(self) -> None:
        for file in list(self._idle):
            if self._idle.pop(file, None):
                return
