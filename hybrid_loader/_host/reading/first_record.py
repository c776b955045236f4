"""Learning the form of all records from the first one that loads."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hybrid_loader._host.errors import Failure, MismatchError, Raised, RecordError
from hybrid_loader._host.reading.plan import Schemas
from hybrid_loader._host.reading.transforms import FILTERED, HostTransforms
from hybrid_loader._host.schema.schema import Schema

SEARCH_LIMIT = 100_000
"""How many records in a row may fail or be filtered before a source counts as bad."""
_FAILURES = 64
"""Unless failures are to be skipped, this many mean a fault in the code."""


def candidates(num_records: int | None) -> Iterator[int]:
    """Indices from the start, and then spread over a source too large to search."""
    yield from range(min(num_records or SEARCH_LIMIT, SEARCH_LIMIT))
    if num_records and num_records > SEARCH_LIMIT:
        yield from range(SEARCH_LIMIT, num_records, max(1, num_records // SEARCH_LIMIT))


def probe(
    records: Iterable[tuple[int, Any]],
    transforms: HostTransforms,
    *,
    file_of: Callable[[int], str | None],
    prebatched: bool,
    seed: int,
    x64: bool,
    skip: bool,
    deadline: float,
    in_memory: Sequence[Any] | None = None,
) -> Schemas:
    """The form of the first of the (index, record) pairs that survives the transforms.

    `in_memory` is the source if it is a plain list, whose numbers are cheap to check.
    """
    first_failure, tried, failed = None, 0, 0
    for tried, (index, record) in enumerate(records, 1):  # noqa: B007
        try:
            if type(record) is Raised:
                raise record.error
            if record is not FILTERED:
                record = transforms.apply(record, index, seed, (0, index))
            if record is not FILTERED:
                return _learn(record, index, transforms, prebatched, x64, in_memory)
        except KeyboardInterrupt:
            raise
        except MismatchError as error:
            raise Failure.of_record(error, index, file_of(index)).to_error() from None
        except BaseException as error:
            first_failure = first_failure or Failure.of_record(error, index, file_of(index))
            failed += 1
        if (failed >= _FAILURES and not skip) or time.monotonic() > deadline:
            break
    if first_failure:
        raise RecordError(
            f"none of the {tried} records that were tried could be read. The first failure: "
            + first_failure.message,
            first_failure.index or 0,
            first_failure.file,
        ) from first_failure.cause
    if tried:
        raise ValueError(
            f"all {tried} records that were tried, up to the search's limit or the timeout, are "
            "filtered out. Check the filters."
        )
    raise ValueError("the source is empty. A loader needs at least one record.")


def _learn(
    record: Any,
    index: int,
    transforms: HostTransforms,
    prebatched: bool,
    x64: bool,
    in_memory: Sequence[Any] | None,
) -> Schemas:
    def learn(tree: Any, batched: bool) -> Schema:
        return Schema.learn(tree, batched=batched, origin=index, x64=x64)

    if transforms.collate:
        batch = transforms.map_batch(transforms.collate([record]))
        schema = learn(batch, True)
        schema.conform(batch, 1)
        return Schemas(schema.narrowed(), schema.narrowed(), None)

    stacked, rows = learn(record, prebatched), None
    if in_memory is not None and not transforms.record:
        stacked = stacked.promoted(in_memory)
    if prebatched:
        rows = len(stacked.conform(record, None)[0])
        if not rows:
            raise MismatchError("it has no rows, but the first batch sets the batch size.")
    if not transforms.batch:
        return Schemas(stacked.narrowed(), stacked.narrowed(), rows)

    leaves = stacked.conform(record, rows) if prebatched else stacked.stack([record])
    batch = transforms.map_batch(stacked.treedef.unflatten(map(np.array, leaves)))
    schema = learn(batch, True)
    schema.conform(batch, rows or 1)
    return Schemas(stacked, schema.narrowed(), rows)
