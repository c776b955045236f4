"""Reading large records a few at a time, so that a transform can shrink some before more come."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

_MOST_BYTES = 2**23


def read_bounded(
    read: Callable[[np.ndarray], list[Any]], indices: np.ndarray, record_bytes: int
) -> Iterable[Any]:
    """The list that `read` gives, or an iterator over several if the records are large."""
    count = max(1, _MOST_BYTES // max(1, record_bytes))
    if len(indices) <= count:
        return read(indices)
    groups = np.split(indices, range(count, len(indices), count))
    return itertools.chain.from_iterable(map(read, groups))
