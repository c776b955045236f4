"""Resolving the `pad_value` option, which says what masked rows hold."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from hybrid_loader._schema.leaf import Leaf
from hybrid_loader._schema.schema import Schema
from hybrid_loader._schema.values import OBJECT


def resolve_pad_values(pad_value: Any, schema: Schema) -> tuple[Any, ...]:
    """The pad value of each leaf, from one scalar or from scalars nested by key."""
    given = _by_keys(pad_value, ())
    used = set()
    values = []
    for leaf in schema.leaves:
        keys = tuple(map(_plain_key, leaf.path))
        prefixes = (keys[:length] for length in range(len(keys) + 1))
        prefix = next((prefix for prefix in prefixes if prefix in given), None)
        used.add(prefix)
        values.append(_fit(0 if prefix is None else given[prefix], leaf))
    if unknown := [keys for keys in given if keys not in used]:
        names = ", ".join(leaf.name for leaf in schema.leaves)
        raise ValueError(
            f"pad_value names {list(unknown[0])}, which is not a key of the batch. A batch has: "
            f"{names}."
        )
    return tuple(values)


def _by_keys(value: Any, keys: tuple[Any, ...]) -> dict[tuple[Any, ...], Any]:
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif isinstance(value, tuple | list):
        value = dict(enumerate(value))
    if not isinstance(value, Mapping):
        return {keys: value}
    found = {}
    for key, item in value.items():
        found.update(_by_keys(item, (*keys, key)))
    return found


def _plain_key(entry: Any) -> Any:
    return next(getattr(entry, field) for field in ("key", "idx", "name") if hasattr(entry, field))


def _fit(value: Any, leaf: Leaf) -> Any:
    if leaf.dtype == OBJECT:
        return value if isinstance(value, str | bytes) else ""
    if leaf.dtype.kind in "mM":
        is_time = isinstance(value, np.datetime64 | np.timedelta64)
        return np.array(value if is_time else "NaT", leaf.dtype)[()]
    wanted = np.asarray(value)
    if not wanted.ndim and wanted.dtype.kind in "biufV":
        with np.errstate(all="ignore"):
            stored = wanted.astype(leaf.dtype)
        if leaf.dtype.kind in "biu":
            if stored.item() == wanted.item():
                return stored[()]
        elif np.isfinite(stored) == np.isfinite(wanted):
            return stored[()]
    raise ValueError(
        f"pad_value {value!r} does not fit {leaf.name}, whose dtype is {leaf.dtype}. Give "
        "a scalar that does, or set it by key, as in pad_value={'label': -1}."
    )
