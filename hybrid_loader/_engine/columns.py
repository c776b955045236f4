"""Reading many batches' records in one call, as columns."""

import jax
import numpy as np

from hybrid_loader._core import buffers
from hybrid_loader._core.errors import pass_on_interrupt
from hybrid_loader._schema.schema import Schema
from hybrid_loader._sources.results import as_columns
from hybrid_loader._sources.source import Source


def read_leaves(source: Source, indices: np.ndarray, schema: Schema) -> list[np.ndarray] | None:
    """The leaves of these records, in arrays that nobody else has.

    None if that fails in any way. The caller then reads them as records, which finds the cause.
    """
    if not len(indices):
        return None
    try:
        columns = as_columns(source.read(indices.copy()), len(indices))
        return (
            None if columns is None else schema.conform(jax.tree.map(_own, columns), len(indices))
        )
    except BaseException as error:
        pass_on_interrupt(error)
        return None


def with_neighbours(
    indices: np.ndarray, places: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """An index for each of `count` places, and the mask of those that had one.

    To read a neighbour into each masked row is cheaper than to move the other rows apart.
    """
    mask = np.zeros(count, bool)
    mask[places] = True
    return indices[(mask.cumsum() - 1).clip(0)], mask


def _own(column: np.ndarray) -> np.ndarray:
    """A source may return a view of its own data, or a buffer that it fills again."""
    if buffers.is_new(column):
        return column
    if type(column) is not np.ndarray or column.dtype.hasobject:
        return column.copy()
    copy = buffers.empty(column.shape, column.dtype)
    copy[...] = column
    return copy
