"""ArrayRecord files as one sequence of `bytes`."""

import collections
import glob
import operator
import os
import re
import threading
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader

_OPEN_FILES = 256
"""Stays well below the usual limit of 1,024 descriptors."""
_BULK = 256
"""A bulk read wakes a thread pool, which takes as long as this many single reads."""


class ArrayRecords:
    """The records of several files in turn. It opens each file when first read."""

    def __init__(self, paths: Sequence[str], counts: Sequence[int], sizes: Sequence[int]) -> None:
        self._paths, self._counts, self._sizes = paths, counts, sizes
        self._starts = np.cumsum([0, *counts])
        self._readers: dict[int, Any] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return ArrayRecords, (self._paths, self._counts, self._sizes)

    def __repr__(self) -> str:
        return f"array_records({list(self._paths)!r})"

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> bytes:
        return self.__getitems__([range(len(self))[operator.index(index)]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[bytes]:
        wanted = np.asarray(indices, np.int64)
        order = wanted.argsort()
        wanted = wanted[order]
        if len(wanted) and not 0 <= wanted[0] <= wanted[-1] < len(self):
            raise IndexError(f"an index is outside the {len(self)} records.")
        files = self._starts.searchsorted(wanted, side="right") - 1
        positions = (wanted - self._starts[files]).tolist()
        records: list[bytes] = []
        for file, count in collections.Counter(files.tolist()).items():
            records += self._read(file, positions[len(records) : len(records) + count])
        return [records[place] for place in order.argsort().tolist()]

    def file_of(self, index: int) -> str:
        """The path of the file that holds a record."""
        return self._paths[int(np.searchsorted(self._starts, index, side="right")) - 1]

    def close(self) -> None:
        """Lets go of the open files. A later read opens them again."""
        with self._lock:
            self._readers.clear()

    def _read(self, file: int, positions: list[int]) -> list[bytes]:
        path = self._paths[file]
        with self._lock:
            reader = self._readers.pop(file, None)
        try:
            reader = reader or _open(path)
            if len(positions) < _BULK:
                records = [reader.read(position, position + 1)[0] for position in positions]
            else:
                records = reader.read(positions)
        except RuntimeError as error:
            raise OSError(f"{path} is damaged: {error}") from error
        # The reader gives b"" for what was cut from a file after it was opened.
        shrunk = not all(records) and os.path.getsize(path) != self._sizes[file]
        if shrunk or reader.num_records() != self._counts[file]:
            raise OSError(f"{path} was truncated or rewritten after it was opened. Restore it.")
        with self._lock:
            self._readers[file] = reader
            if len(self._readers) > _OPEN_FILES:
                del self._readers[next(iter(self._readers))]
        return records


def _open(path: str) -> Any:
    options = "readahead_buffer_size:0,max_parallelism:0"
    reader = ArrayRecordReader(path, options, file_reader_buffer_size=4096)
    # Opening never raises: a file that cannot be parsed has 0 records.
    if not reader.ok():
        raise ValueError(
            f"{path} is not a whole ArrayRecord file: it is empty, truncated or in another "
            "format. Copy or write it again, and close the writer."
        )
    return reader


def array_records(paths: str | os.PathLike[str] | Iterable[str | os.PathLike[str]]) -> ArrayRecords:
    """ArrayRecord files as a source whose records are `bytes`.

    Args:
        paths: A path, a glob (its files are taken in sorted order) or a list of those.
            Write the files with `group_size:1`, or random reads will be slow.
    """
    patterns = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if not patterns:
        raise ValueError("paths is an empty list. Give at least one ArrayRecord file.")
    files = [file for pattern in patterns for file in _expand(os.fspath(pattern))]
    counts, grouped = [], []
    for file in files:
        reader = _open(file)
        counts.append(reader.num_records())
        group = re.search(r"group_size:(\d+)", reader.writer_options_string() or "")
        if group and int(group[1]) > 1 and counts[-1] > 1:
            grouped.append((file, group[1]))
        reader.close()
    if grouped:
        warnings.warn(
            f"{grouped[0][0]} was written with group_size:{grouped[0][1]}, so a random read "
            f"decodes a whole group ({len(grouped)} of {len(files)} files are grouped). Write "
            "with 'group_size:1' to shuffle fast.",
            stacklevel=2,
        )
    return ArrayRecords(files, counts, [os.path.getsize(file) for file in files])


def _expand(pattern: str) -> list[str]:
    pattern = os.path.expanduser(pattern)
    if os.path.isdir(pattern):
        raise IsADirectoryError(
            f"{pattern} is a folder. Give a glob of its files, such as "
            f"{os.path.join(pattern, '*.array_record')}."
        )
    files = [pattern] if os.path.exists(pattern) else sorted(glob.glob(pattern, recursive=True))
    if not files:
        raise FileNotFoundError(f"no file matches {pattern}. Check the path, from {os.getcwd()}.")
    return [os.path.abspath(file) for file in files]
