"""Filling the masked rows of a shuffled loader with real records.

BatchNorm, mixup and gradients see every row of a batch, so padding would distort the results for
the real rows.
"""

import numpy as np

from hybrid_loader._core.requests import Series
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.results import Result
from hybrid_loader._order.base import Order


class RowRepeats:
    """Fills a short batch by cycling through its rows, and other masked rows with the first record.

    With several processes, the row to repeat may belong to another process. This process then
    "borrows" it: it reads that record like any other, and masks the row afterwards.
    """

    def __init__(self, order: Order, plan: ReadPlan) -> None:
        self._order, self._plan = order, plan
        self._has_all_rows = plan.width == order.batch_size

    def borrowed(self, series: Series, steps: range) -> np.ndarray | np.bool_:
        """For each position in these steps, whether it must be read although it is masked."""
        if self._has_all_rows or not self._applies(series):
            return np.False_
        is_repeat, _, is_own = self._originals(self._order.real_counts(series.seed, steps))
        return (is_repeat & ~is_own).reshape(-1)

    def fill(self, series: Series, result: Result) -> None:
        """Fills the masked rows in place, so it must be called before the result is handed out."""
        if result.loose or not self._applies(series):
            return
        *leaves, mask = result.arrays
        if self._has_all_rows and 0 not in mask.tobytes():  # No row is masked.
            return
        counts, schemas = self._order.real_counts(series.seed, result.steps), self._plan.schemas
        short = np.flatnonzero(~mask.all(1) | (counts < self._order.batch_size))
        is_repeat, originals, is_own = self._originals(counts[short])
        copied = is_repeat & is_own
        steps, rows = np.nonzero(copied)
        hole_steps, hole_rows = np.nonzero(~mask[short] & ~copied)  # These get the first record.
        for number, (leaf, first) in enumerate(zip(leaves, schemas.first_row, strict=True)):
            if number in schemas.rowless:
                leaf[~mask.any(1)] = first
            else:
                leaf[short[hole_steps], hole_rows] = first
                leaf[short[steps], rows] = leaf[short[steps], originals[steps, rows]]
        mask[short] &= ~is_repeat

    def _applies(self, series: Series) -> bool:
        """True if this class fills the rows. With `batch_size=None`, `padded_element` does."""
        return self._plan.repeats_rows(series) and self._plan.schemas.rows is None

    def _originals(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Finds which row each of this process's rows repeats, in steps with `counts` real rows.

        It returns three [steps, rows] arrays: whether the row is a repeat, the place of its
        original among this process's rows, and whether this process has that original at all.
        """
        counts, rows = counts[:, None], self._plan.rows
        wanted = rows % np.maximum(counts, 1)
        places = rows.searchsorted(wanted).clip(None, len(rows) - 1)
        return (rows >= counts) & (counts > 0), places, rows[places] == wanted
