"""The fingerprints of combined sources. Checkpoints hold them, so they must never change."""

import enum
import hashlib
import json
import numbers
import pathlib
from typing import Any


def fingerprint_of(values: list[Any]) -> str:
    """A digest of strings, integers, None and lists of those."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def stable_name(key: Any) -> Any:
    """The key of a part, in a form that is the same in every process. None if it has none."""
    if isinstance(key, enum.Enum):
        return key.name
    if isinstance(key, str):
        return str(key)
    if isinstance(key, numbers.Integral):
        return int(key)
    if isinstance(key, float):
        return key.hex()
    if isinstance(key, bytes):
        return list(key)
    if isinstance(key, pathlib.PurePath):
        return key.name
    return list(map(stable_name, key)) if isinstance(key, tuple) else None
