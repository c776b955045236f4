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
"""So many stand for all the labels of a coordinate that holds Python's objects."""


def is_xarray(value: Any) -> bool:
    module = sys.modules.get("xarray")
    return isinstance(value, tuple(getattr(module, x, ()) for x in ("DataArray", "Dataset")))


def to_columns(value: Any) -> Any:
    """An array for a `DataArray`, and a dict of them for the data variables of a `Dataset`."""
    if not isinstance(value, sys.modules["xarray"].Dataset):
        if not value.dims:
            raise ValueError("the DataArray has no dimensions, but its first must number the rows.")
        return _to_array(value.variable)
    _check_first_dimension({name: x.dims for name, x in value.data_vars.items()})
    return {name: _to_array(x.variable) for name, x in value.data_vars.items()}


def fingerprint(value: Any) -> str:
    """Of the variables' names and shapes and of the coordinates, which opening has read anyway.

    Checkpoints hold it, so it must never change.
    """
    variables = getattr(value, "data_vars", None) if hasattr(type(value), "data_vars") else None
    shapes = [
        (str(x.name), x.shape) for x in ([value] if variables is None else variables.values())
    ]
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


def _check_first_dimension(dims: dict[Any, tuple[Any, ...]]) -> None:
    if not dims:
        raise ValueError("the Dataset has no data variables. A loader needs at least one.")
    firsts = collections.Counter(x[0] for x in dims.values() if x)
    if not firsts:
        raise ValueError("no variable of the Dataset has a dimension to number the rows.")
    later = {name for x in dims.values() for name in x[1:]}
    shared = set.intersection(*map(set, dims.values()))
    # The likeliest to be meant. If the variables agree, there is only one.
    first = max(firsts, key=lambda name: (name in shared, name not in later, firsts[name]))
    if lacking := [name for name, x in dims.items() if first not in x]:
        raise ValueError(
            f"the Dataset is read along {first!r}, but the variables {lacking} lack that "
            f"dimension. Leave them out with .drop_vars({lacking}), or repeat each for every row "
            f"with .expand_dims({{{first!r}: data.sizes[{first!r}]}})."
        )
    if moved := [name for name, x in dims.items() if x[0] != first]:
        raise ValueError(
            f"every variable of the Dataset must start with the same dimension, but {moved} do "
            f"not start with {first!r}. Put the one to read along first, as in "
            f".transpose({first!r}, ...)."
        )


def _label_bytes(labels: Any) -> bytes:
    """The same whatever width of numbers or unit of time xarray has chosen."""
    kind = labels.dtype.kind if isinstance(labels.dtype, np.dtype) else "O"
    if kind in "mM":
        return labels.to_numpy().astype(f"<{kind}8[us]").tobytes()
    if kind in "biuf":
        return labels.to_numpy().astype("<f8" if kind == "f" else "<i8").tobytes()
    some = labels[:: max(1, labels.size // _LABELS)] if labels.dims else labels
    items = some.to_numpy().ravel().tolist()
    return ascii([list(map(str, x)) if isinstance(x, tuple) else str(x) for x in items]).encode()
