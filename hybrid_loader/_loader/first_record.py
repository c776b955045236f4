"""Learning the schema of all records from the first record that can be read."""

import functools
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import jax
import numpy as np

from hybrid_loader._combine.base import parts_of
from hybrid_loader._core import daemons, notices
from hybrid_loader._core.errors import FILTERED, MismatchError, Raised, RecordError
from hybrid_loader._core.failures import Failure, is_skippable
from hybrid_loader._core.limits import SEARCH_LIMIT
from hybrid_loader._engine.schemas import Schemas, learn_schemas
from hybrid_loader._loader import inspection
from hybrid_loader._loader.identity import record_digest
from hybrid_loader._loader.options import Options
from hybrid_loader._schema.leaf import jax_dtype
from hybrid_loader._schema.schema import Schema
from hybrid_loader._schema.values import holds_only_text
from hybrid_loader._sources.chunk_cache import ChunkCache
from hybrid_loader._sources.chunk_context import ChunkContext
from hybrid_loader._sources.reading import read_record
from hybrid_loader._sources.results import as_columns
from hybrid_loader._sources.source import Source
from hybrid_loader._streams.stream import Stream
from hybrid_loader._transforms.host import jax_on_cpu

_FAILURES = 64
"""Without `on_error="skip"`, this many failures are taken to mean a bug, and end the search."""
_NULLS = 256
"""How many records of a table to search for one that has no null."""
_GRACE_SECONDS = 0.5
"""Extra time, so that a search through failing records raises their error and not a timeout."""


