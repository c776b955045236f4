"""A Hugging Face dataset whose batches are gathered from its Arrow table."""

import functools
import sys
from typing import Any

import jax
import numpy as np

from hybrid_loader._core import internals
from hybrid_loader._formats.arrow_tables import ArrowTable
from hybrid_loader._formats.datasets import Records
from hybrid_loader._formats.hugging_face import types_with_nulls
from hybrid_loader._sources.old import Empty

_FLOATS = {None: np.float64, "numpy": np.float32, "torch": np.float32, "jax": np.float32}
"""What each format makes of any float. All make an int64 of any integer."""
_NUMBERS = {"bool", "float32", "float64", "int8", "int16", "int32", "int64"}
_NUMBERS |= {"uint8", "uint16", "uint32"}
_TEXT, _BYTES = {"string", "large_string"}, {"binary", "large_binary"}


class ArrowDataset(Records):
    """Its records come from the dataset, and its batches hold just what those would."""

    can_gather = True

    def __init__(self, dataset: Any) -> None:
        super().__init__(dataset)
        self._x64 = jax.config.read("jax_enable_x64")

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrowDataset, (self._dataset,)

    @functools.cached_property
    def _rows(self) -> tuple[ArrowTable, np.ndarray | None, Any]:
        dataset, form = self._dataset, self._dataset.format
        table = ArrowTable(dataset.data.table.select(list(dict.fromkeys(form["columns"]))))
        return table, internals.table_rows(dataset), _FLOATS[form["type"]]

    def lengths_of(self, indices: np.ndarray) -> np.ndarray | None:
        table, rows, _ = self._rows
        return table.lengths_of(indices if rows is None else rows[indices].astype(np.int64))

    def gather(self, indices: np.ndarray, empty: Empty) -> Any:
        table, rows, floats = self._rows

        def formatted(leaf: np.ndarray) -> np.ndarray:
            if 0 in leaf.shape:  # An empty list does not show how deep it is nested.
                leaf = leaf.reshape(leaf.shape[: leaf.shape.index(0) + 1])
            if leaf.dtype == np.int32 and not (self._x64 or jax.config.read("jax_enable_x64")):
                return leaf  # As an int64, it would only be narrowed again.
            dtype = {"f": floats, "i": np.int64, "u": np.int64}.get(leaf.dtype.kind, leaf.dtype)
            with np.errstate(over="ignore"):
                return leaf.astype(dtype, copy=False)

        batch = table.gather(indices if rows is None else rows[indices], empty)
        return jax.tree.map(formatted, batch)


def can_gather(dataset: Any) -> bool:
    """True if its features and format only hand on what the table holds."""
    form = dataset.format
    if form["type"] not in _FLOATS or form["format_kwargs"] or form["output_all_columns"]:
        return False
    names, features = form["columns"], dataset.features
    return (
        bool(names)
        and all(_is_plain(features[name], form["type"] is None) for name in names)
        and not any(types_with_nulls(dataset))
    )


def _is_plain(feature: Any, as_python: bool) -> bool:
    """The array formats treat structs by other rules, and drop the zeros that end bytes."""
    datasets, kind = sys.modules["datasets"], type(feature)
    if kind is dict:
        return as_python and bool(feature) and all(_is_plain(x, True) for x in feature.values())
    if kind.__module__.startswith("datasets.") and kind.__name__ in ("List", "LargeList"):
        return type(feature.feature) is not dict and _is_plain(feature.feature, as_python)
    if kind in (datasets.Array2D, datasets.Array3D, datasets.Array4D, datasets.Array5D):
        return feature.dtype in _NUMBERS
    if kind is datasets.Value:
        return feature.dtype in _NUMBERS | _TEXT | (_BYTES if as_python else set())
    return kind is datasets.ClassLabel
