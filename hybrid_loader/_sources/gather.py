"""Taking rows from a NumPy array, on several cores if there is a lot to copy."""

import multiprocessing
import os
import threading
from collections.abc import Callable

import numpy as np

from hybrid_loader._core import buffers

_BYTES_PER_THREAD = 2**22
"""Copying this much takes about ten times as long as starting a thread."""
_MAX_THREADS = 16
"""More would only wait for the memory bus."""
_BYTES_PER_SLICE = 2**20


def gather(array: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`array[indices]` for indices that are in range, in an array from `buffers.empty`."""
    rows = buffers.empty((*indices.shape, *array.shape[1:]), array.dtype)
    can_take = array.flags.c_contiguous and array.flags.aligned

    def fill(which: slice) -> None:
        if can_take:
            # In its default mode, `take` would write to a temporary array first.
            array.take(indices[which], axis=0, out=rows[which], mode="clip")
        else:  # Here `take` would first copy the whole array.
            rows[which] = array[indices[which]]

    if rows.nbytes <= _BYTES_PER_SLICE or array.dtype.hasobject:
        fill(slice(None))
        return rows
    threads = min(rows.nbytes // _BYTES_PER_THREAD, _MAX_THREADS, available_cores())
    if threads < 2 and can_take:
        fill(slice(None))
        return rows
    size = max(1, _BYTES_PER_SLICE * len(rows) // rows.nbytes)
    _on_threads(fill, [slice(x, x + size) for x in range(0, len(rows), size)], threads)
    return rows


def available_cores() -> int:
    """The cores that this process may use. A worker gets 1, since other workers use the rest."""
    if multiprocessing.current_process().daemon:
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _on_threads(fill: Callable[[slice], None], slices: list[slice], threads: int) -> None:
    """Calls `fill` on each slice. Threads take one at a time, so a slow one delays no other.

    A `ThreadPoolExecutor` is not used because it refuses work once the main thread has ended.
    """
    remaining = iter(slices)
    errors: list[Exception] = []

    def work() -> None:
        try:
            for which in remaining:
                fill(which)
        except Exception as error:
            errors.append(error)

    helpers = []
    try:
        for _ in range(threads - 1):
            helper = threading.Thread(target=work, name="hybrid-loader-gather", daemon=True)
            helper.start()
            helpers.append(helper)
        work()
    finally:
        for helper in helpers:
            helper.join()
    if errors:
        raise errors[0]
