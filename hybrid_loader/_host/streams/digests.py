"""Checksums of the records that a stream has given, which show whether it gives them again.

Checkpoints hold them, so what `extend` computes must never change.
"""

import array
import dataclasses
import marshal
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

_SCALARS = frozenset({bool, int, float, complex, str, type(None)})
_PLACES = frozenset({"__url__", "__local_path__"})
"""WebDataset's keys for where a shard lies, which may differ on the machine that resumes."""
_PAGE = 256


def extend(checksum: int, value: Any) -> int:
    """The CRC-32 of what came before and of this record. Objects of unknown kinds add nothing."""
    kind = type(value)
    if kind is np.ndarray and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes(), checksum)
    if kind in _SCALARS or (kind is list and set(map(type, value)) <= _SCALARS):
        return zlib.crc32(marshal.dumps(value, 2), checksum)
    if kind is bytes or kind is bytearray:
        return zlib.crc32(value, checksum)
    if kind is dict or isinstance(value, Mapping):
        # A set of keys may come in another order in each process.
        for key in sorted(value, key=str):
            checksum = checksum if key in _PLACES else extend(checksum, value[key])
        return checksum
    for item in value if isinstance(value, tuple | list) else _contents(value):
        checksum = extend(checksum, item)
    return checksum


def _contents(value: Any) -> list[Any]:
    if isinstance(value, np.ndarray | np.generic):
        return value.ravel().tolist() if value.dtype.hasobject else [value.tobytes()]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested:
            return []
        return [value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()]
    if (image := sys.modules.get("PIL.Image")) and isinstance(value, image.Image):
        is_lazy = getattr(value, "fp", None) is not None  # To decode it is a transform's job.
        return [value.size] if is_lazy else [value.tobytes()]
    if isinstance(value, jax.Array):
        return [np.asarray(value)] if isinstance(value.dtype, np.dtype) else []
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return []


class Digests:
    """The checksum of one reading of a stream, at the end of each batch."""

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
