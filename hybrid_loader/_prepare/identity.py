"""Telling whether a source holds the data from which a folder was prepared."""

import dataclasses
import datetime
import decimal
import enum
import hashlib
import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._combine.base import Combined, Selection, is_in_memory, one_pass
from hybrid_loader._combine.fingerprints import fingerprint_of
from hybrid_loader._combine.windowed import Windows
from hybrid_loader._formats.array_columns import Columns
from hybrid_loader._formats.arrow_datasets import ArrowDataset
from hybrid_loader._formats.arrow_tables import ArrowTable
from hybrid_loader._formats.datasets import RecordList
from hybrid_loader._formats.indexed_files import IndexedFiles
from hybrid_loader._formats.parquet_rows import Parquet
from hybrid_loader._formats.tar_shards import TarShards
from hybrid_loader._prepare.encoding import size_of
from hybrid_loader._prepare.source import Prepared
from hybrid_loader._schema.values import to_array
from hybrid_loader._sources.source import Source
from hybrid_loader._storage.files import File
from hybrid_loader._storage.index_cache import address_of, portable_version
from hybrid_loader._storage.threads import at_once

_SMALL = 2**26
"""A source in files is compared whole if it has at most so many bytes."""
_BYTES_AT_ONCE, _RECORDS_AT_ONCE = 2**23, 2**14
_TIMES = datetime.date, datetime.time, datetime.timedelta
_PRINTED = os.PathLike, decimal.Decimal, complex, range, enum.Enum, uuid.UUID, *_TIMES


def source_digest(source: Source) -> str:
    """Folders hold it, so it must never change. Nor may `size_of` or the limits above."""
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
    """True if its fingerprint stands for its records, so that a check need not read them.

    Other fingerprints cover only names, lengths or coordinates, and none covers a function.
    """
    if isinstance(source, Selection):
        return all(map(is_known_by_digest, source.sources))
    return isinstance(source, IndexedFiles | Parquet | Prepared)


def _version(file: File) -> str | None:
    if (version := portable_version(file)) is None:
        return None
    if file.is_remote:  # Many servers make an ETag of only the size and the time.
        return f"{address_of(file)} {version}"
    # A copy can keep the size and the modification time of another file, but not its change time.
    return f"{file.path} {version} {os.stat(file.path).st_ctime_ns}"


def _origins(source: Source) -> Iterator[Source]:
    """The sources that the user began with, and any dict of columns that holds windows of them."""
    if not isinstance(source, Combined | Windows):
        yield source
    if isinstance(source, Combined | Windows | Columns):
        for inner in source.inner_sources():
            yield from _origins(inner)


def _more_of(source: Source) -> str | None:
    """What decides a source's records, and is not in its fingerprint."""
    if isinstance(source, Parquet):
        return _content_digest([source.fill, _bytes_digest(source.files)])
    if isinstance(source, TarShards):
        return _bytes_digest(source.files)
    if isinstance(source, Columns) and source.inner_sources():
        # Overlapping windows would repeat each row many times, and `_origins` has their rows.
        others = [x for x in jax.tree.leaves(source.tree) if not isinstance(x, Source)]
        return _more_of(Columns(tuple(others))) if others else None
    return _records_digest(source) if _is_compared_whole(source) else None


def _is_compared_whole(source: Source) -> bool:
    if is_in_memory(source) or type(source) is ArrowTable:
        return True
    if isinstance(source, Columns):
        return source.row_bytes * len(source) <= _SMALL
    return isinstance(source, ArrowDataset) and source.table_bytes <= _SMALL


def _bytes_digest(files: Sequence[File]) -> str | None:
    """One corrected value may leave a Parquet footer or the start of a tar member as it was."""
    if sum(file.size for file in files) > _SMALL:
        return None
    is_remote = any(file.is_remote for file in files)
    return _content_digest(at_once(lambda x: x.size and bytes(x.read(0, x.size)), files, is_remote))


def _records_digest(source: Source) -> str:
    digests, start, count, reading = [], 0, 1, one_pass(source)
    while start < len(source):
        stop = min(start + count, len(source))
        if isinstance(source, RecordList):  # Its `read` would decode any images.
            some = source.records[start:stop]
        else:
            with reading.of(stop - start):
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
    if isinstance(value, set | frozenset):
        return sorted(map(_content_digest, value))
    if dataclasses.is_dataclass(type(value)):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return str(value) if isinstance(value, _PRINTED) else type(value).__name__
