"""xarray's `DataArray` and `Dataset`, as arrays that are read and decoded a few rows at a time.

This module never imports xarray: an object can only be one of its classes if the user has.
"""

import collections
import datetime
import hashlib
import sys
from typing import Any

import numpy as np

from hybrid_loader._core import internals
from hybrid_loader._schema.tables import as_one_array

_LABELS = 2**12
"""The fingerprint samples at least this many labels of a coordinate of strings or objects."""


def is_xarray(value: Any) -> bool:
    module = sys.modules.get("xarray")
    return isinstance(value, tuple(getattr(module, x, ()) for x in ("DataArray", "Dataset")))


def is_dataset(value: Any) -> bool:
    return isinstance(value, sys.modules["xarray"].Dataset)


def to_columns(value: Any) -> Any:
    """An array for a `DataArray`, and a dict of them for the data variables of a `Dataset`."""
    first_dimension(value)
    if not is_dataset(value):
        return _to_array(value.variable)
    return {name: _to_array(x.variable) for name, x in value.data_vars.items()}


def first_dimension(value: Any) -> Any:
    """The dimension that numbers the rows. It raises unless every variable starts with that one.

    The error does not guess which is meant: `(time, lat)` beside `(lat,)` could be read either way.
    """
    if not is_dataset(value):
        if not value.dims:
            raise ValueError("the DataArray has no dimensions, but its first must number the rows.")
        return value.dims[0]
    names = collections.defaultdict(list)
    for name, variable in value.data_vars.items():
        names[variable.dims[:1]].append(name)
    if not any(names):
        raise ValueError("the Dataset has no data variables with a dimension to number the rows.")
    if len(names) > 1:
        found = "; ".join(f"{repr(x[0]) if x else 'none'} for {own}" for x, own in names.items())
        raise ValueError(
            "every variable of the Dataset must start with the dimension that numbers the rows, "
            f"but their first dimensions are: {found}. Leave out those that lack it with "
            ".drop_vars, or repeat them with .expand_dims. If they have it in another place, use "
            ".transpose(dimension, ...)."
        )
    return next(iter(names))[0]


def fingerprint(value: Any) -> str:
    """A digest of the variables' names and shapes, and of the coordinates that opening has read.

    Checkpoints store it, so it must never change.
    """
    variables = value.data_vars.values() if is_dataset(value) else [value]
    shapes = [(str(x.name), x.shape) for x in variables]
    found = hashlib.sha256(repr(sorted(shapes)).encode())
    for name in sorted(value.coords, key=str):
        labels = value.coords[name].variable
        if name in value.dims or not labels.dims:  # Other coordinates may be large, and unread.
            found.update(f"{name}:".encode() + _label_bytes(labels))
    return found.hexdigest()[:32]


class LazyVariable:
    """Gives the rows of a variable whose values are in a file, or are computed by Dask."""

    def __init__(self, variable: Any) -> None:
        self._variable, self.shape, self.dtype = variable, variable.shape, variable.dtype
        self.attrs: dict[str, Any] = {}
        """Empty, since the values are decoded already."""
        self.chunk_sizes = _chunk_sizes(variable)
        """The number of rows in every chunk, or a tuple with the number in each, or None."""

    def __getitem__(self, which: slice | np.ndarray) -> np.ndarray:
        rows = self._variable[which]
        if rows.chunks is not None and (dask := sys.modules.get("dask")):
            # The loader has threads of its own, so Dask needs none unless the user asks for them.
            rows = rows.compute(scheduler=dask.config.get("scheduler", None) or "synchronous")
        values = rows.to_numpy()
        return values.astype(object) if self.dtype == object else values


def _to_array(variable: Any) -> Any:
    if not isinstance(variable.dtype, np.dtype):  # It is pandas', such as times with a zone.
        return as_one_array(variable.to_index())
    if not internals.is_loaded(variable):
        return LazyVariable(variable)
    values = variable.to_numpy()
    if values.ndim == 1 and values.size and isinstance(values[0], datetime.date):
        return as_one_array(variable.to_index().infer_objects())
    return values


def _chunk_sizes(variable: Any) -> Any:
    if variable.chunks is not None:
        return tuple(map(int, variable.chunks[0]))
    stored = variable.encoding.get("preferred_chunks") or {}
    size = stored.get(variable.dims[0])
    if size is None and len(stored) == variable.ndim:  # The dimension has been renamed.
        size = next((x for name, x in stored.items() if name not in variable.dims), None)
    return int(np.max(size)) if size else None


def _label_bytes(labels: Any) -> bytes:
    """The labels as bytes that do not depend on the width of their dtype or on its time unit."""
    kind = labels.dtype.kind if isinstance(labels.dtype, np.dtype) else "O"
    if kind in "mM":
        return labels.to_numpy().astype(f"<{kind}8[us]").tobytes()
    if kind in "biuf":
        return labels.to_numpy().astype("<f8" if kind == "f" else "<i8").tobytes()
    some = labels[:: max(1, labels.size // _LABELS)] if labels.dims else labels
    items = some.to_numpy().ravel().tolist()
    return ascii([list(map(str, x)) if isinstance(x, tuple) else str(x) for x in items]).encode()
