"""Dividing a source at random."""

import math
import numbers
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from hybrid_loader._combine.base import finite, is_ordered, trace
from hybrid_loader._combine.integers import compact
from hybrid_loader._combine.subset import Subset
from hybrid_loader._combine.windowed import Windows
from hybrid_loader._core.arguments import fraction, integer
from hybrid_loader._core.limits import MAX_NARROW_RECORDS
from hybrid_loader._formats.array_columns import Columns
from hybrid_loader._order import words
from hybrid_loader._order.permutation import permute, round_keys, walk_in_numpy
from hybrid_loader._sources.source import Source, walk

_AT_ONCE = 2**16
_TRACED_AT_ONCE = 2**21


def split(source: Any, sizes: Iterable[float], *, seed: int = 0) -> list[Subset]:
    """Disjoint random subsets that cover a finite source, each in storage order.

    Split before `pack`, or the pieces of one document land on both sides. For the same
    reason it refuses windows that share more than one row.

    Args:
        source: Anything finite that `Loader` takes.
        sizes: Counts that sum to the source's length, or fractions that sum to 1.
        seed: With the length and the sizes, it decides the subsets, in every release.

    >>> [len(part) for part in split(np.arange(10), [0.8, 0.2])]
    [8, 2]
    """
    opened = finite(source, "the source of hl.split")
    if (count := len(opened)) > MAX_NARROW_RECORDS:
        raise ValueError(
            f"hl.split keeps an index for each record, up to its limit of 2^31 - 1, but the source "
            f"has {count}. Take slices with hl.subset, or hold out whole files."
        )
    counts = _counts(sizes, count)
    if np.count_nonzero(counts) > 1 and _has_overlapping_windows(opened):
        raise ValueError(
            "hl.split got windows that overlap, so the same rows would be on both sides. Cut "
            "the series first, and then take windows of each part, as in hl.windows(series[:cut], "
            "length) and hl.windows(series[cut:], length). hl.subset takes a slice or whole "
            "episodes from any source."
        )
    seed_words = words.split_seed(integer("seed", seed, 0, 2**32 - 1))
    keys = round_keys(words.derive(seed_words, words.Use.SPLIT, np.zeros(1, np.uint32)), count or 1)
    owners, ends = np.empty(count, np.min_scalar_type(len(counts))), np.cumsum(counts)
    for start in range(0, count, _AT_ONCE):
        indices = np.arange(start, min(count, start + _AT_ONCE), dtype=np.uint32)
        owners[indices] = ends.searchsorted(permute(keys, indices, count, walk_in_numpy), "right")
    order = compact(owners.argsort(kind="stable"))
    parts = np.split(order, ends[:-1])
    return [Subset(opened, x, is_random=0 < len(x) < count) for x in parts]


def _has_overlapping_windows(source: Source) -> bool:
    """True if a window in the source shares more than one row with the windows after it.

    One shared row is allowed, since in windows of n + 1 tokens with a stride of n, the last target
    of one window is the first input of the next. Only the windows that the source really holds
    count, since a subset may keep only distant ones.
    """
    if not any(isinstance(x, Windows) for x in walk(source)):
        return False
    for start in range(0, len(source), _TRACED_AT_ONCE):
        indices = np.arange(max(0, start - 1), min(len(source), start + _TRACED_AT_ONCE))
        # Several parts of a concat may draw from the same windows, so collect all of their indices.
        found: dict[Windows, list[np.ndarray]] = {}
        for inner, _, own in trace(source, indices):
            for column in inner.inner_sources() if isinstance(inner, Columns) else [inner]:
                if isinstance(column, Windows):
                    found.setdefault(column, []).append(own)
        if any(windows.overlap(np.sort(np.hstack(own))) for windows, own in found.items()):
            return True
    return False


def _counts(sizes: Any, count: int) -> list[int]:
    """The number of records in each part. Fractions are rounded by the largest remainder."""
    if isinstance(sizes, Mapping) or not is_ordered(sizes):
        raise TypeError(f"sizes must be a list, such as [0.9, 0.1], but is {sizes!r}.")
    given = list(sizes)
    exact = [fraction(f"sizes[{number}]", size) for number, size in enumerate(given)]
    total = sum(exact)
    if total == count and all(size.denominator == 1 for size in exact):
        return list(map(int, exact))
    if abs(float(total) - 1) > 1e-6 or all(isinstance(size, numbers.Integral) for size in given):
        raise ValueError(
            f"the sizes of hl.split sum to {float(total):.15g}, but must be counts that sum to the "
            f"source's {count} records, or fractions that sum to 1."
        )
    wanted = [size * count / total for size in exact]
    counts = list(map(math.floor, wanted))
    by_remainder = sorted(range(len(counts)), key=lambda number: counts[number] - wanted[number])
    for number in by_remainder[: count - sum(counts)]:
        counts[number] += 1
    for number in (number for number, size in enumerate(exact) if size and not counts[number]):
        warnings.warn(f"sizes[{number}] comes to none of the {count} records.", stacklevel=3)
    return counts
