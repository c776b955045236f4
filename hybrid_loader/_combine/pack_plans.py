"""Which segments of which records lie in each packed row. A plan follows from the lengths alone.

Checkpoints depend on what these compute, so it must never change.
"""

import abc
import bisect
from typing import NamedTuple

import numpy as np

from hybrid_loader._combine.integers import compact, search
from hybrid_loader._combine.pack_bins import assign_bins

_NEIGHBOURHOOD_ROWS = 512
"""The records are cut into neighbourhoods of about this many rows, and only records of one
neighbourhood share a row. Each wastes about half a row, but a larger one spans more chunks."""
_WHOLE_ROW, _LEAST_SIZE = 1024, 32
"""With a length for each key, a record counts as at least 32/1024 of a row. That limits the number
of records in a neighbourhood, since the time to place each record grows with their number."""


class Segments(NamedTuple):
    """The segments of some rows, row by row, as int64 arrays with a column for each segment."""

    place: np.ndarray
    """Which of those rows the segment lies in."""
    record: np.ndarray
    start: np.ndarray
    """Where it starts in its record. This and `size` have a row for each length of the packing."""
    size: np.ndarray


class Plan(abc.ABC):
    rows: int

    @abc.abstractmethod
    def segments(self, rows: np.ndarray) -> Segments: ...

    @abc.abstractmethod
    def borders(self, records: np.ndarray) -> np.ndarray:
        """For each record, about the first row that holds it or a later record."""


class FitPlan(Plan):
    """Whole records, put together by bin packing within each neighbourhood.

    A record that is longer than a row is cut into full rows and a last piece. Only last pieces go
    into bins, and each bin is one row. The full rows of a bin's records come just before that row,
    so they need no table of their own. A member is a record that is in some bin.
    """

    def __init__(self, lengths: np.ndarray, capacities: list[int], max_records: int) -> None:
        """`lengths` has a row for each of the `capacities`, and a column for each record."""
        self._lengths, self._capacities = lengths, np.array(capacities)[:, None]
        kept = np.flatnonzero(lengths.any(0))
        if len(capacities) == 1:
            firsts = _neighbourhoods(lengths[0, kept], _NEIGHBOURHOOD_ROWS * capacities[0])
        else:
            fractions = (lengths[:, kept] * np.int64(_WHOLE_ROW) // self._capacities).max(0)
            firsts = _neighbourhoods(fractions.clip(_LEAST_SIZE), _NEIGHBOURHOOD_ROWS * _WHOLE_ROW)
        members, sizes, rows = [], [], []
        for own in np.split(kept, firsts[1:]):
            full = self._full_rows(lengths[:, own])
            last_pieces = (lengths[:, own] - full * self._capacities).clip(0)
            bins = assign_bins(last_pieces, capacities, max_records)
            members.append(compact(own[bins.argsort(kind="stable")]))
            sizes.append(np.bincount(bins))
            rows.append(np.bincount(bins, full).astype(np.int64) + 1)
        self._members = np.concatenate(members)
        self._first_members = compact(np.concatenate([[0], *sizes]).cumsum())
        self._first_rows = compact(np.concatenate([[0], *rows]).cumsum())
        self._neighbourhoods = kept[firsts], np.cumsum([0, *(x.sum() for x in rows)])
        """The first record and the first row of each neighbourhood."""
        self.rows = int(self._first_rows[-1])

    def segments(self, rows: np.ndarray) -> Segments:
        bins = search(self._first_rows, rows, "right") - 1
        place, member = _ranges(self._first_members[bins], self._first_members[bins + 1])
        record = self._members[member].astype(np.int64)
        lengths = self._lengths[:, record]
        full = self._full_rows(lengths)
        is_bin = (rows + 1 == self._first_rows[bins + 1])[place]
        # The row's number among this member's full rows. It is out of range if it is not one.
        before = full.cumsum() - full
        number = (rows - self._first_rows[bins])[place] - before + before[place.searchsorted(place)]
        own = is_bin | ((number >= 0) & (number < full))
        start = np.where(is_bin, full, number)[own] * self._capacities
        size = (lengths[:, own] - start).clip(0, self._capacities)
        return Segments(place[own], record[own], start, size)

    def borders(self, records: np.ndarray) -> np.ndarray:
        firsts, rows = self._neighbourhoods
        return rows[firsts.searchsorted(records)]

    def _full_rows(self, lengths: np.ndarray) -> np.ndarray:
        """How many rows each record fills before its last piece."""
        return ((lengths - 1) // self._capacities).max(0)


def _neighbourhoods(lengths: np.ndarray, tokens: int) -> np.ndarray:
    """Lays the records end to end, and returns the first that starts in each run of `tokens`."""
    starts = np.zeros(len(lengths), np.int64)
    starts[1:] = lengths[:-1]
    starts.cumsum(out=starts)
    starts //= tokens
    return np.flatnonzero(np.append(True, starts[1:] != starts[:-1]))


class ConcatPlan(Plan):
    """The records end to end, cut where a row is full or has `max_records` segments.

    A member is a record that is not empty. A run is a sequence of rows that starts at the start of
    a member, and in which only the last row may be short. Without `max_records` there is one run.
    """

    def __init__(self, lengths: np.ndarray, length: int, max_records: int) -> None:
        self._length, self._max_records = length, max_records
        self._members = compact(np.flatnonzero(lengths))
        self._starts = np.zeros(len(self._members) + 1, np.int64)
        self._starts[1:] = lengths[self._members]
        self._starts.cumsum(out=self._starts)
        rows, members = [0], [0]
        starts, row, token = self._starts.data, 0, 0
        while max_records < length and token < starts[-1]:
            member = bisect.bisect_right(starts, token) - 1
            count = max(1, (starts[member + 1] - token) // length)
            row, token, last = row + count, token + count * length, member + max_records
            if last < len(starts) - 1 and starts[last] < token:
                token = starts[last]
                rows.append(row)
                members.append(last)
        self._run_rows, self._run_members = compact(np.array(rows)), compact(np.array(members))
        self.rows = rows[-1] + int(-((starts[members[-1]] - starts[-1]) // length))

    def segments(self, rows: np.ndarray) -> Segments:
        run, starts = search(self._run_rows, rows, "right") - 1, self._starts
        begin = starts[self._run_members[run]] + (rows - self._run_rows[run]) * self._length
        end = np.minimum(begin + self._length, starts[-1])
        first = starts.searchsorted(begin, side="right") - 1
        place, member = _ranges(
            first, np.minimum(starts.searchsorted(end), first + self._max_records)
        )
        start = np.maximum(begin[place], starts[member])
        size = np.minimum(end[place], starts[member + 1]) - start
        record = self._members[member].astype(np.int64)
        return Segments(place, record, (start - starts[member])[None], size[None])

    def borders(self, records: np.ndarray) -> np.ndarray:
        member = search(self._members, records)
        run = search(self._run_members, member, "right") - 1
        tokens = self._starts[member] - self._starts[self._run_members[run]]
        return self._run_rows[run] - (-tokens // self._length)


def _ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Concatenates the ranges. Returns which range each number is from, and the numbers."""
    counts = stops.astype(np.int64) - starts
    place = np.repeat(np.arange(len(counts)), counts)
    return place, np.arange(len(place)) + (starts - (counts.cumsum() - counts))[place]
