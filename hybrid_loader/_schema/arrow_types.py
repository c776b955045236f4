"""Which Arrow types can be read, and the common type of a column that differs between files."""

from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

_LISTS = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType
_TEXT = pa.string(), pa.large_string(), pa.string_view()
_BYTES = pa.binary(), pa.large_binary(), pa.binary_view()
_UNITS = "s", "ms", "us", "ns"


def is_list(kind: Any) -> bool:
    return isinstance(kind, _LISTS) and not types.is_map(kind)


def is_number(kind: Any) -> bool:
    return types.is_integer(kind) or types.is_floating(kind)


def is_text(kind: Any) -> bool:
    return kind in _TEXT or kind in _BYTES


def bare(kind: Any) -> Any:
    """The type of the values, without any dictionary encoding or extension type."""
    if isinstance(kind, pa.BaseExtensionType):
        return bare(kind.storage_type)
    return bare(kind.value_type) if types.is_dictionary(kind) else kind


def innermost(kind: Any) -> Any:
    """The type of the items inside any depth of nested lists."""
    kind = bare(kind)
    return innermost(kind.value_type) if is_list(kind) else kind


def check_readable(kind: Any, name: str) -> None:
    """Raises if the type has no NumPy equivalent. `name` names the column in the error."""
    order = getattr(kind, "permutation", None) or []
    inner = bare(kind)
    unknown = types.is_union(inner) or types.is_interval(inner) or types.is_run_end_encoded(inner)
    if unknown or order != sorted(order):
        raise TypeError(f"{name} holds {kind}, which has no NumPy form. Cast it, or leave it out.")
    fields = [inner.field(number) for number in range(inner.num_fields)]
    if len({field.name for field in fields}) < len(fields):
        raise ValueError(f"{name} has two fields with the same name. Rename one of them.")
    for field in fields:
        check_readable(field.type, name)


def plain(kind: Any) -> Any:
    """The equivalent type with 64-bit offsets, and no dictionary, view or extension type."""
    kind = bare(kind)
    if kind in _TEXT:
        return pa.large_string()
    if kind in _BYTES or types.is_fixed_size_binary(kind):
        return pa.large_binary()
    if types.is_struct(kind):
        return pa.struct([(field.name, plain(field.type)) for field in kind])
    return pa.large_list(plain(kind.value_type)) if is_list(kind) else kind


def common(first: Any, second: Any) -> Any:
    """A type that can hold the values of both types. Raises TypeError if there is none.

    For an integer type and a float type it is a float type, so the caller must check that the cast
    rounds no integer.
    """
    if first == second or types.is_null(second):
        return first
    if types.is_null(first):
        return second
    first, second = both = plain(first), plain(second)
    if first == second:
        return first
    if all(map(is_list, both)):
        return pa.large_list(common(first.value_type, second.value_type))
    if all(map(types.is_struct, both)) and set(first.names) == set(second.names):
        return pa.struct([(x.name, common(x.type, second.field(x.name).type)) for x in first])
    if all(map(types.is_map, both)):
        keys = common(first.key_type, second.key_type)
        return pa.map_(keys, common(first.item_type, second.item_type))
    if all(map(is_number, both)):
        wide = np.promote_types(first.to_pandas_dtype(), second.to_pandas_dtype())
        # NumPy would make floats of int64 and uint64.
        if wide.kind != "f" or any(map(types.is_floating, both)):
            return pa.from_numpy_dtype(wide)
    if all(map(types.is_decimal, both)):
        schemas = [pa.schema([("", kind)]) for kind in both]
        return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    are_instants = all(map(types.is_timestamp, both)) and bool(first.tz) == bool(second.tz)
    if are_instants or all(map(types.is_duration, both)) or all(map(types.is_time, both)):
        return max(both, key=lambda kind: _UNITS.index(kind.unit))
    raise TypeError
