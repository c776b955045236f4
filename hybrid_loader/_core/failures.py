"""How a failed read is stored until its step is requested, and whether it may be skipped."""

import dataclasses
import traceback
from typing import Any, Protocol

from hybrid_loader._core.errors import MismatchError, RecordError, StorageError, describe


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
        """The failure for an error that the record at `index` caused."""
        if isinstance(error, _InnerError):
            if (inner := error.failure).index is None:
                return inner
            message, blamed = f"in packed row {index}, {inner.message}", error.index
            return cls(message, index, inner.file, inner.cause, blamed, inner.kind)
        file = None if source is None else source.file_of(index)
        where = _where(source, index)
        name = f"record {index}" + (f" (in {where})" if where else "")
        if isinstance(error, MismatchError):
            first = error.learnt_from
            its_place = None if first in (None, index) else _where(source, first)
            other = f" Record {first} is in {its_place}." if its_place else ""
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
            kind = _RecordStorageError if self.kind is StorageError else RecordError
            error = kind(self.message, index, self.file)
        error.__cause__ = self.cause
        return error


def _where(source: Places | None, index: Any) -> str:
    found = () if source is None else (source.file_of(index), source.place_of(index))
    return ", ".join(filter(None, found))


class _RecordStorageError(RecordError, StorageError):
    """A `StorageError` raised while reading a record. Callers can catch it as either class."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _RecordStorageError, (self.args[0], self.index, self.file)


class _InnerError(RecordError):
    """The error of a source record, raised while reading the packed row that contains it."""

    failure: Failure


class _InnerMismatchError(_InnerError, MismatchError):
    """An `_InnerError` whose cause is a `MismatchError`, so that it is never skipped."""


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
