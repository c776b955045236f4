"""What a Hugging Face dataset does to records that it formats together."""

import sys
from typing import Any

_CHANGED_BY_NULLS = "int", "uint", "bool", "list", "large_list", "fixed_size_list"


def dataset_class() -> Any:
    """None unless the user has imported it."""
    return getattr(sys.modules.get("datasets"), "Dataset", None)


def mixes_records(dataset: Any) -> bool:
    """True if what it gives for a record may depend on the others in the same call.

    A `with_transform` sees them all, and in an array format one null makes floats of all.
    """
    if dataset_class() not in type(dataset).__mro__:
        return False
    kind, names = dataset.format["type"], dataset.format["columns"]
    if kind in (None, "custom"):
        return kind == "custom"
    return any(_has_nulls(chunk) for name in names for chunk in dataset.data.column(name).chunks)


def _has_nulls(array: Any) -> bool:
    array = getattr(array, "storage", array)
    if array.null_count and str(array.type).startswith(_CHANGED_BY_NULLS):
        return True
    inner = array.flatten() if hasattr(array, "flatten") else []
    return any(map(_has_nulls, inner if isinstance(inner, list) else [inner]))
