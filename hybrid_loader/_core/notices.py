"""Collecting the warnings of a read, so that the thread that takes the batch can emit them."""

import contextlib
import threading
import warnings
from collections.abc import Iterator


class _Local(threading.local):
    messages: set[str] | None = None


_local = _Local()


def warn(message: str) -> None:
    """Adds the message to this thread's `collected` set, or warns at once if there is none."""
    if _local.messages is None:
        warnings.warn(message, stacklevel=2)
    else:
        _local.messages.add(message)


@contextlib.contextmanager
def collected() -> Iterator[set[str]]:
    """Yields a set that receives this thread's messages from `warn`, in place of warnings."""
    outer, _local.messages = _local.messages, set()
    try:
        yield _local.messages
    finally:
        _local.messages = outer
