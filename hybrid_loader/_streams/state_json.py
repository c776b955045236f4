"""Converting a Grain iterator's state to JSON values and back, without loss.

Plain JSON turns tuples into lists. `ConcatThenSplitIterDataset` then fails to recognise its own
marker for "nothing left over", and resumes with different tokens.
"""

import base64
from typing import Any

import numpy as np


def encode(value: Any) -> Any:
    """Encodes a state. Each type that JSON lacks becomes a dict whose one key starts with `$`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [encode(item) for item in value]
    if isinstance(value, tuple):
        return {"$tuple": encode(list(value))}
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray):
        return {"$array": [value.dtype.str, list(value.shape), encode(value.ravel().tolist())]}
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: encode(item) for key, item in value.items()}
        return {"$dict": encode([list(pair) for pair in value.items()])}
    raise TypeError(
        f"the stream's state holds a {type(value).__name__}, which a checkpoint cannot store. "
        "Have its get_state return dicts, lists, tuples, arrays, numbers and strings."
    )


def decode(value: Any) -> Any:
    match value:
        case {"$tuple": items}:
            return tuple(decode(items))
        case {"$bytes": text}:
            return base64.b64decode(text)
        case {"$array": [dtype, shape, items]}:
            return np.array(decode(items), dtype).reshape(shape)
        case {"$dict": pairs}:
            return dict(decode(pairs))
        case dict():
            return {key: decode(item) for key, item in value.items()}
        case list():
            return [decode(item) for item in value]
    return value
