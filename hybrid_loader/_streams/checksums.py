"""Checksums of a stream's records, which show whether a second reading gives the same ones.

Checkpoints hold these checksums, so what `extend` computes must never change.
"""

import array
import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import marshal
import os
import sys
import uuid
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from numpy import ndarray

from hybrid_loader._core.copies import attribute_names, copy_record

SCALARS = frozenset({bool, int, float, complex, str, type(None)})
_AS_TEXT = range, datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID
_PLACES = frozenset({"__url__", "__local_path__"})
"""WebDataset's keys for a shard's location, which may differ on the machine that resumes."""
_WHOLE_BYTES = 2**22
"""A larger array may be a mapped file, so only `_SAMPLED` of its values are read."""
_SAMPLED = 1024
_SMALL = 1024
"""For a value of up to this many bytes, a call of `crc32` costs more than joining the bytes."""
_PAGE = 256


def extend(checksum: int, value: Any, in_object: bool = False) -> int:
    """Extends a CRC-32 with one more record.

    For an object of an unknown class, the public attributes are hashed. Long lists and further
    unknown objects among those attributes are ignored, since they may hold the whole dataset.
    """
    kind = type(value)
    if kind in SCALARS or (kind is list and set(map(type, value)) <= SCALARS):
        return zlib.crc32(marshal.dumps(value, 2), checksum)
    if kind is ndarray and value.nbytes <= _WHOLE_BYTES and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes(), checksum)
    if kind is bytes or kind is bytearray:
        return zlib.crc32(value, checksum)
    if kind is dict or isinstance(value, Mapping):
        for key in counted_keys(tuple(value)):
            checksum = extend(checksum, value[key], in_object)
        return checksum
    items = value if isinstance(value, tuple | list | collections.deque) else _contents(value)
    if items is None:
        items, in_object = () if in_object else _attributes(value), True
    for item in items:
        checksum = extend(checksum, item, in_object)
    return checksum


def copy_and_extend(checksum: int, record: Any) -> tuple[Any, int]:
    """`copy_record` and `extend` in one loop, which is faster for a flat dict or tuple."""
    kind = type(record)
    keys: Sequence[Any]
    if kind is dict:
        copied, keys = record.copy(), counted_keys(tuple(record))
        if len(keys) < len(record):
            copied.update((key, copy_record(record[key])) for key in _PLACES & record.keys())
    elif kind is tuple:
        copied, keys = list(record), range(len(record))
    else:
        return copy_record(record), extend(checksum, record)
    pieces = []
    for key in keys:
        value = record[key]
        if type(value) in SCALARS:
            pieces.append(marshal.dumps(value, 2))
        elif type(value) is ndarray and value.nbytes <= _SMALL and not value.dtype.hasobject:
            copied[key] = value.copy("K")
            pieces.append(value.tobytes())
        else:
            copied[key] = copy_record(value)
            pieces, checksum = [], extend(zlib.crc32(b"".join(pieces), checksum), value)
    return copied if kind is dict else tuple(copied), zlib.crc32(b"".join(pieces), checksum)


@functools.lru_cache(64)
def counted_keys(keys: tuple[Any, ...]) -> list[Any]:
    """The keys to hash, sorted because their order may differ between processes."""
    return sorted((key for key in keys if key not in _PLACES), key=str)


def _contents(value: Any) -> list[Any] | None:
    """The values to hash for an object, or None if its class is unknown."""
    if type(value) is np.clongdouble:  # As an array, its imaginary part has arbitrary padding.
        return [value.real, value.imag]
    if isinstance(value, ndarray | np.generic):
        values = np.asarray(value)
        if values.nbytes > _WHOLE_BYTES:
            values = values.flat[:: max(1, values.size // _SAMPLED)]
        return values.ravel().tolist() if values.dtype.hasobject else [values.tobytes()]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested:
            return []
        return [value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()]
    if (image := sys.modules.get("PIL.Image")) and isinstance(value, image.Image):
        if getattr(value, "fp", None) is None:  # Hash the pixels only if they are decoded already.
            return [value.tobytes()]
        return [value.size, os.path.basename(getattr(value, "filename", ""))]
    if isinstance(value, jax.Array):
        return [np.asarray(value)] if isinstance(value.dtype, np.dtype) else []
    if isinstance(value, os.PathLike):  # Its folder may differ on the machine that resumes.
        return [os.path.basename(value)]
    if isinstance(value, set | frozenset):
        return sorted(extend(0, item, True) for item in value)
    if isinstance(value, enum.Enum):
        return [value.name]
    if isinstance(value, (*_AS_TEXT, str, bytes, int, float)):
        return [str(value)]
    if isinstance(value, array.array | memoryview):
        return [value.tobytes()]
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return _table_contents(value)


def _table_contents(value: Any) -> list[Any] | None:
    if (pa := sys.modules.get("pyarrow")) and isinstance(value, pa.Table | pa.RecordBatch):
        return [column.to_pylist() for column in value.columns]
    if type(value).__module__.partition(".")[0] in ("pandas", "polars"):
        return [value.to_numpy()] if hasattr(value, "to_numpy") else []
    return None


def _attributes(value: Any) -> list[Any]:
    names = sorted(map(str, attribute_names(value)))
    public = (getattr(value, x, None) for x in names if not x.startswith("_"))
    return [x for x in public if not isinstance(x, list | tuple | dict) or len(x) <= _SAMPLED]


class Checksums:
    """The running checksum of one reading of a stream, stored at the end of each batch."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self._pages: dict[int, array.array[int]] = {}
        self.furthest = 0

    def at(self, position: int) -> int | None:
        page, place = divmod(position // self._batch_size, _PAGE)
        found = self._pages[page][place] if page in self._pages else -1
        return None if found < 0 or position % self._batch_size else found

    def put(self, position: int, checksum: int) -> None:
        page, place = divmod(position // self._batch_size, _PAGE)
        if not position % self._batch_size:
            if page not in self._pages:
                self._pages[page] = array.array("q", [-1]) * _PAGE
            self._pages[page][place], self.furthest = checksum, max(self.furthest, position)