class _Observed(Source):
    """Wraps a source, to observe whether its `read` returns columns or records."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.columns: Any = None
        """The result of the last read, if that was columns."""

    def __len__(self) -> int:
        return len(self.source)

    def read(self, indices: np.ndarray) -> Any:
        self.columns = None
        result = self.source.read(indices)
        self.columns = as_columns(result, len(indices))
        return result if self.columns is None else self.columns

    def dtypes(self) -> list[np.dtype] | None:
        """The narrowed dtypes of the last read, if it gave columns of numbers or text."""
        columns = jax.tree.leaves(self.columns)
        are_plain = columns and all(x.dtype != object or holds_only_text(x) for x in columns)
        return [jax_dtype(x.dtype, x64=False) for x in columns] if are_plain else None


class FirstRecordSearch:
    """Finds the first record that passes the transforms, and learns the schemas from it."""

    def __init__(self, options: Options) -> None:
        self.cache = ChunkCache(options.chunk_memory)
        self.digest = ""
        """A digest of the record that was found, before any transform."""
        self.gives_columns = False
        """True if the source's `read` returns columns of numbers or text, and not records."""
        self._options, self._transforms = options, options.host
        self._x64 = bool(jax.dtypes.canonicalize_dtype(np.int64) == np.int64)
        self._deadline = math.inf

    def run(self, source: Source | Stream) -> Schemas:
        """Searches. With a timeout it uses a new thread if it may, since a read could be stuck."""
        timeout, search = self._options.timeout, functools.partial(self._search, source)
        self._deadline = time.monotonic() + (timeout or math.inf)
        return (
            self._wait_for(search, timeout) if timeout and self._options.num_threads else search()
        )

    def _wait_for(self, search: Callable[[], Schemas], timeout: float) -> Schemas:
        result: Future[Schemas] = Future()

        def run() -> None:
            try:
                result.set_result(search())
            except BaseException as error:
                result.set_exception(error)

        daemons.start("probe", run, stop=lambda: setattr(self, "_deadline", 0))
        if not wait([result], min(timeout + _GRACE_SECONDS, threading.TIMEOUT_MAX)).done:
            raise TimeoutError(
                f"the first record did not arrive within timeout={timeout:g} s. Check the source, "
                "or raise timeout."
            )
        return result.result()

    def _search(self, source: Source | Stream) -> Schemas:
        # Discard warnings. They are emitted when the record is read again for a batch.
        with jax_on_cpu(), notices.collected(), ChunkContext.in_order(self.cache).of(0):
            if isinstance(source, Stream):
                return self._first_good(
                    source.peek(SEARCH_LIMIT, self._options.batch_size or 1), None
                )
            observed = _Observed(source)
            schemas = self._first_good(self._candidates(observed), source)
            dtypes = observed.dtypes()
            self.gives_columns = dtypes is not None
            for name, indices in () if self._transforms.collate else parts_of(source):
                if self._check_part(name, indices, observed, schemas.stacked):
                    self.gives_columns &= observed.dtypes() == dtypes
            return schemas

    def _candidates(self, observed: _Observed) -> Iterator[tuple[int, Any]]:
        """The first records in order, and then a sample of the rest if the source is large."""
        count = SEARCH_LIMIT if inspection.is_endless(observed.source) else len(observed)
        spread = range(SEARCH_LIMIT, count, max(1, count // SEARCH_LIMIT))
        indices = itertools.chain(range(min(count, SEARCH_LIMIT)), spread)
        return (self._read(observed, index, count) for index in indices)

    def _read(self, observed: _Observed, index: int, stop: int) -> tuple[int, Any]:
        """Reads a record, and returns its index and value. It skips a table's row with a null.

        A null in the first record would be taken for text, and every record that has a number there
        would then be blamed. So the next row with no null is used, if one is near.
        """
        record = read_record(observed, index, copy=bool(self._transforms))
        if self._transforms or not _holds_null(observed.columns):
            return index, record
        for later in range(index + 1, min(stop, index + _NULLS)):
            record = read_record(observed, later)
            if observed.columns is not None and not _holds_null(observed.columns):
                return later, record
        return index, read_record(observed, index)

    def _check_part(self, name: str, indices: range, observed: _Observed, schema: Schema) -> bool:
        """Checks the first good record of a part against the schema. False if there is none."""
        for candidate in indices[:_FAILURES]:
            index, record = self._read(observed, candidate, indices.stop)
            if record is FILTERED or type(record) is Raised:
                continue  # The error is raised at that record's own step.
            try:
                record = self._transform(record, index)
            except Exception:
                continue
            if record is FILTERED or (not self._transforms and _holds_null(observed.columns)):
                continue
            try:
                if self._options.batch_size is None:
                    schema.conform(record, None)
                else:
                    schema.stack([record])
            except MismatchError as error:
                finding = Failure.of_record(error, index, observed.source).message
                raise ValueError(
                    f"{name} differs in form from the first: it has other keys, shapes or dtypes. "
                    f"Make the parts match with hl.mapped. In {finding}"
                ) from None
            return True
        return False

    def _first_good(self, records: Iterator[tuple[int, Any]], source: Source | None) -> Schemas:
        first_failure, tried, failed = None, 0, 0
        for tried, (index, record) in enumerate(records, 1):  # noqa: B007
            try:
                if type(record) is Raised:
                    raise record.error
                if record is not FILTERED:
                    self.digest = record_digest(record)
                    record = self._transform(record, index)
                if record is not FILTERED:
                    return self._learn(record, index, source)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                if not is_skippable(error):
                    failure = Failure.of_record(error, index, source)
                    raise failure.to_error() from failure.cause
                first_failure = first_failure or Failure.of_record(error, index, source)
                failed += 1
            if (
                failed >= _FAILURES and not self._options.skip
            ) or time.monotonic() > self._deadline:
                break
        raise _none_found(tried, first_failure)

    def _transform(self, record: Any, index: int) -> Any:
        # Always use seed 0. Masked rows may hold this record, so it must not depend on the
        # loader's seed, which a checkpoint can replace.
        return self._transforms.apply(record, index, 0, (0, index))

    def _learn(self, record: Any, index: int, source: Source | None) -> Schemas:
        listed = None
        if source is not None and not self._transforms.by_record:
            listed = inspection.listed_records(source)
        return learn_schemas(
            record, index, self._transforms, self._options.batch_size, self._x64, listed
        )


def _holds_null(columns: Any) -> bool:
    """True if a column of objects holds None, at any depth."""
    for column in jax.tree.leaves(columns):
        if isinstance(column, np.ndarray) and column.dtype == object:
            values = jax.tree.leaves(column.tolist(), lambda node: node is None)
            if any(value is None for value in values) or _holds_null(values):
                return True
    return False


def _none_found(tried: int, first_failure: Failure | None) -> Exception:
    if first_failure:
        error = RecordError(
            f"none of the {tried} records that were tried could be read. The first failure: "
            + first_failure.message,
            first_failure.index or 0,
            first_failure.file,
        )
        error.__cause__ = first_failure.cause
        return error
    if tried:
        return ValueError(
            f"all {tried} records that were tried, up to the search's limit or the timeout, are "
            "filtered out. Check the filters."
        )
    return ValueError("the source is empty. A loader needs at least one record.")
