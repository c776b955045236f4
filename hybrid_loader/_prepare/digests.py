"""A digest of encoded records, which names the Parquet files and identifies a function's results.

Prepared folders store these digests, so they must never change.
"""

import hashlib
import json
from typing import Any

import numpy as np
import pyarrow as pa

from hybrid_loader._prepare import forms
from hybrid_loader._prepare.encoding import Encoded
from hybrid_loader._schema import arrow_values


def digest_of(encoded: Encoded) -> str:
    """It covers the values and not their stored bytes, which vary with the version of Arrow."""
    digest = hashlib.sha256(json.dumps([encoded.form, encoded.empty_shapes]).encode())
    _add_values(digest, encoded.array)
    return digest.hexdigest()[:32]


def _add_values(digest: Any, array: Any) -> None:
    digest.update(np.flatnonzero(array.is_null()).astype("<i8") if array.null_count else b"-")
    if array.null_count == len(array):
        return
    array = array.drop_null() if array.null_count else array
    if pa.types.is_struct(array.type):
        for field in array.flatten():
            _add_values(digest, field)
    elif pa.types.is_list(array.type):
        digest.update(arrow_values.lengths(array).astype("<i8"))
        _add_values(digest, array.flatten())
    elif array.type in forms.TEXT.values():
        _, offsets, data = array.buffers()
        edges = np.frombuffer(offsets, np.int32)[array.offset :][: len(array) + 1]
        digest.update(np.diff(edges).astype("<i8"))
        digest.update(memoryview(data or b"")[edges[0] : edges[-1]])
    else:
        digest.update(array.to_numpy(zero_copy_only=False).view(np.uint8))
