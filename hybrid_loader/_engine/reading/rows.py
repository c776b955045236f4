"""Turning records into the padded rows of a task, and finding the one that fails."""

import bisect
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.copies import copy_record
from hybrid_loader._core.errors import (
    FILTERED,
    Failure,
    MismatchError,
    Raised,
    ShapeError,
    pass_on_interrupt,
)
from hybrid_loader._core.requests import Purpose
from hybrid_loader._engine.reading.plan import ReadPlan
from hybrid_loader._engine.reading.task import Indices, Part, Task
from hybrid_loader._schema.loose import NEEDS_ONE_FORM, Loose, loosen
from hybrid_loader._schema.values import leaf_name, refuse_masked
from hybrid_loader._sources.arrays import rows_at_once
from hybrid_loader._sources.old import Source

_RECORDS_AT_ONCE = 256
"""Bounds the memory of records that are loaded but not yet stacked."""
_MAP_NEEDS_ALL = (
    "it was filtered out, but loader.map gives one result for every record. Use "
    "loader.reduce, which has a mask."
)

_CONTAINERS = frozenset({dict, list})

_Built = list[np.ndarray] | Loose
_Build = Callable[[Any], _Built]


class _CollateError(MismatchError):
    """The batch as a whole is wrong, so there is no record to search for."""


