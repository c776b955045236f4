"""The `length` of `hl.windows`: which rows a window holds, counted from its anchor row."""

import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from hybrid_loader._combine.base import is_ordered
from hybrid_loader._combine.integers import digest
from hybrid_loader._core.arguments import integer
from hybrid_loader._core.limits import MAX_RECORDS

Offsets = range | np.ndarray
"""A range if they are consecutive, since such rows can be copied as one slice."""
_MOST_OFFSETS = 2**24
"""The limit on the rows of a window whose offsets are listed. Plain slices have none."""


def parse(length: Any, pad: bool) -> Offsets | dict[Any, Offsets]:
    """Checks the user's `length`, and converts each count or list in it to `Offsets`."""
    if not isinstance(length, Mapping):
        return _parse_one("length", length, _MOST_OFFSETS if pad else MAX_RECORDS)
    if not length:
        raise ValueError("length is an empty dict. Give a count or offsets for some key.")
    return {
        key: _parse_one(f"length[{key!r}]", value, _MOST_OFFSETS) for key, value in length.items()
    }


def _parse_one(name: str, value: Any, most: int) -> Offsets:
    if isinstance(value, Mapping | str | bytes | set | frozenset):
        raise TypeError(
            f"{name} must be a count, or a list of offsets such as [-1, 0, 4], but is {value!r}."
        )
    if not is_ordered(value) or getattr(value, "shape", None) == ():
        return range(integer(name, value, 1, most))
    if operator.length_hint(value) > _MOST_OFFSETS:
        raise ValueError(f"{name} has {len(value)} offsets, past the limit of {_MOST_OFFSETS}.")
    found = np.array([_offset(name, x) for x in value], np.int64)
    if not len(found):
        raise ValueError(f"{name} has no offsets. A window needs at least one row, such as [0].")
    return range(int(found[0]), int(found[-1]) + 1) if (np.diff(found) == 1).all() else found


def _offset(name: str, value: Any) -> int:
    return integer(f"each offset in {name}", value, -MAX_RECORDS, MAX_RECORDS)


def as_array(offsets: Offsets) -> np.ndarray:
    return np.arange(offsets.start, offsets.stop) if isinstance(offsets, range) else offsets


def union(length: Offsets | dict[Any, Offsets]) -> Offsets:
    """The offsets of all the keys together, ascending and without repeats."""
    every = list(length.values()) if isinstance(length, dict) else [length]
    if len(every) == 1 and isinstance(every[0], range):
        return every[0]
    return np.unique(np.concatenate(list(map(as_array, every))))


def digest_of(length: Offsets | dict[Any, Offsets]) -> str:
    """A digest that ignores the order of keys. Checkpoints hold it, so it must never change."""
    if isinstance(length, dict):
        return digest(*sorted(digest(key, digest_of(x)) for key, x in length.items()))
    return digest(length.start, length.stop) if isinstance(length, range) else digest(length)


def shared_rows(ascending: Offsets, stride: int, least: int) -> int:
    """How many of a window's rows may also be in windows that start at least `least` rows later."""
    if isinstance(ascending, range):
        return max(0, len(ascending) - least)
    # Two windows meet only at offsets that differ by a multiple of the stride.
    _, firsts, groups = np.unique(ascending % stride, return_index=True, return_inverse=True)
    return int((ascending - ascending[firsts][groups] >= least).sum())
