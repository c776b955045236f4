"""Which records are in which slots."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hybrid_loader._core.errors import Failure
from hybrid_loader._core.requests import Purpose, Series
from hybrid_loader._engine.reading.plan import ReadPlan
from hybrid_loader._engine.reading.task import Indices
from hybrid_loader._order.base import Order, OrderError
from hybrid_loader._order.epochs import order_for
from hybrid_loader._order.words import split_seed

_MOST_SLOTS = 2**16


class _Stretch(NamedTuple):
    series: Series
    steps: range
    indices: Indices


class Locator:
    """Works out the order in stretches, which double for as long as reads go straight on.

    However short a stretch is, it takes some hundred NumPy calls, and each of them hands
    the GIL to the training loop and back. Threads may share this: a stretch never changes.
    """

    def __init__(
        self, order: Order, plan: ReadPlan, epoch_of: Callable[[int], int] | None = None
    ) -> None:
        """`epoch_of` gives the pass of a stream's origin."""
        self._order, self._rows, self._epoch_of = order, plan.slot_rows, epoch_of
        self._counted = plan.transforms.is_random
        self._last: _Stretch | None = None

    def find(self, series: Series, steps: range) -> Indices:
        stretch, width = self._stretch(series, steps), len(self._rows)
        first = (steps.start - stretch.steps.start) * width
        return stretch.indices.cut(first, first + len(steps) * width)

    def find_some(self, series: Series, steps: range) -> tuple[Indices, int, Failure | None]:
        """Like `find`, up to the step that the order fails at. The rest is masked."""
        try:
            return self.find(series, steps), steps.stop, None
        except OrderError as error:
            failure = Failure(str(error), cause=error.__cause__, kind=ValueError)
            good = self._locate(series, range(steps.start, max(steps.start, error.step)))
            padding = (0, len(steps) * len(self._rows) - len(good.mask))
            records, mask = np.pad(good.records, padding), np.pad(good.mask, padding)
            return good._replace(records=records, mask=mask), max(steps.start, error.step), failure

    def _stretch(self, series: Series, steps: range) -> _Stretch:
        last, most = self._last, _MOST_SLOTS // len(self._rows) * self._order.is_cheap
        if last and last.series == series and steps.start >= last.steps.start:
            if steps.stop <= last.steps.stop:
                return last
            if steps.start <= last.steps.stop:
                length = max(len(steps), min(2 * len(last.steps), most))
                steps = range(steps.start, steps.start + length)
        stretch = _Stretch(series, steps, self._locate(series, steps))
        self._last = stretch if len(steps) <= most else None
        return stretch

    def _locate(self, series: Series, steps: range) -> Indices:
        order, rows = order_for(series.purpose, self._order), self._rows
        numbers = np.arange(steps.start, steps.stop, dtype=np.uint32)
        index, mask, counter, share = order.locate(split_seed(series.seed), numbers, rows)
        if series.purpose is Purpose.MAP:
            mask = (numbers < order.end)[:, None]  # Masked rows get copies of the last record.

        def flat(grid: np.ndarray, dtype: type) -> np.ndarray:
            whole: np.ndarray = np.empty((len(steps), len(rows)), dtype)
            whole[...] = grid
            return whole.reshape(-1)

        counters = np.stack([flat(x, np.intp) for x in counter], 1) if self._counted else None
        if counters is not None and self._epoch_of:
            counters[:, 0] = self._epoch_of(series.origin)
        shares = None if share is None else flat(share, float)
        return Indices(flat(index, np.intp), flat(mask, bool), counters, shares)
