"""Making calls on other threads, so that their waits for the storage overlap.

A `ThreadPoolExecutor` will not do: Ctrl-C and exit would wait for a server that has stalled.
"""

import collections
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from hybrid_loader._core import daemons
from hybrid_loader._core.errors import StorageError

_MOST_THREADS = 16

T = TypeVar("T")


def at_once(function: Callable[[Any], T], items: Iterable[Any], is_remote: bool = True) -> list[T]:
    """Like `map`, for calls that wait on the network. Unless `is_remote`, it uses no threads."""
    waiting = collections.deque(enumerate(items))
    count = len(waiting)
    if count < 2 or not is_remote:
        return [function(item) for _, item in waiting]
    results: dict[int, T] = {}
    failures: dict[int, BaseException] = {}

    def work() -> None:
        while not failures:
            try:
                place, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[place] = function(item)
            except BaseException as error:
                failures[place] = error

    try:
        threads = min(_MOST_THREADS, count)
        for thread in [daemons.start("url", work, stop=waiting.clear) for _ in range(threads)]:
            thread.join()
    finally:
        waiting.clear()
    if failures:
        raise failures.pop(min(failures))
    if len(results) < count:
        raise StorageError("the program is ending, so nothing more is fetched.")
    return [results[place] for place in range(count)]


def in_thread(call: Callable[[], T]) -> Future[T]:
    """Starts the call on a thread of its own."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    daemons.start("storage", run, stop=lambda: None)
    return future
