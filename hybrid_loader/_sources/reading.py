"""Reading records from any source, and finding the one that made a read raise."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from hybrid_loader._core.errors import Raised, pass_on_interrupt
from hybrid_loader._sources.results import CountError, as_records
from hybrid_loader._sources.source import Source

_LIST_ITERATOR: type[Any] = type(iter([]))


def read_records(source: Source, indices: np.ndarray, *, copy: bool = False) -> Iterator[Any]:
    """For each index its record, `FILTERED` or `Raised`. With `copy`, the caller may change them.

    It reads them in one call. If that raises, it reads those that are left one at a time.
    Without `copy`, the records may only be valid until the source is next read.
    """
    try:
        # A copy of the indices, since `read` may change them and then raise.
        records = as_records(source.read(indices.copy()), len(indices), copy=copy)
    except BaseException as error:
        return _after_failure(source, indices, 0, error)
    # Any other iterator may still raise while it makes its records.
    return records if type(records) is _LIST_ITERATOR else _guarded(source, indices, records)


def _guarded(source: Source, indices: np.ndarray, records: Iterator[Any]) -> Iterator[Any]:
    given = 0
    try:
        for record in records:
            given += 1
            yield record
        return
    except BaseException as error:
        is_own = error.__traceback__ and not error.__traceback__.tb_next
        if isinstance(error, GeneratorExit) and is_own:
            raise  # The caller has stopped. It did not come from the source.
        rest = _after_failure(source, indices, given, error)
    yield from rest


def _after_failure(
    source: Source, indices: np.ndarray, given: int, error: BaseException
) -> Iterator[Any]:
    """The remaining records of a read that raised `error` after it had given `given` of them."""
    pass_on_interrupt(error)
    # Python wraps a `StopIteration` that passes through a generator, such as a dataset's read.
    if type(error) is RuntimeError and isinstance(error.__cause__, StopIteration):
        error = error.__cause__
    # After a wrong count, the records already given may belong to other indices.
    if len(indices) == 1 or isinstance(error, CountError):
        return itertools.repeat(Raised(error), len(indices) - given)
    # Copies, since each of these reads may fill the same buffer.
    return (read_record(source, index, copy=True) for index in indices[given:].tolist())


def read_record(source: Source, index: int, *, copy: bool = False) -> Any:
    """One record, `FILTERED` or `Raised`."""
    return next(read_records(source, np.array([index], np.int64), copy=copy))
