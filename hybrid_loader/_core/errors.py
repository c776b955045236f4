"""How a failed read is kept until its step comes, and then raised."""

import dataclasses
import threading
import traceback
from typing import Any, Protocol, Self


class RecordError(RuntimeError):
    """A record could not be read, transformed or stacked.

    The message ends with the traceback of the cause, so that it survives a worker
    process and `jit`.

    Attributes:
        index: The record's index in the source, or its position in a stream. For a packed
            row, the index of the record in it.
        file: The file that holds the record, or None.
    """

    def __init__(self, message: str, index: int, file: str | None = None) -> None:
        super().__init__(message)
        self.index = index
        self.file = file

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordError, (self.args[0], self.index, self.file)


class StorageError(OSError):
    """The storage has failed, and not a record: a refusal, an outage or a file that has changed.

    `on_error="skip"` never skips it, since the record may well be good.
    """


class _StoredRecordError(RecordError, StorageError):
    """A `StorageError` in the read of a record, which a caller may catch as either."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _StoredRecordError, (self.args[0], self.index, self.file)


class MismatchError(ValueError):
    """A record or batch has the wrong form. `on_error="skip"` never hides this."""

    origin: int | None = None
    """The record from which the form was learnt, which may itself be the odd one."""

    def against(self, origin: int) -> Self:
        self.origin = origin
        return self


class ShapeError(MismatchError):
    """A mismatch of shapes or keys. After `collate`, no record is to blame for it."""

    def __init__(self, finding: str, remedy: str) -> None:
        super().__init__(f"{finding}. {remedy}")
        self.finding = finding


@dataclasses.dataclass(frozen=True)
class Raised:
    """Stands in the place of a record whose read raised."""

    error: BaseException


FILTERED: Any = object()
"""Stands in the place of a record that a filter left out."""


class Places(Protocol):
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
    """For a packed row, the record in it that is to blame."""
    kind: type[Exception] = RuntimeError
    """Of its error. If a record is to blame, that is a `RecordError` too."""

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
        """For an error that no record explains."""
        if isinstance(error, MemoryError):
            return cls._of_memory(error, "a block")
        return cls(f"the loader could not read a batch.\n\n{describe(error)}", cause=error)

    @classmethod
    def _of_memory(cls, error: MemoryError, what: str) -> "Failure":
        """Its cause is a copy, since the error's frames hold on to what has filled the memory."""
        message = (
            f"the process ran out of memory while it read {what}. Lower cache_size or batch_size."
        )
        cause = MemoryError(str(error))
        return cls(f"{message}\n\n{describe(error)}", cause=cause, kind=MemoryError)

    def to_error(self) -> Exception:
        """A new exception each time, so that no stored one pins its caller's frames."""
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
    """The error of a packed row, for that of one of its records."""
    failure = Failure.of_record(error, index, source)
    kind = _InnerMismatchError if isinstance(error, MismatchError) else _InnerError
    inner = kind(failure.message, index, failure.file)
    inner.failure, inner.__cause__ = failure, failure.cause
    return inner


def is_skippable(error: BaseException) -> bool:
    """True if the record itself is at fault, and not its form, the storage or the machine."""
    cause = error.failure.cause if isinstance(error, _InnerError) else error
    return not (isinstance(error, MismatchError) or isinstance(cause, StorageError | MemoryError))


def pass_on_interrupt(error: BaseException) -> None:
    """With `num_threads=0`, Ctrl-C lands inside a read, and is no fault of the record."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if isinstance(error, KeyboardInterrupt) and on_main_thread:
        raise error


def describe(error: BaseException) -> str:
    """The error with its traceback, as Python would print it."""
    return "".join(traceback.format_exception(error))
