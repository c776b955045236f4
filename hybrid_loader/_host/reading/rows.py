"""Turning records into the padded rows of a part, and finding the one that fails."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from hybrid_loader._host.errors import Failure, MismatchError, Raised
from hybrid_loader._host.prefetch.buffers import Buffers, rows_at_once
from hybrid_loader._host.reading.indices import Wanted
from hybrid_loader._host.reading.plan import ReadPlan
from hybrid_loader._host.reading.task import Part, Room, Task
from hybrid_loader._host.reading.transforms import FILTERED, own_copy
from hybrid_loader._order.base import Purpose

_RECORDS_AT_ONCE = 256
"""Bounds the memory of records that are loaded but not yet stacked."""

Gather = Callable[[np.ndarray, Buffers, Room | None], Any]


class PartBuilder:
    """Builds the part of one task. It stops at the first failure that is not skipped."""

    def __init__(self, plan: ReadPlan, task: Task, file_of: Callable[[int], str | None]) -> None:
        self._plan = plan
        self._task = task
        self._file_of = file_of
        self._size = (task.last - task.first) * plan.rows_per_slot
        self._mask = np.zeros(self._size, bool)
        self.part = Part(mask=self._mask)

    def add_columns(self, wanted: Wanted, gather: Gather) -> None:
        """Fills the slots with bulk reads: one, unless a `BatchMap` comes after."""
        stacked, buffers = self._plan.form.stacked, self._plan.buffers

        def build(indices: np.ndarray) -> list[np.ndarray]:
            final = len(indices) == self._size and not self._plan.transforms.batch
            batch = gather(indices, buffers, self._task.into if final else None)
            return self._finish(stacked.conform(batch, len(indices)))

        size = rows_at_once(stacked.row_bytes) if self._plan.transforms.batch else self._size
        for start in range(0, len(wanted.slots), size):
            slots, indices, _ = wanted.cut(slice(start, start + size))
            self.part.records_read += len(slots)
            self._place(slots, indices, indices, build)
            if self.part.failure:
                return

    def add_records(self, wanted: Wanted, read: Callable[[list[int]], Iterable[Any]]) -> None:
        """Fills the slots record by record. `read` may end early, as a stream does."""
        for group in self._groups(wanted):
            kept, records = self._load(group, read(group.indices.tolist()))
            self._place(group.slots[kept], group.indices[kept], records, self._build)
            if self.part.failure:
                return

    def end_at(self, slot: int) -> None:
        """Marks the end of a stream, and masks every row from there on."""
        self.part.end = slot
        self._mask[(slot - self._task.first) * self._plan.rows_per_slot :] = False

    def finish(self) -> Part:
        """Pads the rows that got no record."""
        part = self.part
        if not part.leaves:
            part.leaves = self._plan.padding(self._size)
        elif not self._mask.all():
            self._plan.pad(part.leaves, self._mask)
        return part

    def _groups(self, wanted: Wanted) -> Iterator[Wanted]:
        plan, count = self._plan, len(wanted.slots)
        if plan.transforms.collate or plan.form.rows is not None:
            steps = wanted.slots // plan.slots_per_step
            starts = np.unique(steps, return_index=True)[1].tolist()
        else:
            size = min(_RECORDS_AT_ONCE, rows_at_once(plan.form.stacked.row_bytes))
            starts = list(range(0, count, size))
        for start, stop in zip(starts, [*starts[1:], count], strict=False):
            yield wanted.cut(slice(start, stop))

    def _load(self, group: Wanted, loaded: Iterable[Any]) -> tuple[list[int], list[Any]]:
        """The positions in `group` that yield a record, and those records."""
        transforms, seed = self._plan.transforms, self._task.seed
        indices = group.indices.tolist()
        counters = list(zip(*(x.tolist() for x in group.counters), strict=True))
        kept, records, position = [], [], -1
        apply = transforms.apply if transforms.record else None
        needs_all = self._task.purpose is Purpose.MAP
        for position, record in enumerate(loaded):
            if apply and record is not FILTERED and type(record) is not Raised:
                try:
                    record = apply(record, indices[position], seed, counters[position])
                except BaseException as error:
                    record = Raised(error)
            if needs_all and record is FILTERED:
                record = Raised(MismatchError(_MAP_NEEDS_ALL))
            if type(record) is Raised:
                self._blame(group.slots[position], indices[position], record.error)
                if self.part.failure:
                    break
            elif record is not FILTERED:
                kept.append(position)
                records.append(record)
        self.part.records_read += position + 1
        return kept, records

    def _build(self, records: Sequence[Any]) -> list[np.ndarray]:
        form, collate = self._plan.form, self._plan.transforms.collate
        if collate:
            # It may get these records again, and with "skip" that result is used.
            copies = [own_copy(record, self._plan.skip) for record in records]
            batch = self._plan.transforms.map_batch(collate(copies))
            return form.schema.conform(batch, len(records))
        if form.rows is None:
            return self._finish(form.stacked.stack(records))
        leaves = form.stacked.conform(records[0], None)
        if len(leaves[0]) > form.rows:
            raise MismatchError(
                f"it has {len(leaves[0])} rows, but the first batch has {form.rows}. With "
                "batch_size=None, no batch may be longer than the first."
            )
        rows = self._plan.rows[self._plan.rows < len(leaves[0])]
        return self._finish([leaf[rows] for leaf in leaves]) if len(rows) else []

    def _finish(self, leaves: list[np.ndarray]) -> list[np.ndarray]:
        form, transforms = self._plan.form, self._plan.transforms
        if not transforms.batch:
            return leaves
        batch = transforms.map_batch(form.stacked.treedef.unflatten(leaves))
        return form.schema.conform(batch, len(leaves[0]))

    def _place(
        self,
        slots: np.ndarray,
        indices: np.ndarray,
        items: Any,
        build: Callable[[Any], list[np.ndarray]],
    ) -> None:
        """Writes `build(items)` into the slots, less the items that make it raise."""
        if self.part.failure:
            # The step that failed is lost, and `collate` must not see half of it.
            per_step = self._plan.slots_per_step
            count = np.searchsorted(slots, self.part.failure[0] // per_step * per_step)
            slots, indices, items = slots[:count], indices[:count], items[:count]
        if not len(slots):
            return
        try:
            return self._write(slots, build(items))
        except BaseException as error:
            _pass_on_interrupt(error)
            whole = error
        good = np.ones(len(slots), bool)
        for position, cause in _culprits(items, build, 0, whole):
            good[position] = False
            self._blame(slots[position], indices[position], cause)
            if self.part.failure and self.part.failure[0] <= slots[position]:
                break
        if good.all():
            self.fail(slots[0], indices[0], whole)
        positions = np.flatnonzero(good)
        rest = items[positions] if isinstance(items, np.ndarray) else [items[i] for i in positions]
        self._place(slots[good], indices[good], rest, build)

    def _write(self, slots: np.ndarray, leaves: list[np.ndarray]) -> None:
        if not leaves:
            return
        plan, count = self._plan, len(leaves[0])
        first = (slots[0] - self._task.first) * plan.rows_per_slot
        together = plan.form.rows is not None or slots[-1] - slots[0] == count - 1
        rows = slice(first, first + count) if together else slots - self._task.first
        self._mask[rows] = True
        # What a user's function returns may be an array that it keeps.
        if count == self._size and not (plan.transforms.collate or plan.transforms.batch):
            self.part.leaves = [np.ascontiguousarray(leaf) for leaf in leaves]
            return
        if not self.part.leaves:
            self.part.leaves = [
                plan.buffers.empty((self._size, *x.shape[1:]), x.dtype) for x in leaves
            ]
        for target, leaf in zip(self.part.leaves, leaves, strict=True):
            target[rows] = leaf

    def _blame(self, slot: int, index: int, error: BaseException) -> None:
        skippable = self._task.purpose is not Purpose.MAP and not isinstance(error, MismatchError)
        if self._plan.skip and skippable:
            self.part.skipped.append((int(slot), self._failure(index, error)))
        else:
            self.fail(slot, index, error)

    def fail(self, slot: int, index: int, error: BaseException) -> None:
        """Ends the part at this slot, unless an earlier one has failed."""
        if not self.part.failure or slot < self.part.failure[0]:
            self.part.failure = int(slot), self._failure(index, error)

    def _failure(self, index: int, error: BaseException) -> Failure:
        _pass_on_interrupt(error)
        return Failure.of_record(error, int(index), self._file_of(int(index)))


_MAP_NEEDS_ALL = (
    "it was filtered out, but loader.map gives one result for every record. Use "
    "loader.reduce, which has a mask."
)


def _culprits(
    items: Any, build: Callable[[Any], Any], offset: int, error: BaseException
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
        except BaseException as raised:
            _pass_on_interrupt(raised)
            error = raised
        yield from _culprits(half, build, offset + start, error)


def _pass_on_interrupt(error: BaseException) -> None:
    """With `num_threads=0`, Ctrl-C lands inside a read, and is no fault of the record."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    if isinstance(error, KeyboardInterrupt) and on_main_thread:
        raise error
