"""The loader's errors, and how a failed read is stored until its step is requested."""

import dataclasses
import enum
import threading
import traceback
from typing import Any, Protocol, Self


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


class _StoredRecordError(RecordError, StorageError):
    """A `StorageError` raised while reading a record. Callers can catch it as either class."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _StoredRecordError, (self.args[0], self.index, self.file)


class MismatchError(ValueError):
    """A record or batch has the wrong structure, shape or dtype. It is never skipped."""

    origin: int | None = None
    """The index of the record that set the schema, which may be the one that is really wrong."""

    def against(self, origin: int) -> Self:
        self.origin = origin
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


class Places(Protocol):
    """A source that can say where its records are stored, for error messages."""

    def file_of(self, index: int) -> str | None: ...

    def place_of(self, index: int) -> str | None: ...


@dataclasses.dataclass(frozen=True)
class Failure:
    """Why a step has no batch. An index of None means that no record is to blame."""

    message: str
    index: int | None = None
    file: str | None = None
    cause: BaseException | None = None
    inner_index: int | None = None
    """For a packed row, the index of the source record that failed."""
    kind: type[Exception] = RuntimeError
    """The class of the error to raise. If a record is to blame, it is also a `RecordError`."""

    @classmethod
    def of_record(cls, error: BaseException, index: int, source: Places | None) -> "Failure":
        if isinstance(error, _InnerError):
            if (inner := error.failure).index is None:
                return inner
            message, blamed = f"in packed row {index}, {inner.message}", error.index
            return cls(message, index, inner.file, inner.cause, blamed, inner.kind)
        file = None if source is None else source.file_of(index)
        where = _where(source, index)
        name = f"record {index}" + (f" (in {where})" if where else "")
        if isinstance(error, MismatchError):
            origin = None if error.origin in (None, index) else _where(source, error.origin)
            other = f" Record {error.origin} is in {origin}." if origin else ""
            return cls(f"{name}: {error}{other}", index, file)
        if isinstance(error, MemoryError):
            return cls._of_memory(error, name)
        summary = "".join(traceback.format_exception_only(error)).strip()
        kind = StorageError if isinstance(error, StorageError) else RuntimeError
        return cls(f"{name} raised {summary}\n\n{describe(error)}", index, file, error, kind=kind)

    @classmethod
    def of_loader(cls, error: BaseException) -> "Failure":
        """The failure for an error that no particular record caused."""
        if isinstance(error, MemoryError):
            return cls._of_memory(error, "a block")
        return cls(f"the loader could not read a batch.\n\n{describe(error)}", cause=error)

    @classmethod
    def _of_memory(cls, error: MemoryError, what: str) -> "Failure":
        """Stores a copy of the error, whose own traceback would keep the large objects alive."""
        message = (
            f"the process ran out of memory while it read {what}. Lower cache_size or batch_size."
        )
        cause = MemoryError(str(error))
        return cls(f"{message}\n\n{describe(error)}", cause=cause, kind=MemoryError)

    def to_error(self) -> Exception:
        """Builds a new exception each time, since a stored one keeps its callers' frames alive."""
        if self.index is None:
            error = self.kind(self.message)
        else:
            index = self.index if self.inner_index is None else self.inner_index
            kind = _StoredRecordError if self.kind is StorageError else RecordError
            error = kind(self.message, index, self.file)
        error.__cause__ = self.cause
        return error


def _where(source: Places | None, index: Any) -> str:
    found = () if source is None else (source.file_of(index), source.place_of(index))
    return ", ".join(filter(None, found))


class _InnerError(RecordError):
    failure: Failure


class _InnerMismatchError(_InnerError, MismatchError):
    pass


def inner_error(error: BaseException, index: int, source: Places) -> RecordError:
    """Wraps the error of one source record, to be raised for the packed row that contains it."""
    failure = Failure.of_record(error, index, source)
    kind = _InnerMismatchError if isinstance(error, MismatchError) else _InnerError
    inner = kind(failure.message, index, failure.file)
    inner.failure, inner.__cause__ = failure, failure.cause
    return inner


def is_skippable(error: BaseException) -> bool:
    """True if the record itself is at fault, and not its schema, the storage or the memory."""
    cause = error.failure.cause if isinstance(error, _InnerError) else error
    return not (isinstance(error, MismatchError) or isinstance(cause, StorageError | MemoryError))


def pass_on_interrupt(error: BaseException) -> None:
    """Re-raises Ctrl-C, which with `num_threads=0` interrupts a read but is not a bad record."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if isinstance(error, KeyboardInterrupt) and on_main_thread:
        raise error


def describe(error: BaseException) -> str:
    """The error with its traceback, as Python would print it."""
    return "".join(traceback.format_exception(error))
