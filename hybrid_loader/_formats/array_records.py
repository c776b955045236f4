"""ArrayRecord files as one sequence of `bytes`."""

import collections
import functools
import hashlib
import re
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader

from hybrid_loader._core import notices
from hybrid_loader._core.errors import StorageError
from hybrid_loader._formats.bounded_reads import read_bounded
from hybrid_loader._formats.file_index import CHUNK_BYTES
from hybrid_loader._sources.chunks import locate
from hybrid_loader._sources.source import Source
from hybrid_loader._storage import errors, open_files, urls
from hybrid_loader._storage.files import LocalFile
from hybrid_loader._storage.paths import Paths, expand_braces, find_local, listed

_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"
_OWN_SCHEME = "gs://"
_CHECKED = 8
"""The most files that one read checks for a change. To check hundreds would add a quarter."""


class RecordFile(NamedTuple):
    path: str
    records: int
    size: int
    group_size: int
    digest: str
    """Of its number of records, its first record and its last. Checkpoints rest on it."""
    local: LocalFile | None
    """None for a URL, of which ArrayRecord tells neither size nor version."""


class ArrayRecords(Source):
    """The records of several files in turn. It opens each file when first read."""

    def __init__(self, files: Sequence[RecordFile]) -> None:
        self._files = files
        self._starts = np.cumsum([0, *(file.records for file in files)])
        self._handles = open_files.OpenFiles(functools.partial(_open_for_reads, files))
        self._reads = 0
        self._too_many = len(files) > open_files.most_open()
        self._record_bytes = max(file.size // max(1, file.records) for file in files)

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayRecords, (self._files,)

    def __repr__(self) -> str:
        return f"array_records({[file.path for file in self._files]!r})"

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, indices: np.ndarray) -> Iterable[bytes]:
        return read_bounded(self._read_together, indices, self._record_bytes)

    def fingerprint(self) -> str:
        digests = [file.digest for file in self._files if file.records]
        return hashlib.sha256("".join(digests).encode()).hexdigest()

    def file_of(self, index: int) -> str:
        return self._files[locate(self._starts, index)[0]].path

    def chunk_edges(self) -> np.ndarray:
        firsts = []
        for file, start in zip(self._files, self._starts.tolist(), strict=False):
            groups = max(1, CHUNK_BYTES * file.records // (max(1, file.size) * file.group_size))
            firsts.append(np.arange(start, start + file.records, groups * file.group_size))
        return np.concatenate([*firsts, self._starts[-1:]])

    def close(self) -> None:
        self._handles.close()

    def _read_together(self, indices: np.ndarray) -> list[bytes]:
        order = indices.argsort()
        ascending = indices[order]
        numbers = self._starts.searchsorted(ascending, side="right") - 1
        positions = (ascending - self._starts[numbers]).tolist()
        # A read in order goes backwards once, where an epoch ends. A shuffled one does so often.
        if self._too_many and numbers[0] != numbers[-1] and (np.diff(order) < 0).sum() > 1:
            notices.warn(self._too_many_message())
        records: list[bytes] = []
        counts = collections.Counter(numbers.tolist())
        for number, count in counts.items():
            records += self._read_file(number, positions[len(records) : len(records) + count])
        self._check_some(list(counts))
        return [records[place] for place in order.argsort().tolist()]

    def _check_some(self, numbers: list[int]) -> None:
        """An open reader does not notice that its file was overwritten with the same layout."""
        self._reads += 1
        step = -(-len(numbers) // _CHECKED)
        for number in numbers[self._reads % step :: step]:
            if local := self._files[number].local:
                local.check_unchanged()

    def _read_file(self, number: int, positions: list[int]) -> list[bytes]:
        file, handle = self._files[number], self._handles.take(number)
        try:
            if file.group_size > 1 and len(positions) > 1:
                records = handle.read(positions)  # It decodes each group once, but wakes a pool.
            else:
                records = [handle.read(position, position + 1)[0] for position in positions]
        except RuntimeError as error:
            if file.local is None:  # ArrayRecord does not tell an outage from damage.
                raise StorageError(f"could not read {file.path} ({error}).") from None
            file.local.check_unchanged()
            raise errors.damaged(file.path, error) from None
        # ArrayRecord gives b"" for what was cut from a file after it was opened.
        if file.local and not all(records):
            file.local.check_unchanged()
        self._handles.give_back(number, handle)
        return records

    def _too_many_message(self) -> str:
        return (
            f"shuffled reads of {len(self._files)} ArrayRecord files will be slow, since a limit "
            f"of {open_files.descriptor_limit()} descriptors lets only {open_files.most_open()} "
            "stay open. Raise it with `ulimit -n`, or write fewer, larger files."
        )


class _Handle(ArrayRecordReader):
    """Unlike its base class it supports weak references, which `OpenFiles` uses to count them."""


def _open(path: str, options: str) -> Any:
    """It never raises. A file that cannot be opened or parsed is not `ok()`, and has 0 records."""
    return _Handle(path, options, file_reader_buffer_size=4096)


def _open_for_reads(files: Sequence[RecordFile], number: int) -> Any:
    file = files[number]
    handle = _open(file.path, _OPTIONS)
    if file.local:
        file.local.check_unchanged()
    if not handle.ok():
        raise _cannot_open(file.path)
    if handle.num_records() != file.records:
        raise errors.changed(file.path)
    return handle


def _cannot_open(path: str) -> StorageError:
    return StorageError(
        f"ArrayRecord cannot open {path}. Check the path and your right to read it."
    )


def array_records(paths: Paths) -> ArrayRecords:
    """ArrayRecord files as a source whose records are `bytes`.

    Args:
        paths: A path, folder, glob, range such as "a-{00..15}" or gs:// URL, or a list of those.
            Write the files with `group_size:1`, or random reads will be slow.
    """
    patterns = listed(paths, "hl.array_records")
    files = [_inspect(path) for pattern in patterns for path in _expand(pattern)]
    if grouped := [file for file in files if file.group_size > 1 and file.records > 1]:
        warnings.warn(
            f"{grouped[0].path} was written with group_size:{grouped[0].group_size}, so a random "
            f"read decodes a whole group ({len(grouped)} of {len(files)} files are grouped). "
            "Write with 'group_size:1' to shuffle fast.",
            stacklevel=2,
        )
    return ArrayRecords(files)


def _inspect(path: str) -> RecordFile:
    local = None if urls.is_url(path) else LocalFile.at(path)
    # With its index left in the file, it opens in a fraction of the time.
    handle = _open(path, _OPTIONS + ",index_storage_option:offloaded")
    if not handle.ok() and local is None:
        raise _cannot_open(path)
    if not handle.ok():
        raise ValueError(
            f"{path} is not a whole ArrayRecord file: it is empty, truncated or in another "
            "format. Copy or write it again, and close the writer."
        )
    group = re.search(r"group_size:(\d+)", handle.writer_options_string() or "")
    records = handle.num_records()
    ends = [_end_record(handle, x, path) for x in (0, records - 1) if records]
    handle.close()
    size = local.size if local else records and records * len(ends[0])
    digest = hashlib.sha256(b"%d" % records + b"".join(hashlib.sha256(x).digest() for x in ends))
    group_size = max(1, int(group[1])) if group else 1
    return RecordFile(path, records, size, group_size, digest.hexdigest(), local)


def _end_record(handle: Any, position: int, path: str) -> bytes:
    try:
        return handle.read(position, position + 1)[0]
    except RuntimeError as error:
        if urls.is_url(path):
            raise StorageError(f"could not read {path} ({error}).") from None
        return b""  # It is damaged, which is reported when it is read for a batch.


def _expand(pattern: str) -> list[str]:
    if pattern.startswith(_OWN_SCHEME):
        if "*" in pattern or pattern.endswith("/"):
            raise ValueError(
                f"ArrayRecord cannot list {pattern}. Give a list of the files, or a range such "
                "as 'train-{000..127}.array_record'."
            )
        return expand_braces(pattern)
    if urls.is_url(pattern):
        raise ValueError(
            f"ArrayRecord opens local files and {_OWN_SCHEME} URLs, but not {urls.shown(pattern)}. "
            "Download the files, or mount their storage."
        )
    return [file.path for name in expand_braces(pattern) for file in find_local(name)]
