"""A Hugging Face dataset that is read from its Arrow table, in the dtypes of its format."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from hybrid_loader._core import buffers, internals
from hybrid_loader._formats import hugging_face
from hybrid_loader._formats.arrow_tables import ArrowTable
from hybrid_loader._schema.arrow_values import objects
from hybrid_loader._sources.source import Source


class _PythonColumn(np.ndarray):
    """A column whose rows come as the default format gives them: as Python's lists and numbers.

    Code that was written for a dataset relies on that. For example, `record["ids"] + [eos]`
    appends to a list, but would add to each item of an array.
    """

    floats: Any = np.float64
    """The dtype that this format gives to floats. Every format gives int64 to integers."""
    sequence: Any = list
    """The container that this format uses for a list of anything but numbers."""

    def __iter__(self) -> Iterator[Any]:
        return map(self._value, np.asarray(self))

    @classmethod
    def cast(cls, array: np.ndarray) -> np.ndarray:
        """The array in the format's dtype, unless that would change an integer."""
        if array.dtype.kind == "f":
            return array.astype(cls.floats, copy=False)
        if array.dtype.kind in "iu" and (array.dtype != np.uint64 or (array < 2**63).all()):
            return array.astype(np.int64, copy=False)
        return array

    @classmethod
    def _value(cls, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
            return cls._numbers(value)
        if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
            return cls.sequence(list(map(cls._value, value)))
        if isinstance(value, dict):
            return {key: cls._value(item) for key, item in value.items()}
        return value

    @classmethod
    def _numbers(cls, value: Any) -> Any:
        return value.tolist()


class _NumpyColumn(_PythonColumn):
    floats = np.float32
    sequence = staticmethod(objects)

    @classmethod
    def _numbers(cls, value: Any) -> Any:
        return cls.cast(value)


class _TorchColumn(_PythonColumn):
    floats = np.float32

    @classmethod
    def _numbers(cls, value: Any) -> Any:
        import torch

        return torch.tensor(np.asarray(cls.cast(value)))


class _JaxColumn(_PythonColumn):
    floats = np.float32

    @classmethod
    def _numbers(cls, value: Any) -> Any:
        value = cls.cast(value)
        narrow = value.astype(jax.dtypes.canonicalize_dtype(value.dtype))
        # JAX would wrap an integer that does not fit. Keep it in NumPy, so that batching raises.
        wraps = value.dtype.kind in "iu" and (narrow != value).any()
        return value if wraps else jax.numpy.asarray(narrow)


_FORMATS = {None: _PythonColumn, "numpy": _NumpyColumn, "torch": _TorchColumn, "jax": _JaxColumn}


class ArrowDataset(Source):
    """A dataset for which `only_reads_its_table` is true."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._format = dataset, _FORMATS[dataset.format["type"]]
        self._x64 = jax.config.read("jax_enable_x64")

    def __getstate__(self) -> dict[str, Any]:
        """A dataset that lies in files pickles as their paths, but its table would not."""
        return {name: vars(self)[name] for name in ("_dataset", "_format", "_x64")}

    def __len__(self) -> int:
        return len(self._dataset)

    @property
    def table_bytes(self) -> int:
        return int(self._dataset.data.nbytes)

    def read(self, indices: np.ndarray) -> Any:
        return jax.tree.map(self._formatted, self._table.read(self._table_rows(indices)))

    def lengths_of(self, indices: np.ndarray) -> np.ndarray | None:
        return self._table.lengths_of(self._table_rows(indices))

    def _hl_only_key(self, key: Any) -> Source | None:
        narrowed = hugging_face.only_column(self._dataset, key)
        return None if narrowed is None else ArrowDataset(narrowed)

    @functools.cached_property
    def _table(self) -> ArrowTable:
        names = list(dict.fromkeys(self._dataset.format["columns"]))
        return ArrowTable(self._dataset.data.table.select(names))

    @functools.cached_property
    def _mapping(self) -> np.ndarray | None:
        """The table's row for each record, if `shuffle`, `select` or `filter` has changed them."""
        return internals.table_rows(self._dataset)

    def _table_rows(self, indices: np.ndarray) -> np.ndarray:
        return indices if self._mapping is None else self._mapping[indices].astype(np.int64)

    def _formatted(self, column: np.ndarray) -> np.ndarray:
        is_new = buffers.is_new(column)
        if 0 in column.shape:  # An empty list does not show how deeply it is nested.
            column = column.reshape(column.shape[: column.shape.index(0) + 1])
        x64 = self._x64 or jax.config.read("jax_enable_x64")
        # Without x64, batching narrows these to 32 bits anyway, and refuses one that overflows.
        if x64 or column.dtype not in (np.int32, np.float32, np.float64):
            column = self._format.cast(column)
        column = column.view(self._format)
        return buffers.mark_new(column) if is_new else column


def only_reads_its_table(dataset: Any) -> bool:
    """True unless its format or one of its features decodes or transforms what the table holds."""
    form = dataset.format
    if form["type"] not in _FORMATS or form["format_kwargs"] or form["output_all_columns"]:
        return False
    return bool(form["columns"]) and all(_is_plain(dataset.features[x]) for x in form["columns"])


def _is_plain(feature: Any) -> bool:
    datasets = sys.modules["datasets"]
    if isinstance(feature, dict):
        return all(map(_is_plain, feature.values()))
    if isinstance(feature, datasets.List | datasets.LargeList):
        return _is_plain(feature.feature)
    arrays = datasets.Array2D, datasets.Array3D, datasets.Array4D, datasets.Array5D
    is_stored = type(feature) in (
        datasets.Value,
        datasets.ClassLabel,
        datasets.Translation,
        *arrays,
    )
    return is_stored or getattr(feature, "decode", None) is False
