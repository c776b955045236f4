"""Refusing zarr and HDF5 arrays whose stored numbers are not their values."""

import base64
import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np


def refuse_encoded(array: Any, name: str) -> None:
    """Raises if the array is scaled or has a fill value, which only xarray and netCDF decode."""
    attributes = getattr(array, "attrs", None)
    if not isinstance(attributes, Mapping) or array.dtype.kind not in "iuf":
        return
    used = [
        key
        for key, neutral in (("scale_factor", 1), ("add_offset", 0))
        if key in attributes and np.any(np.asarray(attributes[key]) != neutral)
    ]
    missing = {key: attributes.get(key) for key in ("_FillValue", "missing_value")}
    if "_ARRAY_DIMENSIONS" in attributes and missing["_FillValue"] is None:
        # In zarr's format 2, xarray stores it as the array's `fill_value`, not as an attribute.
        missing["_FillValue"] = getattr(array, "fill_value", None)
    used += [key for key, value in missing.items() if _is_a_number(value)]
    if used:
        raise ValueError(
            f"{name} has {' and '.join(used)}, so its stored numbers are not its values. Open it "
            "with xarray.open_zarr or xarray.open_dataset, which decode them, and pass the "
            "result. To get the stored numbers, pass array[:], or delete those attributes."
        )


def _is_a_number(fill: Any) -> bool:
    """False for None and NaN, neither of which can be taken for a value."""
    with contextlib.suppress(ValueError, TypeError):
        if isinstance(fill, str) and fill.endswith("="):  # How xarray writes a float in zarr.
            fill = np.frombuffer(base64.b64decode(fill), "<f8")
        return not np.isnan(np.asarray(fill, float)).all()
    return False
