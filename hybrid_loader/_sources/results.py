"""What `Source.read` returns, as columns or as records."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._core import buffers
from hybrid_loader._core.copies import copy_record
from hybrid_loader._core.errors import MismatchError
from hybrid_loader._schema.schema import plain_columns
from hybrid_loader._schema.tables import without_tables


def as_columns(result: Any, count: int) -> Any:
    """The result as a pytree of NumPy arrays with `count` rows, or None if it is records."""
    if isinstance(result, list | Iterator):
        return None
    tree = plain_columns(result) if isinstance(result, Mapping) else result
    columns = jax.tree.map(
        _as_column, without_tables(tree), is_leaf=lambda node: type(node) is list
    )
    lengths = {len(column) if column.ndim else None for column in jax.tree.leaves(columns)}
    if not lengths or None in lengths:
        raise MismatchError(
            f"the source's read returned a {type(result).__name__}. It must return a list of "
            "records, or columns: an array, a dict or tuple of arrays, or an Arrow table."
        )
    if wrong := lengths - {count}:
        raise _wrong_count(f"a column of {wrong.pop()} rows", count)
    return columns


def as_records(result: Any, count: int, *, copy: bool = False) -> Iterator[Any]:
    """The result's `count` records. With `copy`, the caller may change them."""
    if isinstance(result, list):
        if len(result) != count:
            raise _wrong_count(f"{len(result)} records", count)
        return map(copy_record, result) if copy else iter(result)
    if isinstance(result, Iterator):
        # Always copies, since a generator may fill one buffer again for its next record.
        return map(copy_record, _exactly(result, count))
    treedef: Any
    columns, treedef = jax.tree.flatten(as_columns(result, count))
    if copy:
        columns = [x if buffers.is_new(x) else copy_record(x, np.inf) for x in columns]
    return map(treedef.unflatten, zip(*columns, strict=True))


def take(result: Any, offsets: np.ndarray) -> Any:
    """Some of a list's records, or some rows of columns that `as_columns` gave."""
    if isinstance(result, list):
        return list(map(result.__getitem__, offsets.tolist()))
    return jax.tree.map(lambda column: column[offsets], result)


def join(results: Iterable[tuple[np.ndarray, Any]], count: int) -> Any:
    """One result from several, each of which comes with the places of its records.

    It is columns if all of them are columns of one form, and else a list of records.
    """
    parts = [(places, _settled(result, len(places))) for places, result in results]
    if len(parts) == 1:
        return parts[0][1]
    if _have_one_form([result for _, result in parts]):

        def join_column(*pieces: np.ndarray) -> np.ndarray:
            column = buffers.empty((count, *pieces[0].shape[1:]), pieces[0].dtype)
            for (places, _), piece in zip(parts, pieces, strict=True):
                column[places] = piece
            # A subclass may give its rows in a form of its own, as Hugging Face's columns do.
            return column if type(pieces[0]) is np.ndarray else column.view(type(pieces[0]))

        return jax.tree.map(join_column, *(result for _, result in parts))
    records: list[Any] = [None] * count
    for places, result in parts:
        for place, record in zip(places.tolist(), as_records(result, len(places)), strict=True):
            records[place] = record
    return records


def _settled(result: Any, count: int) -> Any:
    columns = as_columns(result, count)
    return list(as_records(result, count)) if columns is None else columns


def _have_one_form(results: Sequence[Any]) -> bool:
    forms = set()
    for result in results:
        if isinstance(result, list):
            return False
        columns, treedef = jax.tree.flatten(result)
        if any(map(np.ma.isMaskedArray, columns)):
            return False
        forms.add((treedef, *((type(x), x.shape[1:], x.dtype) for x in columns)))
    return len(forms) == 1


def _as_column(values: Any) -> np.ndarray:
    if isinstance(values, list):
        return np.fromiter(values, object, len(values))
    return np.asanyarray(values)


def _exactly(records: Iterator[Any], count: int) -> Iterator[Any]:
    given = 0
    for given, record in enumerate(records, 1):
        # Looks before the last record goes out, since no caller asks for more than `count`.
        if given == count and any(True for _ in records):
            raise _wrong_count("more records", count)
        yield record
    if given < count:
        raise _wrong_count(f"{given} records", count)


def _wrong_count(found: str, count: int) -> MismatchError:
    return MismatchError(f"the source gave {found} where {count} were asked for.")
