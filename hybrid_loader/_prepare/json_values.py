"""Input records as JSON, with their exact types, so that a folder holds no pickle."""

import base64
import datetime
import decimal
from typing import Any

import numpy as np

from hybrid_loader._schema.arrow_values import objects

_AS_THEY_ARE = frozenset({type(None), bool, int, str})


def to_json(value: Any) -> Any:
    """Raises `TypeError` for a value that `from_json` would not give back exactly."""
    kind = type(value)
    if kind in _AS_THEY_ARE or (kind is float and abs(value) < float("inf")):
        return value
    if kind is list:
        return list(map(to_json, value))
    if kind is dict:
        return {"dict": [[to_json(key), to_json(item)] for key, item in value.items()]}
    if kind is tuple:
        return {"tuple": list(map(to_json, value))}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if kind in (float, decimal.Decimal, datetime.date):
        return {kind.__name__.lower(): str(value)}
    if kind is np.ndarray and value.dtype == object:
        return {"objects": list(map(to_json, value.flat)), "shape": list(value.shape)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and _has_name(value.dtype):
        found = {"array": to_json(value.tobytes()), "dtype": str(value.dtype)}
        return found | {"shape": list(value.shape) if kind is np.ndarray else None}
    raise TypeError(f"JSON cannot hold a {kind.__name__}.")


def from_json(stored: Any) -> Any:
    match stored:
        case list():
            return list(map(from_json, stored))
        case {"dict": pairs}:
            return dict(from_json(pairs))
        case {"tuple": items}:
            return tuple(from_json(items))
        case {"bytes": text}:
            return base64.b64decode(text)
        case {"float": text}:
            return float(text)
        case {"decimal": text}:
            return decimal.Decimal(text)
        case {"date": text}:
            return datetime.date.fromisoformat(text)
        case {"objects": items, "shape": shape}:
            return objects(from_json(items)).reshape(shape)
        case {"array": data, "dtype": dtype, "shape": shape}:
            flat = np.frombuffer(from_json(data), dtype).copy()
            return flat[0] if shape is None else flat.reshape(shape)
    return stored


def _has_name(dtype: np.dtype) -> bool:
    return bool(dtype.itemsize and dtype.type is not np.void and dtype.kind != "T")
