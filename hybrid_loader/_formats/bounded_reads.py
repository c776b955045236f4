"""Reading large records a few at a time, so that a transform can shrink some before more come."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from hybrid_loader._sources.arrays import rows_at_once


def read_bounded(
    read: Callable[[np.ndarray], Iterable[Any]], indices: np.ndarray, record_bytes: int
) -> Iterable[Any]:
    """The result of one `read`, or if the records are large, an iterator over several reads."""
    count = rows_at_once(record_bytes)
    if len(indices) <= count:
        return read(indices)
    groups = np.split(indices, range(count, len(indices), count))
    return itertools.chain.from_iterable(map(read, groups))
