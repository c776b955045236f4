"""ArrayRecord files as one sequence of `bytes`."""

import collections
import functools
import glob
import itertools
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader

from hybrid_loader._core import notices
from hybrid_loader._core.errors import Raised
from hybrid_loader._formats.file_index import STRETCH
from hybrid_loader._sources.arrays import rows_at_once
from hybrid_loader._sources.old import Source
from hybrid_loader._storage import open_files, urls
from hybrid_loader._storage.paths import Paths, expand_braces, find_local, listed

_RECORDS_AT_ONCE = 256
_OPTIONS = "readahead_buffer_size:0,max_parallelism:0"
_OWN_SCHEME = "gs://"


class File(NamedTuple):
    path: str
    records: int
    size: int
    group_size: int


class ArrayRecords(Source):
    """The records of several files in turn. It opens each file when first read."""

    def __init__(self, files: Sequence[File]) -> None:
        self._files = files
        self._starts = np.cumsum([0, *(file.records for file in files)])
        self.num_records = int(self._starts[-1])
        self._readers = open_files.OpenFiles(functools.partial(_open_for_reads, files))
        self._too_many = len(files) > open_files.most_open()
        largest = max(file.size // max(1, file.records) for file in files)
        self._at_once = min(_RECORDS_AT_ONCE, rows_at_once(largest))

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayRecords, (self._files,)

    def __repr__(self) -> str:
        return f"array_records({[file.path for file in self._files]!r})"

    def read_each(self, indices: Sequence[int]) -> Iterator[Any]:
        starts = range(0, len(indices), self._at_once)
        runs = (self._read_together(indices[x : x + self._at_once]) for x in starts)
        return itertools.chain.from_iterable(runs)

    read_copies = read_each

    def file_of(self, index: int) -> str:
        return self._files[int(np.searchsorted(self._starts, index, side="right")) - 1].path

    def chunk_edges(self) -> np.ndarray:
        firsts = []
        for file, start in zip(self._files, self._starts.tolist(), strict=False):
            groups = max(1, STRETCH * file.records // (max(1, file.size) * file.group_size))
            firsts.append(np.arange(start, start + file.records, groups * file.group_size))
        return np.concatenate([*firsts, self._starts[-1:]])

    def close(self) -> None:
        self._readers.close()

    def _read_together(self, indices: Sequence[int]) -> list[Any]:
        wanted = np.array(indices, np.int64)
        order = wanted.argsort()
        wanted = wanted[order]
        numbers = self._starts.searchsorted(wanted, side="right") - 1
        positions = (wanted - self._starts[numbers]).tolist()
        if self._too_many and numbers[0] != numbers[-1] and (np.diff(order) < 0).sum() > 1:
            notices.warn(self._too_many_message())
        records: list[Any] = []
        for number, count in collections.Counter(numbers.tolist()).items():
            records += self._read_file(number, positions[len(records) : len(records) + count])
        return [records[place] for place in order.argsort().tolist()]

    def _read_file(self, number: int, positions: list[int]) -> list[Any]:
        path, _, size, group_size = self._files[number]
        try:
            reader = self._readers.take(number)
            if group_size > 1 and len(positions) > 1:
                records = reader.read(positions)  # It decodes each group once, but wakes a pool.
            else:
                records = [reader.read(position, position + 1)[0] for position in positions]
            # The reader gives b"" for what was cut from a file after it was opened.
            if not all(records) and not urls.is_url(path) and os.path.getsize(path) != size:
                raise _rewritten(path)
        except (RuntimeError, OSError, ValueError) as error:
            if len(positions) > 1:
                return [self._read_file(number, [position])[0] for position in positions]
            is_damaged = isinstance(error, RuntimeError)
            return [Raised(OSError(f"{path} is damaged: {error}") if is_damaged else error)]
        self._readers.give_back(number, reader)
        return records

    def _too_many_message(self) -> str:
        return (
            f"shuffled reads of {len(self._files)} ArrayRecord files will be slow, since a limit "
            f"of {open_files.descriptor_limit()} descriptors lets only {open_files.most_open()} "
            "stay open. Raise it with `ulimit -n`, or write fewer, larger files."
        )


class _Reader(ArrayRecordReader):
    """Unlike its base, it can have weak references."""


def _open_for_reads(files: Sequence[File], number: int) -> Any:
    reader = _open(files[number].path, _OPTIONS)
    if reader.num_records() != files[number].records:
        raise _rewritten(files[number].path)
    return reader


def _rewritten(path: str) -> OSError:
    return OSError(f"{path} was truncated or rewritten after it was opened. Restore it.")


def _open(path: str, options: str) -> Any:
    reader = _Reader(path, options, file_reader_buffer_size=4096)
    if not reader.ok() and urls.is_url(path):
        raise OSError(f"ArrayRecord cannot open {path}. Check the URL and your credentials.")
    # Opening never raises: a file that cannot be parsed has 0 records.
    if not reader.ok():
        raise ValueError(
            f"{path} is not a whole ArrayRecord file: it is empty, truncated or in another "
            "format. Copy or write it again, and close the writer."
        )
    return reader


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


def _inspect(path: str) -> File:
    # With its index left in the file, it opens in a fraction of the time.
    reader = _open(path, _OPTIONS + ",index_storage_option:offloaded")
    group = re.search(r"group_size:(\d+)", reader.writer_options_string() or "")
    records = reader.num_records()
    if urls.is_url(path):  # The reader does not give a file's size.
        size = records and records * len(reader.read(0, 1)[0])
    else:
        size = os.path.getsize(path)
    reader.close()
    return File(path, records, size, max(1, int(group[1])) if group else 1)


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
    # Unlike the other formats' globs, these have always matched names that start with "_".
    matches = [] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
    if not matches or any(map(os.path.isdir, matches)):
        return [file.path for name in expand_braces(pattern) for file in find_local(name)]
    return [os.path.abspath(match) for match in matches]
