"""Finding the records of a task that fail, and skipping them or stopping the task at them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hybrid_loader._core.errors import FILTERED, MismatchError, pass_on_interrupt
from hybrid_loader._core.failures import Failure, is_skippable
from hybrid_loader._core.requests import Purpose
from hybrid_loader._engine.batching import CollateError
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.tasks import Assignment, Stop, StoppedError
from hybrid_loader._sources.results import CountError
from hybrid_loader._sources.source import Source

Build = Callable[[Sequence[Any]], Any]
"""Makes a batch from some items, each of which stands for one record."""
_MAP_NEEDS_ALL = (
    "it was filtered out, but loader.map gives one result for every record. Use "
    "loader.reduce, which has a mask."
)


class BadRecords:
    """The failures of one task. A `number` is a record's place within the task, from 0."""

    def __init__(self, assignment: Assignment, source: Source | None, plan: ReadPlan) -> None:
        self._assignment, self._source, self._plan = assignment, source, plan
        self._is_map = assignment.task.series.purpose is Purpose.MAP
        self._skipped: list[tuple[int, Failure]] = []
        self.stop: Stop | None = None
        """Set once a record has failed that may not be skipped."""

    def raise_if_stopped(self) -> None:
        if self.stop:
            raise StoppedError(self.stop)

    def take_skipped(self, steps: range) -> list[tuple[int, Failure]]:
        """The step and the failure of each record of these steps that was skipped."""
        skipped, self._skipped = self._skipped, []
        return [entry for entry in skipped if entry[0] in steps]

    def drop(self, placeholder: Any, number: int, first: int) -> None:
        """Handles a `FILTERED` or a `Raised` that stands in for the record `number`.

        `first` is the number of the first record in the same read.
        """
        if placeholder is not FILTERED:
            # If `read` returned the wrong number of records, any of them may belong to another
            # index, so blame the first.
            is_shifted = isinstance(placeholder.error, CountError)
            self._blame(first if is_shifted else number, placeholder.error)
        elif self._is_map:
            self._blame(number, MismatchError(_MAP_NEEDS_ALL))

    def build_without(
        self, steps: range, numbers: Sequence[int], items: Sequence[Any], build: Build
    ) -> tuple[range, Sequence[int], Any]:
        """Runs `build` without the items that make it raise.

        It returns the steps and the numbers that are left, and the batch, which is None if no item
        is left. If the task has to stop, only the steps before the bad record's are left.
        """
        while True:
            if self.stop:
                steps = range(steps.start, self.stop.position // self._plan.width)
                end = self._assignment.positions.searchsorted(steps.stop * self._plan.width)
                numbers = [number for number in numbers if number < end]
                items = items[: len(numbers)]
            try:
                return steps, numbers, build(items) if items else None
            except BaseException as error:
                pass_on_interrupt(error)
                bad = self._blame_culprits(numbers, items, build, error)
            items = [item for number, item in zip(numbers, items, strict=True) if number not in bad]
            numbers = [number for number in numbers if number not in bad]

    def _blame_culprits(
        self, numbers: Sequence[int], items: Sequence[Any], build: Build, error: BaseException
    ) -> set[int]:
        """Blames each record that makes `build` raise on its own, and returns their numbers."""
        bad, stop_before = set(), self.stop
        for place, cause in _culprits(items, build, error):
            bad.add(numbers[place])
            self._blame(numbers[place], cause)
            if self.stop is not stop_before:
                break
        if not bad:  # No record fails on its own, so there is none to skip.
            self._blame(numbers[0], error, may_skip=False)
        return bad

    def _blame(self, number: int, error: BaseException, may_skip: bool = True) -> None:
        """Skips this record if that is allowed, and otherwise stops the task at it."""
        pass_on_interrupt(error)
        position = int(self._assignment.positions[number])
        failure = Failure.of_record(error, int(self._assignment.indices[number]), self._source)
        if may_skip and self._plan.skip and not self._is_map and is_skippable(error):
            self._skipped.append((position // self._plan.width, failure))
        else:
            self.stop = Stop(failure, position)


def _culprits(
    items: Sequence[Any], build: Build, error: BaseException, offset: int = 0
) -> Iterator[tuple[int, BaseException]]:
    """Finds by bisection the items that made `build(items)` raise `error`.

    It yields the place and the error of each item that also raises on its own.
    """
    if isinstance(error, CollateError):
        return
    if len(items) == 1:
        yield offset, error
        return
    middle = len(items) // 2
    for start, half in (0, items[:middle]), (middle, items[middle:]):
        try:
            build(half)
            continue
        except BaseException as raised:
            pass_on_interrupt(raised)
            error = raised
        yield from _culprits(half, build, error, offset + start)
