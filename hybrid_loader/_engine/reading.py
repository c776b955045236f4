"""Running one task: reading its records, transforming them and building the batches."""

import collections
import functools
import math
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hybrid_loader._core import notices
from hybrid_loader._core.errors import FILTERED, Raised, pass_on_interrupt
from hybrid_loader._core.failures import Failure
from hybrid_loader._engine import batching, columns
from hybrid_loader._engine.bad_records import BadRecords, Build
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.results import Result, spread
from hybrid_loader._engine.stats import Cost
from hybrid_loader._engine.tasks import Assignment, Job, Stop, StoppedError
from hybrid_loader._sources.chunked import fetch_ahead
from hybrid_loader._sources.reading import read_records
from hybrid_loader._sources.source import Source
from hybrid_loader._streams.flat_records import FlatRecords
from hybrid_loader._transforms.host import jax_on_cpu

_RECORDS_AT_ONCE = 256
_BYTES_AT_ONCE = 2**23
"""The most bytes of records to read before turning them into batches."""
_CALLER_SECONDS = 0.002
"""With no threads, how long the caller keeps reading. Stopping after each batch is slower.

For small batches, it would double the time.
"""
_LOOSE_SECONDS = 0.01
"""How long a finished batch may be held back while later ones are collated."""
_TEXT_LIMIT = 2**24
"""A task stops once it has read this many bytes of text. Its other steps are planned again."""
_NOT_RECORDS = frozenset({Raised, type(FILTERED)})


