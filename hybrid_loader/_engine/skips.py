"""Making sure that `on_error="skip"` does not hide a source in which every record fails."""

import dataclasses
import warnings

from hybrid_loader._core.failures import Failure
from hybrid_loader._core.limits import SEARCH_LIMIT
from hybrid_loader._engine.results import Result
from hybrid_loader._engine.stats import Counters
from hybrid_loader._order.base import Order

_DRAWS = 1000
"""If records are drawn with replacement, at least this many in a row must fail for an error.

Random draws can hit a few bad records repeatedly, but hardly this many times.
"""


def skip_warning(failure: Failure) -> str:
    masked = "a record" if failure.inner_index is None else "a packed row, with all its records"
    return (
        f"on_error='skip' has masked {masked}. It will not warn again: see "
        f"stats().records_skipped. {failure.message}"
    )


class Skips:
    """Counts skipped records, warns about the first, and detects when every record fails."""

    def __init__(self, order: Order, counters: Counters) -> None:
        self._counters, self._steps_per_epoch = counters, order.steps_per_epoch
        epoch = (order.steps_per_epoch or SEARCH_LIMIT) * order.batch_size
        self._most_records = min(order.num_records or SEARCH_LIMIT, epoch, SEARCH_LIMIT)
        self._most_draws = max(self._most_records, _DRAWS) if order.repeats else None
        self._failed_records: set[int | None] = set()
        """The indices that have been skipped since the last result that had a record."""
        self._failed_rows = 0

    def block_stop(self, results: list[Result], stop: int, needed: int) -> int:
        """The step at which to end a block, which would otherwise end at `stop`.

        Skips are counted when a block is handed out. So a block ends before a later epoch that has
        any, unless the first `needed` steps reach that epoch.
        """
        if not (length := self._steps_per_epoch) or not results:
            return stop
        end = -(-(results[0].steps.start + needed) // length) * length
        later = (step for result in results for step, _ in result.skipped if step >= end)
        return min((step // length * length for step in later), default=stop)

    def note(self, result: Result) -> Failure | None:
        """Records that this result was handed out. Returns a failure if every record is failing."""
        if not result.skipped and not self._failed_rows:
            return None
        failures = [failure for _, failure in result.skipped]
        if failures and not self._counters.add_skipped(len(failures)):
            warnings.warn(skip_warning(failures[0]), stacklevel=2)
        if result.has_records():
            self._failed_records, self._failed_rows = set(), 0
            return None
        self._failed_records.update(failure.index for failure in failures)
        self._failed_rows += len(failures)
        too_many_draws = self._most_draws is not None and self._failed_rows >= self._most_draws
        if not failures or not (too_many_draws or len(self._failed_records) >= self._most_records):
            return None
        summary = (
            f"every one of the last {len(self._failed_records)} records has failed. The last: "
        )
        return dataclasses.replace(failures[-1], message=summary + failures[-1].message)
