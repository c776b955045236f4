"""Telling whether a source holds the data from which a folder was prepared."""

import dataclasses
import datetime
import decimal
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from hybrid_loader._combine.base import Combined, Selection, is_in_memory
from hybrid_loader._combine.fingerprints import fingerprint_of
from hybrid_loader._formats.arrow_tables import ArrowTable
from hybrid_loader._formats.datasets import RecordList
from hybrid_loader._formats.indexed_files import IndexedFiles
from hybrid_loader._formats.parquet_rows import Parquet
from hybrid_loader._prepare.encoding import size_of
from hybrid_loader._schema.values import to_array
from hybrid_loader._sources.source import Source
from hybrid_loader._storage.files import File
from hybrid_loader._storage.index_cache import portable_version

_BYTES_AT_ONCE, _RECORDS_AT_ONCE = 2**23, 2**14
_PRINTED = os.PathLike, decimal.Decimal, complex, datetime.date, datetime.time, datetime.timedelta


def source_digest(source: Source) -> str:
    """Folders hold it, so it must never change."""
    return fingerprint_of([len(source), source.fingerprint(), *map(_more_of, _origins(source))])


def file_versions(source: Source) -> str | None:
    """For files that need an index, a digest of what the storage says of them. It reads none.

    If it has not changed, nor has `source_digest`, for which a new host would scan every file.
    """
    if not isinstance(source, IndexedFiles):
        return None
    versions = list(map(_version, source.files))
    return None if None in versions else fingerprint_of([type(source).__name__, *versions])


def is_known_by_digest(source: Source) -> bool:
    """True if its fingerprint stands for its records, so that a check need not read them."""
    if isinstance(source, Combined):  # No fingerprint covers the function of `hl.mapped`.
        return isinstance(source, Selection) and all(map(is_known_by_digest, source.sources))
    return isinstance(source, IndexedFiles) or source.fingerprint() is not None


def _version(file: File) -> str | None:
    if (version := portable_version(file)) is None:
        return None
    if file.is_remote:
        return f"{os.path.basename(file.path)} {version}"
    # A copy can keep the size and the modification time of another file, but not its change time.
    return f"{file.path} {version} {os.stat(file.path).st_ctime_ns}"


def _origins(source: Source) -> Iterator[Source]:
    if isinstance(source, Combined):
        for inner in source.sources:
            yield from _origins(inner)
    else:
        yield source


def _more_of(source: Source) -> str | None:
    """What decides a source's records, and is not in its fingerprint."""
    if isinstance(source, Parquet):
        return _content_digest(source.fill)
    if not (is_in_memory(source) or type(source) is ArrowTable):
        return None
    digests, start, count = [], 0, 1
    while start < len(source):
        stop = min(start + count, len(source))
        if isinstance(source, RecordList):  # Its `read` would decode any images.
            some = source.records[start:stop]
        else:
            some = source.read(np.arange(start, stop))
        digests.append(_content_digest(some))
        fitting = _BYTES_AT_ONCE * count // max(1, size_of(some))
        start, count = stop, max(1, min(8 * count, fitting, _RECORDS_AT_ONCE))
    return fingerprint_of(digests)


def _content_digest(value: Any) -> str:
    text = json.dumps(value, skipkeys=True, default=_as_json)
    return hashlib.sha256(text.encode()).hexdigest()


def _as_json(value: Any) -> Any:
    """Of an object that is not data, or not yet read, only the name of the class counts."""
    if isinstance(value, jax.Array) or hasattr(value, "detach"):
        value = to_array(value, "a value")
    if isinstance(value, bytes | bytearray):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.hasobject:
            return value.tolist()
        return [str(value.dtype), value.shape, value.tobytes()]
    if isinstance(value, Mapping):
        return list(value.items())
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return str(value) if isinstance(value, _PRINTED) else type(value).__name__
