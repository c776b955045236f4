"""Arrays of equal length, gathered in bulk."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._host.errors import Raised
from hybrid_loader._host.prefetch.buffers import Buffers, rows_at_once
from hybrid_loader._host.reading.task import Room
from hybrid_loader._host.schema.leaf import is_leaf, leaf_name, to_array


def is_array(value: Any) -> bool:
    """True for anything with a first axis to index: NumPy, JAX, PyTorch, h5py, Zarr."""
    typed = isinstance(getattr(value, "dtype", None), np.dtype) or hasattr(value, "detach")
    if not (typed or hasattr(value, "to_numpy")) or not getattr(value, "shape", ()):
        return False
    # A dataset may have a `shape` that describes one record. A sparse matrix has no `len`.
    sized = hasattr(value, "__len__") and not hasattr(value, "toarray")
    return not sized or len(value) == value.shape[0]


def is_sequence(value: Any) -> bool:
    """True for a list, a range or a Hugging Face column."""
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | tuple)


def take(
    column: Any, indices: np.ndarray, empty: Callable[..., np.ndarray] = np.empty
) -> np.ndarray:
    """The rows at `indices`, in a new array."""
    if isinstance(column, np.ndarray):
        # `np.take` is the faster, but first copies the whole of any other array.
        if column.flags.c_contiguous and column.flags.aligned:
            rows = empty((len(indices), *column.shape[1:]), column.dtype)
            # The indices are in range, and in its default mode it would copy once more.
            return np.asarray(column).take(indices, axis=0, out=rows, mode="clip")
        return np.asarray(column)[indices]
    # h5py takes only increasing indices, and is much faster with a slice.
    unique, inverse = np.unique(indices, return_inverse=True)
    first, last = int(unique[0]), int(unique[-1])
    run = last - first + 1 == len(unique)
    rows = column[first : last + 1] if run else column[unique]
    return (rows.toarray() if hasattr(rows, "toarray") else np.asarray(rows))[inverse]


def mapped_file(array: Any) -> np.memmap | None:
    """The whole memmap of which `array` is a view, if it is one."""
    while array is not None:
        base = getattr(array, "base", None)
        if isinstance(array, np.memmap) and not isinstance(base, np.ndarray):
            return array if array.filename else None
        array = base
    return None


class Columns:
    """A pytree of arrays, in which record i is row i of each."""

    def __init__(self, tree: Any) -> None:
        self._treedef: Any
        pairs, self._treedef = jax.tree.flatten_with_path(tree, _is_column)
        if not pairs:
            raise ValueError("the source is empty. A loader needs at least one column.")
        lengths = {}
        self._columns = []
        for path, column in pairs:
            name = leaf_name(path).replace("leaf", "column")
            if not is_array(column) and not is_sequence(column):
                raise TypeError(
                    f"{name} is a {type(column).__name__}, but a column is an array with one "
                    "row for each record. Pass records in a list, or one split of a dataset."
                )
            lengths[name] = column.shape[0] if is_array(column) else len(column)
            self._columns.append(_prepare(column, name))
        if len(set(lengths.values())) > 1:
            found = ", ".join(f"{name} has {length}" for name, length in lengths.items())
            raise ValueError(f"the columns must have one length, but {found}.")
        self.num_records: int = lengths[name]
        self._row_bytes = sum(math.prod(x.shape[1:]) * x.dtype.itemsize for x in self._columns)

    @property
    def in_memory(self) -> bool:
        """True if a gather cannot wait on a file."""
        return all(
            isinstance(column, np.ndarray) and mapped_file(column) is None
            for column in self._columns
        )

    @property
    def ragged(self) -> bool:
        """True if some column holds objects, which must be stacked one by one."""
        return any(column.dtype == object for column in self._columns)

    def blank(self) -> Any:
        """A record of the right form that takes no memory, however large it is."""
        return self._treedef.unflatten(
            np.broadcast_to(np.zeros((), column.dtype), column.shape[1:])
            for column in self._columns
        )

    def gather(self, indices: np.ndarray, buffers: Buffers, into: Room | None) -> Any:
        """The rows at `indices`. A column may use its array of `into`, or a buffer."""
        room = into() if into else []

        def empty(number: int, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            fits = room and room[number].dtype == dtype
            return room[number] if fits else buffers.empty(shape, dtype)

        return self._treedef.unflatten(
            take(column, indices, functools.partial(empty, number))
            for number, column in enumerate(self._columns)
        )

    def read(self, indices: list[int]) -> Iterator[Any]:
        """Records that are copies, so that a transform may write to them."""
        size = rows_at_once(self._row_bytes)
        for start in range(0, len(indices), size):
            yield from self._read_together(indices[start : start + size])

    read_copies = read

    def _read_together(self, indices: list[int]) -> Iterator[Any]:
        try:
            taken = [take(column, np.array(indices)) for column in self._columns]
        except BaseException as error:
            if len(indices) == 1 or isinstance(error, KeyboardInterrupt):
                yield Raised(error)
                return
            taken = []
        if taken:
            yield from map(self._treedef.unflatten, zip(*taken, strict=True))
        else:
            for index in indices:
                yield from self._read_together([index])

    def file_of(self, index: int) -> None:
        return None

    def close(self) -> None:
        pass


def _is_column(node: Any) -> bool:
    return type(node) is list or is_leaf(node)


def _prepare(column: Any, name: str) -> Any:
    """Brings to NumPy what is in memory, and leaves alone what reads from a file."""
    if not is_array(column):
        column = list(column)
        if is_leaf(column):
            try:
                return to_array(column, name)
            except ValueError:
                pass  # Ragged, which a record transform may yet mend.
        return np.fromiter(column, object, len(column))
    if hasattr(column, "detach") or isinstance(column, np.ma.MaskedArray):
        return to_array(column, name)
    if isinstance(column, jax.Array) or hasattr(column, "to_numpy"):
        return np.asarray(column)
    return column
