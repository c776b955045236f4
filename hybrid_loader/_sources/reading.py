"""Reading records from any source, and finding the one that made a read raise."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hybrid_loader._core.errors import Raised, pass_on_interrupt
from hybrid_loader._sources.results import CountError, as_records
from hybrid_loader._sources.source import Source


def read_records(source: Source, indices: np.ndarray, *, copy: bool = False) -> Iterator[Any]:
    """For each index its record, `FILTERED` or `Raised`. With `copy`, the caller may change them.

    It reads them in one call. If that raises, it reads those that are left one at a time.
    Without `copy`, the records may only be valid until the source is next read.
    """
    given = 0
    try:
        # A copy of the indices, since `read` may change them and then raise.
        for record in as_records(source.read(indices.copy()), len(indices), copy=copy):
            given += 1
            yield record
        return
    except GeneratorExit as error:
        if error.__traceback__ and not error.__traceback__.tb_next:
            raise  # The caller has stopped. It did not come from the source.
        failure: BaseException = error
    except BaseException as error:
        pass_on_interrupt(error)
        # Python wraps a `StopIteration` that passes through a generator, such as a dataset's read.
        wrapped = error.__cause__ if type(error) is RuntimeError else None
        failure = wrapped if isinstance(wrapped, StopIteration) else error
    # After a wrong count, the records already yielded may belong to other indices.
    if len(indices) == 1 or isinstance(failure, CountError):
        yield from [Raised(failure)] * (len(indices) - given)
        return
    for place in range(given, len(indices)):
        # Copies, since each of these reads may fill the same buffer.
        yield from read_records(source, indices[place : place + 1], copy=True)


def read_record(source: Source, index: int, *, copy: bool = False) -> Any:
    """One record, `FILTERED` or `Raised`."""
    return next(read_records(source, np.array([index], np.int64), copy=copy))
