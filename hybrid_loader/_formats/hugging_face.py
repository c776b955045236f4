"""Recognising a Hugging Face dataset, and telling whether its records can be read together."""

import sys
from collections.abc import Iterator
from typing import Any

_CHANGED_BY_NULLS = "int", "uint", "bool", "list", "large_list", "fixed_size_list"


def dataset_class() -> Any:
    """`datasets.Dataset`, or None if the user has not imported that library."""
    return getattr(sys.modules.get("datasets"), "Dataset", None)


def only_column(dataset: Any, name: Any) -> Any:
    """A dataset of that column alone. None if it lacks it, or if a transform may need more."""
    if type(dataset) is not dataset_class() or dataset.format["type"] == "custom":
        return None
    return dataset.select_columns([name]) if name in dataset.format["columns"] else None


def mixes_records(dataset: Any) -> bool:
    """True if what it gives for a record may depend on the others in the same call.

    A `with_transform` function sees them all. In an array format, one null turns the integers of
    all the records into floats.
    """
    if dataset_class() not in type(dataset).__mro__:
        return False
    if (form := dataset.format["type"]) in (None, "custom"):
        return form == "custom"
    return any(kind.startswith(_CHANGED_BY_NULLS) for kind in _types_with_nulls(dataset))


def _types_with_nulls(dataset: Any) -> Iterator[str]:
    """The name of each Arrow type, at any depth of the formatted columns, that holds a null."""
    waiting = [x for name in dataset.format["columns"] for x in dataset.data.column(name).chunks]
    while waiting:
        array = waiting.pop()
        array = getattr(array, "storage", array)
        if array.null_count:
            yield str(array.type)
        inner = array.flatten() if hasattr(array, "flatten") else []
        waiting += inner if isinstance(inner, list) else [inner]
