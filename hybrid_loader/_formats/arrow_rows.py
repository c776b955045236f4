"""Records and batches from rows that lie in pieces of Arrow data."""

import abc
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import pyarrow as pa

from hybrid_loader._core.errors import Raised, ShapeError
from hybrid_loader._formats import arrow_types, arrow_values
from hybrid_loader._sources.arrays import new_array, rows_at_once
from hybrid_loader._sources.chunks import Visit
from hybrid_loader._sources.old import Empty, Source

_RECORDS_AT_ONCE = 256


class Piece:
    """Some rows, as one Arrow or NumPy array for each column. Arrow's `take` from a chunked
    array would join all its chunks first."""

    def __init__(self, arrays: dict[str, Any], *, is_taken: bool = False) -> None:
        """`is_taken` says that it holds copies of just the rows that are wanted, in order."""
        self.arrays, self.is_taken = arrays, is_taken
        self.views = {
            name: x if type(x) is np.ndarray else arrow_values.view(x) for name, x in arrays.items()
        }
        self._columns = [(name, arrays[name], self.views[name]) for name in sorted(arrays)]

    @functools.cached_property
    def lengths(self) -> np.ndarray | None:
        """Of each row, if all the columns are lists of the same lengths and none is null."""
        found = list(map(_lengths, self.arrays.values()))
        agree = all(x is not None and np.array_equal(x, found[0]) for x in found)
        return found[0] if agree else None

    def leaves(self, rows: np.ndarray) -> list[np.ndarray]:
        """In the order in which JAX flattens a record."""
        found = []
        for name, array, view in self._columns:
            if view is None:
                found += arrow_values.leaves(arrow_values.take(array, rows), name)
            else:
                is_ready = self.is_taken and view is array
                found.append(view if is_ready else view.take(rows, axis=0))
        return found

    def records(self, rows: np.ndarray) -> list[Any]:
        try:
            columns = {
                name: arrow_values.values(arrow_values.take(array, rows))
                if view is None
                else list(view.take(rows, axis=0))
                for name, array, view in self._columns
            }
        except (ValueError, pa.ArrowException) as error:
            if len(rows) == 1:
                return [Raised(error)]
            return [self.records(row)[0] for row in rows[:, None]]
        return arrow_values.dicts(list(self.arrays), [columns[x] for x in self.arrays], len(rows))


class ArrowRows(Source):
    """Records that are dicts with these types."""

    columnar = True

    def __init__(self, kinds: dict[str, Any], num_records: int, row_bytes: int) -> None:
        self.num_records = num_records
        self.can_gather = all(map(arrow_types.stacks, kinds.values()))
        self.least_read = min(_RECORDS_AT_ONCE, rows_at_once(row_bytes))
        self._treedef: Any = jax.tree.structure({name: _form(x) for name, x in kinds.items()})

    @abc.abstractmethod
    def visit(self, indices: np.ndarray) -> Iterator[Visit]:
        """The `Piece`s that hold these records."""

    @abc.abstractmethod
    def null_remedy(self) -> str:
        """How the user gives nulls a value."""

    def read_each(self, indices: Sequence[int]) -> Iterator[Any]:
        for start in range(0, len(indices), self.least_read):
            wanted = np.array(indices[start : start + self.least_read], np.int64)
            records: list[Any] = [None] * len(wanted)
            for _, piece, places, rows in self.visit(wanted):
                found = [piece] * len(rows) if type(piece) is Raised else piece.records(rows)
                for place, record in zip(places.tolist(), found, strict=True):
                    records[place] = record
            yield from records

    read_copies = read_each

    def gather(self, indices: np.ndarray, empty: Empty) -> Any:
        out: list[np.ndarray] = []
        for _, piece, places, rows in self.visit(indices.astype(np.int64, copy=False)):
            if type(piece) is Raised:
                raise piece.error
            try:
                leaves = piece.leaves(rows)
            except arrow_values.NullError as error:
                raise arrow_values.NullError(
                    f"{error}, which no batch can. {self.null_remedy()}, or replace the None in "
                    "a record transform."
                ) from None
            if piece.is_taken and all(leaf.flags.writeable for leaf in leaves):
                return self._treedef.unflatten(leaves)
            out = out or [
                empty(number, (len(indices), *leaf.shape[1:]), leaf.dtype)
                for number, leaf in enumerate(leaves)
            ]
            for target, leaf in zip(out, leaves, strict=True):
                if target.shape[1:] != leaf.shape[1:]:
                    raise ShapeError(
                        "its lists differ in length", "Pad or crop them in a record transform."
                    )
                target[places] = leaf
        return self._treedef.unflatten(out)

    def lengths_of(self, indices: np.ndarray) -> np.ndarray | None:
        found = np.empty(len(indices), np.int64)
        for _, piece, places, rows in self.visit(indices):
            if type(piece) is Raised or piece.lengths is None:
                return None
            found[places] = piece.lengths[rows]
        return found

    def blank(self) -> Any:
        """A first record with a null would make its column pass for text, and put the blame on
        the records that have a number there. So a later one stands in."""
        for index in range(min(len(self), _RECORDS_AT_ONCE) if self.can_gather else 0):
            try:
                self.gather(np.array([index]), new_array)
            except arrow_values.NullError:
                continue
            except (OSError, ValueError, pa.ArrowException):
                return None  # The search for the first record reports it.
            return self[index] if index else None
        return None


def _lengths(array: Any) -> Any:
    if type(array) is np.ndarray:
        return np.full(len(array), array.shape[1]) if array.ndim > 1 else None
    array = arrow_values.decoded(array)
    are_lists = arrow_types.is_list(array.type) and not array.null_count
    return arrow_values.lengths(array) if are_lists else None


def _form(kind: Any) -> Any:
    kind = arrow_types.bare(kind)
    return {field.name: _form(field.type) for field in kind} if pa.types.is_struct(kind) else 0
