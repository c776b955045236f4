"""Learning the form of all records from the first one that loads."""

import contextlib
import dataclasses
import functools
import hashlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any

import jax
import numpy as np

from hybrid_loader._core import daemons, notices
from hybrid_loader._core.errors import FILTERED, Failure, MismatchError, Raised, RecordError
from hybrid_loader._core.limits import SEARCH_LIMIT
from hybrid_loader._engine.schemas import Schemas, learn_schemas
from hybrid_loader._schema.schema import Schema
from hybrid_loader._sources.arrays import new_array
from hybrid_loader._sources.chunk_cache import Access, ChunkCache, Run
from hybrid_loader._sources.chunks import Reading
from hybrid_loader._sources.old import Source
from hybrid_loader._streams.stream import Stream
from hybrid_loader._transforms.host import HostTransforms, jax_on_cpu

_FAILURES = 64
"""Unless failures are to be skipped, this many mean a fault in the code."""
_DIGESTED = 2**16
_GRACE_SECONDS = 0.5
"""Lets a search through failing records end by itself, with their error."""


@dataclasses.dataclass
class Search:
    """Looks for the first record that survives the transforms, and learns from it."""

    transforms: HostTransforms
    batch_size: int | None
    seed: int
    x64: bool
    skip: bool
    timeout: float | None
    cache: ChunkCache
    digest: str = ""
    """Of the record that was found, as the source gave it."""
    gives_columns: bool = False
    """True if the source's `read` returns columns of numbers or text, and not records."""
    _deadline: float = math.inf

    @property
    def prebatched(self) -> bool:
        return self.batch_size is None

    def run(self, source: Source | Stream, *, on_thread: bool) -> Schemas:
        """`on_thread` lets the timeout end a wait for a read that is stuck."""
        self._deadline = time.monotonic() + (self.timeout or math.inf)
        if isinstance(source, Stream):
            search = functools.partial(
                self._search, source.peek(SEARCH_LIMIT, self.batch_size or 1), None
            )
        else:
            self.gives_columns = source.can_gather
            if not self.transforms:
                source.check_plain(self.x64)
            search = functools.partial(self._search, self._candidates(source), source)
        return self._wait_for(search, self.timeout) if self.timeout and on_thread else search()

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
                f"the first record did not come within timeout={timeout:g} s. Check the "
                "source, or raise timeout."
            )
        return result.result()

    def _candidates(self, source: Source) -> Iterator[tuple[int, Any]]:
        """Records from the start, and then spread over a source too large to search."""
        if not self.transforms and (blank := source.blank()) is not None:
            yield 0, blank
        read, count = (
            source.read_copies if self.transforms else source.read_each,
            source.num_records,
        )
        for index in range(min(count or SEARCH_LIMIT, SEARCH_LIMIT)):
            yield index, next(read([index]))
        for index in range(SEARCH_LIMIT, count or 0, max(1, (count or 0) // SEARCH_LIMIT)):
            yield index, next(read([index]))

    def _search(self, records: Iterator[tuple[int, Any]], source: Source | None) -> Schemas:
        reading = Reading(self.cache, Run(Access(in_order=True)))
        # Each notice comes again when the record is read for a batch.
        with jax_on_cpu(), notices.collected(), reading.of(0):
            schemas = self._first_good(records, source)
            if source is not None and not self.transforms.collate:
                for name, indices in source.parts():
                    self._check_part(name, indices, source, schemas.stacked)
            return schemas

    def _check_part(self, name: str, indices: range, source: Source, schema: Schema) -> None:
        """Raises if the first record of it that loads has another form."""
        gathers = source.can_gather and not self.transforms.by_record and not self.prebatched
        for index in indices[:_FAILURES]:
            try:
                record = next(source.read_copies([index]))
                if record is not FILTERED and type(record) is not Raised:
                    record = self.transforms.apply(record, index, self.seed, (0, index))
                batch = source.gather(np.array([index]), new_array) if gathers else None
            except Exception:
                continue  # Its own step reports it.
            try:
                if gathers:
                    schema.conform(batch, 1)
                elif record is FILTERED or type(record) is Raised:
                    continue
                elif self.prebatched:
                    schema.conform(record, None)
                else:
                    schema.stack([record])
                return
            except MismatchError as error:
                finding = Failure.of_record(error, index, source).message
                raise ValueError(
                    f"{name} differs in form from the first. Give the parts one form with "
                    f"hl.mapped. In {finding}"
                ) from None

    def _first_good(self, records: Iterator[tuple[int, Any]], source: Source | None) -> Schemas:
        first_failure, tried, failed = None, 0, 0
        for tried, (index, record) in enumerate(records, 1):  # noqa: B007
            try:
                if type(record) is Raised:
                    raise record.error
                if record is not FILTERED:
                    self.digest = _digest(record)
                    record = self.transforms.apply(record, index, self.seed, (0, index))
                if record is not FILTERED:
                    return self._learn(record, index, source)
            except KeyboardInterrupt:
                raise
            except BaseException as error:
                if isinstance(error, MismatchError):
                    raise Failure.of_record(error, index, source).to_error() from None
                first_failure = first_failure or Failure.of_record(error, index, source)
                failed += 1
            if (failed >= _FAILURES and not self.skip) or time.monotonic() > self._deadline:
                break
        raise _none_found(tried, first_failure)

    def _learn(self, record: Any, index: int, source: Source | None) -> Schemas:
        listed = None if source is None or self.transforms.record else source.listed()
        return learn_schemas(record, index, self.transforms, self.batch_size, self.x64, listed)


def _digest(record: Any) -> str:
    digest = hashlib.sha256()
    with contextlib.suppress(ValueError):  # Keys that cannot be sorted.
        for leaf in jax.tree.leaves(record):
            if isinstance(leaf, np.ndarray | np.generic) and not leaf.dtype.hasobject:
                digest.update(np.asarray(leaf).flat[:_DIGESTED].tobytes())
            elif isinstance(leaf, str | bytes):
                digest.update(ascii(leaf[:_DIGESTED]).encode())
            elif isinstance(leaf, int | float) or hasattr(leaf, "detach"):
                digest.update(ascii(leaf).encode())
    return digest.hexdigest()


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
