"""Warnings that arise in a read, on their way to the thread that takes the batch."""

import contextlib
import threading
import warnings
from collections.abc import Iterator


class _Local(threading.local):
    messages: set[str] | None = None


_local = _Local()


def warn(message: str) -> None:
    """Gives the message to whoever collects them in this thread, or else warns."""
    if _local.messages is None:
        warnings.warn(message, stacklevel=2)
    else:
        _local.messages.add(message)


@contextlib.contextmanager
def collected() -> Iterator[set[str]]:
    outer, _local.messages = _local.messages, set()
    try:
        yield _local.messages
    finally:
        _local.messages = outer
