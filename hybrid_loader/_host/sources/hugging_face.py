"""What a Hugging Face dataset does to records that it formats together."""

import sys
from typing import Any


def mixes_records(dataset: Any) -> bool:
    """True if what it gives for a record may depend on the others in the same call.

    A `with_transform` sees them all, and in an array format one null makes floats of all.
    """
    datasets: Any = sys.modules.get("datasets")
    if not hasattr(datasets, "Dataset") or datasets.Dataset not in type(dataset).__mro__:
        return False
    kind = dataset.format["type"]
    if kind in (None, "custom"):
        return kind == "custom"
    return any(_has_nulls(chunk) for column in dataset.data.columns for chunk in column.chunks)


def _has_nulls(array: Any) -> bool:
    if array.null_count:
        return True
    array = getattr(array, "storage", array)
    inner = array.flatten() if hasattr(array, "flatten") else []
    return any(map(_has_nulls, inner if isinstance(inner, list) else [inner]))