class RowWriter:
    """Fills the rows of one task, part by part, up to the first failure that is not skipped.

    Inside, a slot is counted from the task's first.
    """

    def __init__(
        self,
        plan: ReadPlan,
        task: Task,
        indices: Indices,
        out: list[np.ndarray],
        source: Source | None,
    ) -> None:
        self._plan, self._task, self._indices, self._source = plan, task, indices, source
        *self._leaves, self._mask = out
        self._part = Part(task.first, task.first)
        self._written = 0
        self.slots = np.flatnonzero(indices.mask)
        """The slots that are to get a record."""

    @property
    def failed(self) -> bool:
        return self._part.failure is not None

    def part_ends(self, by_batch: bool) -> Iterator[int]:
        """The slots at which to end parts: between batches, or at the task's end."""
        task, width = self._task, self._plan.slots_per_step
        size = width if by_batch else -(-_RECORDS_AT_ONCE // width) * width
        while not self.failed and self._part.first < task.last:
            yield min((self._part.first // size + 1) * size, task.last)

    def add_columns(self, source: Source, last: int) -> None:
        """Fills the slots up to `last` with one bulk read."""
        plan, stacked = self._plan, self._plan.schemas.stacked
        start, stop = self._part.first - self._task.first, last - self._task.first

        def build(slots: np.ndarray) -> list[np.ndarray]:
            def empty(number: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
                rows = None if plan.transforms.batch else self._leaves[number][start:stop]
                fits = rows is not None and (rows.shape, rows.dtype) == (shape, dtype)
                return rows if fits else plan.buffers.empty(shape, dtype)  # type: ignore[return-value]

            batch = source.gather(self._indices.records[slots], empty)
            return self._map_batch(stacked.conform(batch, len(slots)))

        slots = self.slots[slice(*self.slots.searchsorted([start, stop]))]
        self._part.records_read += len(slots)
        if len(slots) < stop - start and source.in_memory and not plan.transforms:
            # To gather the masked rows too is cheaper than to move the others apart.
            try:
                self._write(np.arange(start, stop), build(np.arange(start, stop)))
                self._mask[start:stop], self._written = self._indices.mask[start:stop], len(slots)
                return
            except MismatchError:
                pass
        self._place(slots, slots, build)

    def add_records(self, records: Iterator[Any], last: int) -> None:
        """Fills the slots up to `last` from one record for each of `slots`, or fewer."""
        plan, task, slots = self._plan, self._task, self._slot_list
        first = bisect.bisect_left(slots, self._part.first - task.first)
        stop = bisect.bisect_left(slots, last - task.first)
        while first < stop and not self.failed and task.first + slots[first] < task.last:
            end = min(stop, first + self._records_at_once)
            if plan.transforms.collate:
                width = plan.slots_per_step
                next_step = ((task.first + slots[first]) // width + 1) * width
                end = bisect.bisect_left(slots, next_step - task.first)
            kept, loaded = self._load(slots[first:end], records)
            if task.first + slots[end - 1] < task.last or not plan.transforms.collate:
                self._place(kept, loaded, self._build)
            first = end

    def end_at(self, slot: int) -> None:
        """Marks the end of a stream, and masks every row from there on."""
        self._part.end = slot
        self._mask[max(0, slot - self._task.first) * self._plan.rows_per_slot :] = False
        self._written = 0

    def fail(self, slot: int, index: int, error: BaseException) -> None:
        """Ends the task at this slot, unless an earlier one has failed."""
        if not self.failed or slot < self._part.last:
            self._part.last, self._part.failure = slot, self._failure(index, error)

    def finish(self, last: int, count_text: bool) -> Part:
        """Pads the rows up to `last` that got no record, and starts the next part."""
        part, plan, task = self._part, self._plan, self._task
        if not part.failure:
            part.last = max(part.first, min(last, task.last))
            self._part = Part(part.last, part.last)
        rows = slice(
            *((slot - task.first) * plan.rows_per_slot for slot in (part.first, part.last))
        )
        if self._written != rows.stop - rows.start or part.last != last:
            for leaf, value in zip(self._leaves, plan.pad_values, strict=True):
                leaf[rows][~self._mask[rows]] = value
        self._written = 0
        for leaf in self._leaves if count_text else ():
            if leaf.dtype.hasobject:
                part.text_bytes += sum(map(operator.length_hint, leaf[rows].ravel().tolist()))
        return part

    @functools.cached_property
    def _slot_list(self) -> list[int]:
        return self.slots.tolist()

    @functools.cached_property
    def _index_list(self) -> list[int]:
        return self._indices.records.tolist()

    @functools.cached_property
    def _records_at_once(self) -> int:
        schemas = self._plan.schemas
        return 1 if schemas.rows else min(_RECORDS_AT_ONCE, rows_at_once(schemas.stacked.row_bytes))

    def _load(self, slots: list[int], records: Iterator[Any]) -> tuple[list[int], list[Any]]:
        """The slots that get a record, and those records after their transforms."""
        task, transforms, seed = self._task, self._plan.transforms, self._task.series.seed
        apply = transforms.apply if transforms.record else None
        indices, counters = self._index_list if apply else [], self._indices.counters
        needs_all = task.series.purpose is Purpose.MAP
        if not apply and self._source is not None and self._source.in_memory:
            taken = list(itertools.islice(records, len(slots)))  # Too quick to need stopping.
            if not self._source.filters and Raised not in set(map(type, taken)):
                self._part.records_read += len(slots)
                return slots, taken
            records = iter(taken)
        kept, loaded, count, offset = [], [], 0, task.first
        for count, (slot, record) in enumerate(zip(slots, records, strict=False), 1):  # noqa: B007
            if apply and record is not FILTERED and type(record) is not Raised:
                try:
                    counter = () if counters is None else counters[slot].tolist()
                    record = apply(record, indices[slot], seed, counter)
                except BaseException as error:
                    record = Raised(error)
            if record is FILTERED and needs_all:
                record = Raised(MismatchError(_MAP_NEEDS_ALL))
            if type(record) is Raised:
                self._blame(slot, record.error)
                if self.failed:
                    break
            elif record is not FILTERED:
                kept.append(slot)
                loaded.append(record)
            if offset + slot + 1 >= task.last:
                break
        self._part.records_read += count
        return kept, loaded

    def _build(self, records: Sequence[Any]) -> _Built:
        plan, schemas = self._plan, self._plan.schemas
        if plan.transforms.collate:
            return self._collate(plan.transforms.collate, records)
        if schemas.rows is None:
            return self._map_batch(schemas.stacked.stack(records))
        leaves = schemas.stacked.conform(records[0], None)
        if len(leaves[0]) > schemas.rows:
            raise MismatchError(
                f"it has {len(leaves[0])} rows, but the first batch has {schemas.rows}. With "
                "batch_size=None, no batch may be longer than the first."
            )
        rows = plan.rows[plan.rows < len(leaves[0])]
        return self._map_batch([leaf[rows] for leaf in leaves]) if len(rows) else []

    def _collate(self, collate: Callable[[list[Any]], Any], records: Any) -> _Built:
        if self._source is not None and self._source.may_mask:  # `np.stack` would drop the mask.
            for path, value in jax.tree.leaves_with_path(list(records)):
                refuse_masked(value, leaf_name(path[1:]))
        # It may get these records again, and with "skip" that result is used.
        if self._plan.skip:
            copies = [copy_record(record) for record in records]
        else:
            copies = [x.copy() if type(x) in _CONTAINERS else x for x in records]
        batch = self._plan.transforms.map_batch(collate(copies))
        schemas = self._plan.schemas
        if schemas.formless:
            return loosen(batch, None, schemas.x64)
        try:
            return schemas.batch.conform(batch, len(records))
        except Exception as error:
            if self._task.series.loose:
                return loosen(batch, schemas.batch, schemas.x64)
            if not isinstance(error, ShapeError):
                raise
            raise _CollateError(
                f"collate gave another form to the batch that starts with it: {error.finding} "
                f"when collated alone. {NEEDS_ONE_FORM}"
            ) from None

    def _map_batch(self, leaves: list[np.ndarray]) -> list[np.ndarray]:
        schemas, transforms = self._plan.schemas, self._plan.transforms
        if not transforms.batch:
            return leaves
        batch = transforms.map_batch(schemas.stacked.treedef.unflatten(leaves))
        return schemas.batch.conform(batch, len(leaves[0]))

    def _place(self, slots: Any, items: Any, build: _Build) -> None:
        """Writes `build(items)` into the slots, less the items that make it raise."""
        if self.failed:
            # `collate` must not see half of the step that failed.
            unit = self._plan.slots_per_step if self._plan.transforms.collate else 1
            count = bisect.bisect_left(slots, self._part.last // unit * unit - self._task.first)
            slots, items = slots[:count], items[:count]
        if not len(slots):
            return
        try:
            return self._write(slots, build(items))
        except BaseException as error:
            pass_on_interrupt(error)
            whole = error
        good = np.ones(len(slots), bool)
        culprits = () if isinstance(whole, _CollateError) else _culprits(items, build, 0, whole)
        for position, cause in culprits:
            good[position] = False
            self._blame(int(slots[position]), cause)
            if self.failed and self._part.last <= self._task.first + slots[position]:
                break
        if good.all():
            first = int(slots[0])
            self.fail(self._task.first + first, int(self._indices.records[first]), whole)
        positions = np.flatnonzero(good)
        rest = items[positions] if isinstance(items, np.ndarray) else [items[i] for i in positions]
        self._place(np.asarray(slots)[good], rest, build)

    def _write(self, slots: Any, leaves: _Built) -> None:
        if isinstance(leaves, Loose):
            step = (self._task.first + int(slots[0])) // self._plan.slots_per_step
            together = slots[-1] - slots[0] == len(slots) - 1
            self._mask[slice(slots[0], slots[-1] + 1) if together else slots] = True
            self._part.loose[step] = leaves.batch
            self._part.text_bytes += leaves.nbytes
            self._written += len(slots)
            return
        if not leaves:
            return
        count, first = len(leaves[0]), slots[0] * self._plan.rows_per_slot
        together = self._plan.schemas.rows is not None or slots[-1] - slots[0] == count - 1
        rows = slice(first, first + count) if together else slots
        for target, leaf in zip(self._leaves, leaves, strict=True):
            target[rows] = leaf  # Nothing to do, if it was gathered there.
        self._mask[rows] = True
        self._written += count

    def _blame(self, slot: int, error: BaseException) -> None:
        index, task = int(self._indices.records[slot]), self._task
        skippable = task.series.purpose is not Purpose.MAP and not isinstance(error, MismatchError)
        if self._plan.skip and skippable:
            self._part.skipped.append((task.first + slot, self._failure(index, error)))
        else:
            self.fail(task.first + slot, index, error)

    def _failure(self, index: int, error: BaseException) -> Failure:
        pass_on_interrupt(error)
        return Failure.of_record(error, index, self._source)


def _culprits(
    items: Any, build: _Build, offset: int, error: BaseException
) -> Iterator[tuple[int, BaseException]]:
    """Bisects items that raise together, for those that raise alone, in order."""
    if len(items) == 1:
        yield offset, error
        return
    middle = len(items) // 2
    for start, half in (0, items[:middle]), (middle, items[middle:]):
        try:
            build(half)
            continue
        except _CollateError:
            continue
        except BaseException as raised:
            pass_on_interrupt(raised)
            error = raised
        yield from _culprits(half, build, offset + start, error)
