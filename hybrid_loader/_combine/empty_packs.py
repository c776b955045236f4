"""Letting `hl.pack` give no rows inside `hl.prepare`, where a filter may leave a batch empty.

Anywhere else, to have nothing to pack is a mistake, and an error says so.
"""

import contextlib
import contextvars
from collections.abc import Iterator

is_allowed = contextvars.ContextVar("is_allowed", default=False)


class NothingToPackError(ValueError):
    """No record has a token that would go into a row."""


@contextlib.contextmanager
def may_pack_nothing() -> Iterator[None]:
    token = is_allowed.set(True)
    try:
        yield
    finally:
        is_allowed.reset(token)
