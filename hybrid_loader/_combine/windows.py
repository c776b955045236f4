"""`hl.windows`, which checks its options and opens the series."""

import dataclasses
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from hybrid_loader._combine import window_offsets
from hybrid_loader._combine.base import Selection, finite
from hybrid_loader._combine.mapped import Mapped
from hybrid_loader._combine.subset import Subset
from hybrid_loader._combine.window_episodes import episode_edges, is_key
from hybrid_loader._combine.window_reads import check_keys
from hybrid_loader._combine.windowed import Windows
from hybrid_loader._core.arguments import integer
from hybrid_loader._core.limits import MAX_RECORDS
from hybrid_loader._formats import xarrays
from hybrid_loader._formats.array_columns import Columns
from hybrid_loader._schema.tables import as_one_array, is_table
from hybrid_loader._sources.source import Source


def windows(
    array: Any, length: Any, stride: int = 1, *, episodes: Any = None, pad: bool = False
) -> Windows:
    """Windows over the rows of a series, which are read only when they are needed.

    A window is a record of the series with one more axis in front, for its rows. Windows that are
    one array can also be a column of a dict or tuple.

    Args:
        array: The series. It may also be any other finite source whose records are arrays or dicts
            of arrays.
        length: A number of rows; or their offsets from the window's anchor row, as in
            `[-6, 0, 24]`; or a dict of either by key, which leaves the other keys out.
        stride: The number of rows from one anchor to the next.
        episodes: An id for each row, as an array or as the key of a column. A window never leaves
            its run of equal ids.
        pad: Keeps the windows that reach past the edge of their episode, and repeats the edge's
            row there. A record is then `(window, valid)`, where `valid` is false at those repeats.

    >>> windows(np.arange(7), 3, stride=2)[1]
    array([2, 3, 4])
    >>> windows(np.arange(7), [-1, 0, 2], episodes=[0, 0, 0, 1, 1, 1, 1], pad=True)[3]
    (array([3, 3, 5]), array([False,  True,  True]))
    """
    if not isinstance(pad, bool | np.bool):
        raise TypeError(
            f"pad must be True or False, but is {pad!r}. Padding repeats the row at the edge."
        )
    length, stride = window_offsets.parse(length, pad), integer("stride", stride, 1, MAX_RECORDS)
    if xarrays.is_xarray(array):
        array, episodes = _narrow_xarray(array, length, episodes)
    source = _open(array, by_key=isinstance(length, dict) or is_key(episodes))
    if not len(source):
        raise ValueError("the source of hl.windows is empty. A window needs at least one row.")
    if isinstance(length, dict) and isinstance(source, Columns):
        check_keys(source.tree, list(length), "length")
    every = window_offsets.union(length)
    if len(every) > 1 and _has_random_gaps(source):
        raise ValueError(
            "hl.windows got a part of hl.split, whose rows are drawn at random, so a window would "
            "skip rows. Cut the series with hl.subset, by a slice or by a mask of whole episodes. "
            "If the gaps do not matter, pass hl.subset(source, part.indices)."
        )
    edges = episode_edges(source, episodes)
    found = Windows(source, length, stride, edges, bool(pad))
    if not len(found):
        most = "the source" if episodes is None else "the longest episode"
        raise ValueError(
            f"length must be within the {np.diff(edges).max()} rows of {most}, but a window "
            f"needs {max(0, every[-1]) - min(0, every[0]) + 1}. Shorten it, or pass pad=True."
        )
    return found


def _narrow_xarray(data: Any, length: Any, episodes: Any) -> tuple[Any, Any]:
    """Drops the variables that no option names, and looks up `episodes` if it is a coordinate."""
    names = set(data.data_vars) if xarrays.is_dataset(data) else set()
    key = episodes if is_key(episodes) else None
    ids = data.coords[key] if key in list(data.coords) else None
    if isinstance(length, dict) and length.keys() <= names:
        data = data.drop_vars(names - {*length, key})
    if ids is None:
        return data, episodes
    if ids.dims != (first := xarrays.first_dimension(data),):
        raise ValueError(
            f"episodes names the coordinate {key!r}, which lies along {ids.dims}, but the rows lie "
            f"along {first!r}. Name a coordinate of that dimension, or transpose the data."
        )
    return data, ids


def _has_random_gaps(source: Source) -> bool:
    """True if its rows are those of a part of `hl.split`, and so are no longer neighbours."""
    if isinstance(source, Subset) and source.is_random:
        return True
    return isinstance(source, Selection | Mapped) and any(map(_has_random_gaps, source.sources))


def _open(given: Any, by_key: bool) -> Source:
    """A frame or a list of numbers is one array, unless the other options name its columns."""
    if isinstance(given, Source) or xarrays.is_xarray(given):
        is_one_array = False
    elif isinstance(given, list | tuple) and given:
        is_one_array = _is_numbers(given[0] if isinstance(given, list) else given)
    else:
        is_one_array = not (by_key and is_table(given))
    return finite(as_one_array(given) if is_one_array else given, "the source of hl.windows")


def _is_numbers(row: Any) -> bool:
    """False for a record with fields, a tuple of columns, and bytes, whose NULs NumPy would cut."""
    if isinstance(row, tuple):
        return all(isinstance(x, numbers.Number | np.generic | str | tuple) for x in row)
    return not isinstance(row, Mapping | bytes) and not dataclasses.is_dataclass(row)
