"""Keeping the cursors of loops that are likely to ask for more steps."""

import collections
import threading

from hybrid_loader._core.requests import Series
from hybrid_loader._engine.cursor import Cursor

_DROPS_REMEMBERED = 4096


class Cursors:
    """The idle cursors. A thread takes one out to use it, and puts it back afterwards.

    A request for a step that no cursor covers may be a seek, or may come from a second loop. It is
    treated as a seek, which cancels the oldest cursor. If a loop later asks for the step at which a
    cursor was cancelled, that guess was wrong, so one more cursor is kept from then on.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._wanted = 1
        """How many loops seem to be reading side by side."""
        # Reentrant, since a signal handler may close an iterator at any point.
        self._lock = threading.RLock()
        self._by_age: dict[Cursor, None] = {}
        """The cursors as an ordered set, with the least recently used first."""
        self._by_series: dict[Series, list[Cursor]] = collections.defaultdict(list)
        self._dropped: dict[tuple[Series, int], None] = {}
        """An ordered set of the steps that the cancelled cursors were expecting."""

    def take_out(self, series: Series, step: int, chains: int) -> Cursor | None:
        """Takes out the cursor that has read or planned this step, if there is one."""
        with self._lock:
            self._wanted = max(self._wanted, chains)
            for cursor in (cursors := self._by_series.get(series, ())):
                cursor.take_back(step)
            own = [x for x in cursors if x.start <= step <= x.planned]
            if own:
                return self._remove(min(own, key=lambda cursor: abs(cursor.expected - step)))
            if (series, step) in self._dropped:
                del self._dropped[series, step]
                self._wanted += 1
            # Make room now, so that the old cursor's tasks do not delay those of the new one.
            self._trim_to(min(self._wanted, self._most) - 1)
            return None

    def put_back(self, cursor: Cursor) -> None:
        with self._lock:
            self._by_series[cursor.series].append(cursor)
            self._by_age[cursor] = None
            self._trim_to(min(self._wanted, self._most))

    def cancel(self, owner: object = None) -> None:
        """Cancels the cursors that the iterator `owner` used last, or all of them if it is None."""
        with self._lock:
            for cursor in [x for x in list(self._by_age) if owner in (None, x.owner)]:
                self._remove(cursor).cancel()

    def _trim_to(self, count: int) -> None:
        while len(self._by_age) > count:
            cursor = self._remove(next(iter(self._by_age)))
            cursor.cancel()
            self._dropped[cursor.series, cursor.expected] = None
            if len(self._dropped) > _DROPS_REMEMBERED:
                del self._dropped[next(iter(self._dropped))]

    def _remove(self, cursor: Cursor) -> Cursor:
        if self._by_age.pop(cursor, False) is None:  # A signal handler may have removed it already.
            self._by_series[cursor.series].remove(cursor)
            if not self._by_series[cursor.series]:
                del self._by_series[cursor.series]
        return cursor
