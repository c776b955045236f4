"""Reading the records of many batches in one call, as columns."""

import jax
import numpy as np

from hybrid_loader._core import buffers
from hybrid_loader._core.errors import pass_on_interrupt
from hybrid_loader._schema.schema import Schema
from hybrid_loader._sources.results import as_columns
from hybrid_loader._sources.source import Source


def read_leaves(source: Source, indices: np.ndarray, schema: Schema) -> list[np.ndarray] | None:
    """Reads these records as columns, and returns leaves that share no memory with the source.

    It returns None if the read fails. The caller then reads record by record, to find the cause.
    It raises `MemoryError` if the leaves themselves do not fit in memory.
    """
    if not len(indices):
        return None
    try:
        columns = as_columns(source.read(indices.copy()), len(indices))
        return (
            None
            if columns is None
            else schema.conform(jax.tree.map(_unshared, columns), len(indices))
        )
    except MemoryError:
        # Raise now if the leaves alone do not fit. Reading record by record would fill the memory
        # so completely that even the error message could fail.
        np.empty(len(indices) * schema.row_bytes, np.uint8)
        return None
    except BaseException as error:
        pass_on_interrupt(error)
        return None


def with_neighbours(
    indices: np.ndarray, places: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Puts `indices` at `places` among `count` rows. Returns each row's index, and the mask.

    Each masked row repeats a neighbour's index. Reading that record twice is cheaper than moving
    the other rows apart afterwards.
    """
    mask = np.zeros(count, bool)
    mask[places] = True
    return indices[(mask.cumsum() - 1).clip(0)], mask


def _unshared(column: np.ndarray) -> np.ndarray:
    """Copies a column, since it may be a view of the source's data, or a buffer that it reuses."""
    if buffers.is_new(column):
        return column
    if type(column) is not np.ndarray or column.dtype.hasobject:
        return column.copy()
    copy = buffers.empty(column.shape, column.dtype)
    copy[...] = column
    return copy