class TaskReading:
    """The progress of one task. A `number` is a record's place within the task, from 0.

    The generator methods yield after each result that they add to the job.
    """

    def __init__(
        self, job: Job, assignment: Assignment, source: Source | None, plan: ReadPlan
    ) -> None:
        self._job, self._assignment, self._source, self._plan = job, assignment, source, plan
        self._task, self._positions = assignment.task, assignment.positions
        edges = np.arange(self._task.steps.start, self._task.steps.stop + 1) * plan.width
        self._firsts = self._positions.searchsorted(edges).data
        """The number of each step's first record."""
        self._chunks = plan.chunks.context(self._task.series)
        self._bad = BadRecords(assignment, source, plan)
        build = batching.loose_batch if self._task.series.loose else batching.from_records
        self._batch = functools.partial(build, plan)
        self._records_read = self._text_bytes = 0
        self._clock = 0.0, 0.0
        self._notices: set[str] = set()

    def run(self) -> None:
        """Reads the whole task. The job is finished even if an error occurs."""
        self._run(self._read_all(), seconds=math.inf)

    def stepwise(self) -> Callable[[], None]:
        """Returns a function that reads a little more of the task each time that it is called."""
        return functools.partial(self._run, self._read_all(), seconds=_CALLER_SECONDS)

    def _run(self, pauses: Iterator[None], seconds: float) -> None:
        self._clock = time.perf_counter(), time.thread_time()
        deadline = self._clock[0] + seconds
        try:
            with notices.collected() as self._notices, jax_on_cpu(), self._plan.buffers.serving():
                self._notices.update(self._assignment.notices)
                for _ in pauses:
                    if self._clock[0] >= deadline:
                        return
            self._job.finish(self._assignment.stop)
        except StoppedError as stopped:
            self._job.finish(stopped.stop)
        except BaseException as error:
            pass_on_interrupt(error)
            self._job.finish(Stop(Failure.of_loader(error)))

    def _read_all(self) -> Iterator[None]:
        plan, task, elements = self._plan, self._task, self._assignment.elements
        if self._source is not None and self._assignment.chunks_ahead:
            fetch_ahead(self._source, self._assignment.chunks_ahead, plan.chunks.cache)
        if elements is not None:
            yield from self._read_elements(elements)
        elif plan.reads_columns:
            most = self._steps_within(_BYTES_AT_ONCE) if plan.transforms else task.result_steps
            for steps in _groups(task.steps, min(most, task.result_steps)):
                yield from self._read_columns(steps)
        elif task.series.loose:
            yield from self._read_loose(task.steps)
        else:
            yield from self._read_records(task.steps)

    def _read_elements(self, elements: Iterable[Iterable[Any]]) -> Iterator[None]:
        """Makes a batch from each step's elements of a stream."""
        for step, records in enumerate(elements, self._task.steps.start):
            numbers = self._numbers(steps := range(step, step + 1))
            self._check_cancel()
            if type(records) is FlatRecords:
                self._records_read += len(records)
                self._build(steps, numbers[: len(records)], records, self._batch)
            else:
                loaded = self._transform(numbers, records := iter(records))
                # Drain the batch even after a bad record. If it turns out to be a short last batch
                # that is dropped, the error does not matter.
                collections.deque(records, maxlen=0)
                self._build(steps, *loaded, self._batch)
            yield

    def _read_columns(self, steps: range) -> Iterator[None]:
        """Reads all these steps in one call. If that fails, reads them record by record."""
        assert self._source is not None
        plan, numbers, count = self._plan, self._numbers(steps), len(steps) * self._plan.width
        own = slice(numbers.start, numbers.stop)
        indices, positions, mask = self._assignment.indices[own], self._positions[own], None
        if 0 < len(numbers) < count and self._task.shares == 1 and not plan.transforms:
            places = positions - steps.start * plan.width
            indices, mask = columns.with_neighbours(indices, places, count)
        self._check_cancel()
        with self._chunks.of(len(indices)):
            leaves = columns.read_leaves(self._source, indices, plan.schemas.stacked)
        if leaves is None:
            yield from self._read_records(steps)
            return

        self._records_read += len(numbers)
        if plan.transforms:
            yield from self._map_batches(steps, leaves)
            return
        if mask is None:
            self._add_records(steps, [*leaves, positions])
        else:
            plan.pad(leaves, ~mask)
            shape = len(steps), plan.width
            self._add(steps, [x.reshape(shape + x.shape[1:]) for x in (*leaves, mask)])
        yield

    def _map_batches(self, steps: range, leaves: list[np.ndarray]) -> Iterator[None]:
        """Runs the `BatchMap`s on these leaves, on the rows of one step at a time."""

        def build(rows: Sequence[int]) -> list[np.ndarray]:
            return batching.map_batch(self._plan, [leaf[rows] for leaf in leaves])

        first = self._numbers(steps).start
        for step in _groups(steps, 1):
            self._check_cancel()
            numbers = self._numbers(step)
            self._build(step, numbers, [number - first for number in numbers], build)
            yield

    def _read_records(self, steps: range) -> Iterator[None]:
        most = 1 if self._plan.whole_batches else self._steps_at_once()
        for group in _groups(steps, most):
            numbers = self._numbers(group)
            with self._chunks.of(len(numbers)):
                loaded = self._transform(numbers, self._records(numbers))
            self._build(group, *loaded, self._batch)
            yield

    def _read_loose(self, steps: range) -> Iterator[None]:
        """Collates each step by itself, but may add several steps as one result."""
        while group := steps[: self._task.result_steps]:
            batches, nbytes = [], 0
            firsts = self._firsts[group.start - self._task.steps.start :]
            with self._chunks.of(firsts[len(group)] - firsts[0]):
                for step, numbers in zip(group, map(range, firsts, firsts[1:]), strict=False):
                    batch, size = self._loose_step(step, numbers)
                    if self._bad.stop:
                        break
                    batches.append(batch)
                    nbytes += size
                    if time.perf_counter() - self._clock[0] > _LOOSE_SECONDS:
                        break
            if batches:
                self._add(group[: len(batches)], (), batches, nbytes)
            self._bad.raise_if_stopped()
            steps = steps[len(batches) :]
            yield

    def _loose_step(self, step: int, numbers: range) -> tuple[Any, int]:
        """One step's batch, or None if it has no records, and the batch's size in bytes."""
        kept, records = self._transform(numbers, self._records(numbers))
        _, _, built = self._bad.build_without(range(step, step + 1), kept, records, self._batch)
        return built or (None, 0)

    def _records(self, numbers: range) -> Iterator[Any]:
        assert self._source is not None
        self._check_cancel()
        if not numbers:
            return iter(())
        indices = self._assignment.indices[numbers.start : numbers.stop]
        return read_records(self._source, indices, copy=bool(self._plan.transforms))

    def _transform(self, numbers: range, records: Iterable[Any]) -> tuple[Sequence[int], list[Any]]:
        """Runs the record transforms. Returns the remaining records' numbers and values."""
        job, transforms, seed = self._job, self._plan.transforms, self._task.series.seed
        apply = transforms.apply if transforms.record else None
        if not apply and (self._plan.is_in_memory or self._source is None):
            # No slow work follows, so there is no need to check for a cancel.
            records = list(records)
            if _NOT_RECORDS.isdisjoint(map(type, records)):
                self._records_read += len(records)
                return numbers[: len(records)], records

        own, given = slice(numbers.start, numbers.stop), self._assignment
        indices = given.indices[own].tolist()
        counters = [()] * len(numbers) if given.counters is None else given.counters[own].tolist()
        loaded, dropped = [], set()
        for record, number, index, counter in zip(
            records, numbers, indices, counters, strict=False
        ):
            if apply and type(record) not in _NOT_RECORDS:
                try:
                    record = apply(record, index, seed, counter)
                except BaseException as error:
                    record = Raised(error)
            if type(record) not in _NOT_RECORDS:
                loaded.append(record)
            else:
                self._bad.drop(record, number, numbers[0])
                if self._bad.stop:
                    break
                dropped.add(number)
            if job.cancelled:
                raise StoppedError
        read = numbers[: len(loaded) + len(dropped)]
        self._records_read += len(read)
        return [x for x in read if x not in dropped] if dropped else read, loaded

    def _build(
        self, steps: range, numbers: Sequence[int], items: Sequence[Any], build: Build
    ) -> None:
        """Adds `build(items)` to the job as a result, and stops the task if a record failed."""
        steps, numbers, built = self._bad.build_without(steps, numbers, items, build)
        if steps:
            self._add_built(steps, numbers, built)
        self._bad.raise_if_stopped()

    def _add_built(self, steps: range, numbers: Sequence[int], built: Any) -> None:
        plan = self._plan
        if self._task.series.loose:
            batch, nbytes = built or (None, 0)
            return self._add(steps, (), [batch], nbytes)
        if plan.schemas.rows:
            repeats = plan.repeats_rows(self._task.series)
            return self._add(steps, batching.padded_element(plan, built, repeats))
        which = slice(numbers.start, numbers.stop) if isinstance(numbers, range) else numbers
        positions = self._positions[which]
        if plan.transforms.collate or plan.transforms.batch:
            rows = positions - steps.start * plan.width
            self._add(steps, batching.padded(plan, built, rows))
        else:
            leaves = built or [x[:0, 0] for x in plan.empty(0)[:-1]]
            self._add_records(steps, [*leaves, positions])

    def _add_records(self, steps: range, arrays: list[np.ndarray]) -> None:
        """Adds a result. `arrays` holds the leaves of some records, followed by their positions."""
        if self._task.shares == 1:
            arrays = spread(self._plan, [arrays], steps)
        self._add(steps, arrays)

    def _add(
        self,
        steps: range,
        arrays: Sequence[np.ndarray],
        loose: Sequence[Any] = (),
        text_bytes: int = 0,
    ) -> None:
        for array in arrays:
            if array.dtype.hasobject:
                text_bytes += sum(map(operator.length_hint, array.ravel().tolist()))
        skipped = self._bad.take_skipped(steps)
        result = Result(steps, arrays, loose, skipped, frozenset(self._notices), text_bytes)
        before, self._clock = self._clock, (time.perf_counter(), time.thread_time())
        cost = Cost(self._records_read, self._clock[0] - before[0], self._clock[1] - before[1])
        self._records_read = 0
        self._job.add(result, cost)

        self._text_bytes += text_bytes
        # Elements cannot be put back into a stream, so a stream's task never stops early.
        if self._text_bytes > _TEXT_LIMIT and self._source is not None and not self._bad.stop:
            raise StoppedError

    def _check_cancel(self) -> None:
        if self._job.cancelled:
            raise StoppedError

    def _numbers(self, steps: range) -> range:
        """The numbers of the records in these steps."""
        start = self._task.steps.start
        return range(self._firsts[steps.start - start], self._firsts[steps.stop - start])

    def _steps_at_once(self) -> int:
        """How many steps' records to ask the source for in one call."""
        fitting = _RECORDS_AT_ONCE * self._task.shares // self._plan.width
        return min(self._task.result_steps, fitting, self._steps_within(_BYTES_AT_ONCE))

    def _steps_within(self, nbytes: int) -> int:
        return nbytes // (self._plan.schemas.stacked.row_bytes * self._plan.width)


def _groups(steps: range, most: int) -> Iterable[range]:
    size = max(1, most)
    return (steps[start : start + size] for start in range(0, len(steps), size))
