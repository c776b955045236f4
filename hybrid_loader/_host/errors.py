"""How a failed read is kept until its step comes, and then raised."""

import dataclasses
import traceback
from typing import Any


class RecordError(RuntimeError):
    """A record could not be read, transformed or stacked.

    The message ends with the traceback of the cause, so that it survives a worker
    process and `jit`.

    Attributes:
        index: The record's index in the source, or its position in a stream.
        file: The file that holds the record, or None.
    """

    def __init__(self, message: str, index: int, file: str | None = None) -> None:
        super().__init__(message)
        self.index = index
        self.file = file

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordError, (self.args[0], self.index, self.file)


class MismatchError(ValueError):
    """A record or batch has the wrong form. `on_error="skip"` never hides this."""


@dataclasses.dataclass(frozen=True)
class Raised:
    """Stands in the place of a record whose read raised."""

    error: BaseException


@dataclasses.dataclass(frozen=True)
class Failure:
    """Why a block ends early. An index of None means that no record is to blame."""

    message: str
    index: int | None = None
    file: str | None = None
    cause: BaseException | None = None

    @classmethod
    def of_record(cls, error: BaseException, index: int, file: str | None) -> "Failure":
        name = f"record {index}" + (f" (in {file})" if file else "")
        if isinstance(error, MismatchError):
            return cls(f"{name}: {error}", index, file)
        summary = "".join(traceback.format_exception_only(error)).strip()
        return cls(f"{name} raised {summary}\n\n{describe(error)}", index, file, error)

    def to_error(self) -> RuntimeError:
        """A new exception each time, so that no stored one pins its caller's frames."""
        if self.index is None:
            error = RuntimeError(self.message)
        else:
            error = RecordError(self.message, self.index, self.file)
        error.__cause__ = self.cause
        return error


def describe(error: BaseException) -> str:
    """The error with its traceback, as Python would print it."""
    return "".join(traceback.format_exception(error))
