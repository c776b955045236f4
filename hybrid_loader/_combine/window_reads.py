"""Reading the rows of many windows at once, from any source."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._combine.concat import Concat
from hybrid_loader._combine.subset import Subset
from hybrid_loader._combine.window_values import as_column, cut_windows, restack
from hybrid_loader._core.buffers import Buffers
from hybrid_loader._core.errors import FILTERED, MismatchError
from hybrid_loader._formats.array_columns import Columns
from hybrid_loader._schema.schema import plain
from hybrid_loader._schema.values import is_leaf
from hybrid_loader._sources import chunks, results
from hybrid_loader._sources.chunked import ChunkedSource
from hybrid_loader._sources.joining import join
from hybrid_loader._sources.source import Source

_LONG = 64
"""A window of at least this many rows is faster to locate as a whole than row by row."""


def only_key(source: Source, key: Any, *, from_chunks: bool = False) -> Source | None:
    """A source of the same rows that reads only this key, or None if it cannot be read alone.

    A chunked source gives None unless `from_chunks` is true, since to decode a chunk once for all
    the keys is cheaper than to decode it for each.
    """
    if isinstance(source, Concat | Subset):
        parts = [only_key(x, key, from_chunks=from_chunks) for x in source.sources]
        found = [x for x in parts if x is not None]
        if len(found) < len(parts):
            return None
        narrowed = copy.copy(source)
        narrowed.sources = tuple(found)
        return narrowed
    if isinstance(source, ChunkedSource) and not from_chunks:
        return None
    narrow = getattr(type(source), "_hl_only_key", None)
    return narrow(source, key) if narrow else None


def row_bytes(source: Source, row: np.ndarray) -> int:
    """About how much memory a row takes. Unless the source is arrays, it reads `row` to see."""
    if isinstance(source, Columns):
        return source.row_bytes
    leaves = jax.tree.leaves(results.settled(source.read(row.copy()), 1))
    return sum(getattr(x, "nbytes", 8) for x in leaves)


def read_slices(source: Source, starts: np.ndarray, length: int) -> Any:
    """The windows of `length` consecutive rows from each start, as columns or as a list."""
    if isinstance(source, Columns) and source.holds_no_objects:
        return source.take_slices(starts, length)
    if isinstance(source, Subset) and (first := source.slice_start) is not None:
        return read_slices(source.sources[0], starts + first, length)
    if isinstance(source, Concat) and length >= _LONG:
        return join(_slices_by_part(source, starts, length), len(starts))
    rows = starts[:, None] + np.arange(length)
    if length < _LONG or (np.diff(np.sort(starts)) < length // 2).sum() > len(starts) // 2:
        return read_rows(source, rows)
    # Most of these windows hardly overlap, so it would not pay to look for repeated rows.
    return cut_windows(read_columns(source, rows.ravel()), np.arange(rows.size).reshape(rows.shape))


def _slices_by_part(source: Concat, starts: np.ndarray, length: int) -> list[Any]:
    """Reads windows as slices of each part, except those that cross from one part to the next."""
    found = []
    ends = source.starts[source.starts.searchsorted(starts, side="right")]
    crosses = starts + length > ends
    within, across = np.flatnonzero(~crosses), np.flatnonzero(crosses)
    # These arrays vary in size, and would evict the loader's reusable buffers.
    with Buffers().serving():
        for number, places, own in chunks.split(source.starts, starts[within]):
            found.append((within[places], read_slices(source.sources[number], own, length)))
        if len(across):
            found.append((across, read_rows(source, starts[across, None] + np.arange(length))))
    return found


def read_rows(source: Source, rows: np.ndarray) -> Any:
    """Columns whose first two axes are those of `rows`: the windows, and the rows of each."""
    if isinstance(source, Columns) and source.holds_no_objects:
        return source.take(rows)
    distinct, places = np.unique(rows, return_inverse=True)
    return cut_windows(read_columns(source, distinct), places.reshape(rows.shape))


def read_rows_by_key(source: Source, rows: Mapping[Any, np.ndarray]) -> dict[Any, Any]:
    """Like `read_rows` for each key, with one read of the rows that any key needs."""
    distinct, places = np.unique(np.hstack(list(rows.values())), return_inverse=True)
    columns = read_columns(source, distinct, list(rows))
    ends = np.cumsum([x.shape[1] for x in rows.values()])
    by_key = np.hsplit(places.reshape(-1, ends[-1]), ends[:-1])
    return {key: cut_windows(columns[key], own) for key, own in zip(rows, by_key, strict=True)}


def read_columns(
    source: Source, rows: np.ndarray, keys: Sequence[Any] | None = None, option: str = "length"
) -> Any:
    """These rows as a pytree of columns, with only the `keys` that the user gave in `option`.

    A column holds objects if its values differ in shape or dtype.
    """
    result = results.settled(source.read(rows.copy()), len(rows))
    if not isinstance(result, list):
        return jax.tree.map(restack, _pick(result, keys, option))
    for row, record in zip(rows.tolist(), result, strict=True):
        if record is FILTERED:
            raise MismatchError(
                f"row {row} is filtered out, which would leave a hole in a window. Filter the "
                "windows and not their rows, or choose the rows with hl.subset."
            )
    records = [_pick(record, keys, option) for record in result]
    treedef: Any = jax.tree.structure(plain(records[0]), is_leaf)
    try:
        leaves = list(map(treedef.flatten_up_to, records))
    except (ValueError, TypeError):
        leaves = [_flatten_like(treedef, x, row) for x, row in zip(records, rows, strict=True)]
    return treedef.unflatten(map(as_column, zip(*leaves, strict=True)))


def _pick(value: Any, keys: Sequence[Any] | None, option: str) -> Any:
    if keys is None:
        return value
    check_keys(value, keys, option)
    return {key: value[key] for key in keys}


def check_keys(value: Any, keys: Sequence[Any], option: str) -> None:
    """Raises unless a record, or a pytree of columns, has the keys that `option` names."""
    names = getattr(getattr(value, "dtype", None), "names", None)
    if not isinstance(value, Mapping | tuple) and not names:
        raise MismatchError(
            f"{option} names the key {keys[0]!r}, but the source's records have no keys. Pass a "
            "source whose records are dicts."
        )
    known = names or (range(len(value)) if isinstance(value, tuple) else value)
    if missing := [key for key in keys if key not in known]:
        raise MismatchError(
            f"{option} names the key {missing[0]!r}, but the source's records have the keys "
            f"{list(known)}."
        )


def _flatten_like(treedef: Any, record: Any, row: int) -> list[Any]:
    """Flattens a record that holds mappings other than dicts, which JAX takes for leaves."""
    leaves, own = jax.tree.flatten(plain(record), is_leaf)
    if own != treedef:
        raise MismatchError(
            f"row {row} has the structure {own}, but an earlier row has {treedef}. Give every row "
            "the same keys, with hl.mapped."
        )
    return leaves
