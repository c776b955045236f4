"""The loader's errors, and the placeholders for records that could not be read."""

import dataclasses
import enum
import threading
import traceback
from typing import Any, Self


class RecordError(RuntimeError):
    """A record could not be read, transformed or stacked.

    The message ends with the traceback of the cause, so that the traceback is not
    lost when the error comes from a worker process or from inside `jit`.

    Attributes:
        index: The record's index in the source, or its position in a stream. For a packed
            row, it is the index of the source record that failed.
        file: The file that holds the record, or None.
    """

    def __init__(self, message: str, index: int, file: str | None = None) -> None:
        super().__init__(message)
        self.index = index
        self.file = file

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordError, (self.args[0], self.index, self.file)


class StorageError(OSError):
    """The storage has failed, not a record: access was denied, it is down, or a file has changed.

    `on_error="skip"` never skips this error, since the record may well be valid.
    """


class MismatchError(ValueError):
    """A record or batch has the wrong structure, shape or dtype. It is never skipped."""

    learnt_from: int | None = None
    """The index of the record that set the schema, which may be the one that is really wrong."""

    def against(self, learnt_from: int) -> Self:
        self.learnt_from = learnt_from
        return self


class ShapeError(MismatchError):
    """A mismatch of shapes or keys. In the output of `collate`, no single record is blamed."""

    def __init__(self, finding: str, remedy: str) -> None:
        super().__init__(f"{finding}. {remedy}")
        self.finding = finding


@dataclasses.dataclass(frozen=True)
class Raised:
    """A placeholder for a record whose read raised an error."""

    error: BaseException


class _Filtered(enum.Enum):
    FILTERED = enum.auto()


FILTERED: Any = _Filtered.FILTERED
"""A placeholder for a record that a filter dropped."""


def pass_on_interrupt(error: BaseException) -> None:
    """Re-raises Ctrl-C, which with `num_threads=0` interrupts a read but is not a bad record."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if isinstance(error, KeyboardInterrupt) and on_main_thread:
        raise error


def describe(error: BaseException) -> str:
    """The error with its traceback, as Python would print it."""
    return "".join(traceback.format_exception(error))
