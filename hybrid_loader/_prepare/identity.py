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
from hybrid_loader._storage.threads import at_once

_SMALL = 2**26
"""Every value of a source in files is compared if it has at most this many bytes."""
_BYTES_AT_ONCE, _RECORDS_AT_ONCE = 2**23, 2**14
_TIMES = datetime.date, datetime.time, datetime.timedelta
_PRINTED = os.PathLike, decimal.Decimal, complex, range, enum.Enum, uuid.UUID, *_TIMES


def source_digest(source: Source) -> str:
    """Folders store it, so it must never change. It depends on `size_of` and the limits above."""
    return fingerprint_of(
        [len(source), source.fingerprint(), *map(_values_digest, _base_sources(source))]
    )


def file_versions(source: Source) -> str | None:
    """A digest of the paths and versions of files that need an index. None for other sources.

    If it is unchanged, we need not compute `source_digest`, for which a new host scans every file.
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
    if file.version is None:
        return None
    if file.is_remote:  # Many servers make an ETag of only the size and the time.
        return f"{file.address} {file.version}"
    # A copy can keep the size and the modification time of another file, but not its change time.
    return f"{file.path} {file.version} {os.stat(file.path).st_ctime_ns}"


def _base_sources(source: Source) -> Iterator[Source]:
    """The sources that the user began with, and any dict of columns that holds windows of them."""
    if not isinstance(source, Combined | Windows):
        yield source
    if isinstance(source, Combined | Windows | Columns):
        for inner in source.inner_sources():
            yield from _base_sources(inner)


def _values_digest(source: Source) -> str | None:
    """A digest of the values that the fingerprint leaves out. None if that would take too long."""
    if isinstance(source, Parquet):
        return _content_digest([source.fill, _bytes_digest(source.files)])
    if isinstance(source, TarShards):
        return _bytes_digest(source.files)
    if isinstance(source, Columns) and source.inner_sources():
        # Skip the windows: they repeat each row many times, and `_base_sources` has those rows.
        others = [x for x in jax.tree.leaves(source.tree) if not isinstance(x, Source)]
        return _values_digest(Columns(tuple(others))) if others else None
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
    try:
        text = json.dumps(value, default=_as_json)
    except TypeError:  # A dict has keys that JSON lacks, such as bytes.
        text = json.dumps(_without_dicts(value))
    return hashlib.sha256(text.encode()).hexdigest()


def _without_dicts(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_without_dicts, value))
    return value if isinstance(value, str | int | float | None) else _without_dicts(_as_json(value))


def _as_json(value: Any) -> Any:
    """For an unknown object, such as an image that is not read yet, it gives the class's name."""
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
