"""Reading the records that are to be packed, and finding the lengths of one."""

import numbers
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from hybrid_loader._core.errors import FILTERED, MismatchError, Raised
from hybrid_loader._sources.reading import read_records
from hybrid_loader._sources.source import Source

_NO_SCALARS = list, str, bytes

Keys = list[str] | None
"""The sorted keys of `length` if that is a dict, and None if all arrays share one length."""


def as_dict(record: Any) -> Mapping[Any, Any]:
    if type(record) is Raised:
        raise record.error
    if type(record) is dict or (type(record) is not np.ndarray and isinstance(record, Mapping)):
        return record
    if isinstance(record, tuple) and record and np.ndim(record[0]):
        raise MismatchError(
            "hl.pack needs an array or a dict of arrays, but it is a tuple of arrays. Give each a "
            "key with hl.mapped."
        )
    return {"tokens": () if record is FILTERED else record}


def is_scalar(value: Any) -> bool:
    """True for a number, and for an array or a tensor with no axis."""
    if isinstance(value, _NO_SCALARS):
        return False
    return value.shape == () if hasattr(value, "shape") else isinstance(value, numbers.Complex)


def lengths_in(record: Any, keys: Keys) -> list[int]:
    """The length of each of the keys. With no keys, the one length that its arrays share."""
    if record is FILTERED:
        return [0] * (len(keys) if keys else 1)
    values = as_dict(record)
    found = {key: _length(key, x) for key, x in values.items() if not is_scalar(x)}
    if keys:
        if missing := [key for key in keys if key not in values]:
            raise MismatchError(
                f"length has the key {missing[0]!r}, but the record has only {list(values)}."
            )
        if others := [key for key in found if key not in keys]:
            raise MismatchError(
                f"it has an array under {others[0]!r}, but length has only the keys {keys}. Give "
                "that key a length too, or drop it with hl.mapped."
            )
        return [found.get(key, 1) for key in keys]
    if values and not found:
        raise _not_an_array(*next(iter(values.items())))
    if len(set(found.values())) > 1:
        raise MismatchError(
            f"hl.pack needs arrays of one length, but they have the lengths {found}. Pass length "
            "as a dict, with a length for each key, or mend the record with hl.mapped."
        )
    return [max(found.values(), default=0)]


def _length(key: Any, value: Any) -> int:
    if value is None:
        raise MismatchError(
            f"hl.pack needs arrays, but its {key!r} is None. Give a null an empty list, as "
            "with hl.parquet's fill, and check that hl.mapped's function returns its result."
        )
    if not (isinstance(value, list | tuple) or len(getattr(value, "shape", ()))):
        raise _not_an_array(key, value)
    return len(value)


def _not_an_array(key: Any, value: Any) -> MismatchError:
    return MismatchError(
        f"hl.pack needs an array or a dict of arrays, but its {key!r} has the type "
        f"{type(value).__name__}. Tokenise, convert or drop it with hl.mapped, or read "
        "fewer columns."
    )


def by_key(records: list[Any]) -> dict[Any, list[Any]]:
    """Each key's values. It is empty unless all records are arrays, or dicts of the same keys."""
    kinds = set(map(type, records))
    if kinds <= {np.ndarray, list}:
        return {"tokens": records}
    if kinds != {dict} or len(set(map(len, records))) > 1:
        return {}
    try:
        return {key: list(map(operator.itemgetter(key), records)) for key in records[0]}
    except KeyError:
        return {}


def read_until_failure(source: Source, indices: np.ndarray) -> list[Any]:
    """The records up to and including the first `Raised`, since in an outage each read is slow."""
    records = []
    for record in read_records(source, indices):
        records.append(record)
        if type(record) is Raised:
            break
    return records
