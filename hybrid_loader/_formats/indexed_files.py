"""The source on which JSON lines and tar shards are written: files whose records need an index."""

import abc
import concurrent.futures
import copy
import hashlib
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from hybrid_loader._formats.bounded_reads import read_bounded
from hybrid_loader._formats.file_index import FileIndex, Indexed, Scanner
from hybrid_loader._formats.index_reader import IndexReader
from hybrid_loader._formats.indexing import index_files
from hybrid_loader._sources.source import Source
from hybrid_loader._storage.files import File
from hybrid_loader._storage.folders import Folder


class IndexedFiles(Source):
    """The records of several files in turn. A format says what a record's bytes and label mean.

    To make one reads no data. The files are indexed when their records are first counted or read,
    so a caller such as `hl.prepare` can first share that work out, in either of two ways:

    - `source.with_index_folder(folder)`, and then `build_indexes(executor, in_flight)`. After that
      the source, and each of its `per_file()`, can be pickled and opened anywhere with no scan.
    - `source.per_file()` at once. Each part is then indexed by the process that first uses it.

    Attributes:
        files: The files in order, the empty ones too. Each has a `path` and a `size`, and
            `index_cache.portable_version(file)` tells its version without reading it.
        index_folder: The folder that `index_dir=` gave, or None for the user's own cache.
    """

    def __init__(
        self, files: Sequence[File], index_folder: Folder | None, scanner: Scanner
    ) -> None:
        self.files, self.index_folder, self._scanner = files, index_folder, scanner
        self._indexes: list[FileIndex] | None = None
        self._may_be_empty = False
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None, "_opening": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._opened: IndexReader | None = None
        self._opening = threading.RLock()

    @staticmethod
    @abc.abstractmethod
    def _raw_records(contents: list[bytes], labels: Iterable[bytes]) -> list[Any]:
        """What `_parse` needs of each record.

        The chunk cache keeps records unparsed, since they are then small and a bad one fails alone.
        """

    @abc.abstractmethod
    def _parse(self, raw_records: list[Any], indices: np.ndarray) -> list[Any]:
        """New records from raw ones. The indices are for errors."""

    @abc.abstractmethod
    def _place(self, label: bytes) -> str: ...

    def _take_notes(self, found: list[Indexed]) -> None:
        """Called once the files are indexed, with what the scan of each has noted."""

    def with_index_folder(self, folder: Folder) -> Self:
        """The same source, which keeps any indexes that it has yet to get in this folder."""
        other = copy.copy(self)
        other.index_folder = folder
        return other

    def build_indexes(
        self,
        executor: concurrent.futures.Executor | None = None,
        in_flight: int = 1,
        progress: Callable[[int], None] = lambda done: None,
    ) -> None:
        """Loads or builds the indexes, as the first `len` or read does. Later calls do nothing.

        Processes that use one index folder share the building. With an `executor`, this process
        submits its share, `in_flight` files at a time. The executor's workers must reach the index
        folder, so without one they must be on this host. `progress` gets the number of files done.
        """
        with self._opening:
            if self._indexes is None:
                folder = self.index_folder
                found = index_files(
                    self.files, self._scanner, folder, executor, in_flight, progress
                )
                if not self._may_be_empty and not any(index.chunks for index, _ in found):
                    others = ", like all the other files" if len(self.files) > 1 else ""
                    raise ValueError(
                        f"{self.files[0].path} is empty{others}: it holds no records. Check the "
                        "paths."
                    )
                self._take_notes(found)
                self._indexes = [index for index, _ in found]

    def per_file(self) -> list[Self]:
        """One source for each of `files`, which may have no records. This reads nothing.

        If this source is indexed, they give exactly its records. If not, each knows only its own
        file. In JSON lines, a field's integers then stay integers and its nulls stay None unless
        that same file has a float there.
        """
        parts = [copy.copy(self) for _ in self.files]
        for number, part in enumerate(parts):
            part.files, part._may_be_empty = [self.files[number]], True
            part._indexes = self._indexes and [self._indexes[number]]
        return parts

    def __len__(self) -> int:
        return self._reader.count

    def read(self, indices: np.ndarray) -> Iterable[Any]:
        return read_bounded(self._read_together, indices, self._reader.nbytes // max(len(self), 1))

    def fingerprint(self) -> str:
        return hashlib.sha256("".join(x.digest for x in self._reader.indexes).encode()).hexdigest()

    def file_of(self, index: int) -> str:
        return self._reader.file_of(index).path

    def place_of(self, index: int) -> str | None:
        try:
            label = self._reader.label_of(index)
        except (OSError, ValueError):  # The error that is being described says why.
            return None
        return self._place(label)

    def chunk_edges(self) -> np.ndarray:
        return self._reader.whole_chunks.chunk_edges()

    def chunk_bytes(self) -> np.ndarray:
        return self._reader.chunk_bytes()

    def inner_sources(self) -> Sequence[Source]:
        """A loader plans for chunks if it finds a `ChunkedSource`. Plain files need no plan."""
        return [self._reader.whole_chunks] if self._reader.has_costly_records else []

    def close(self) -> None:
        if self._opened:
            self._opened.close()

    @property
    def _reader(self) -> IndexReader:
        if self._opened is None:
            with self._opening:
                self.build_indexes()
                indexes = [index for index in self._indexes or () if index.chunks]
                self._opened = self._opened or IndexReader(indexes, self._raw_records)
        return self._opened

    @property
    def _paths(self) -> list[str]:
        return [file.path for file in self.files]

    def _read_together(self, indices: np.ndarray) -> list[Any]:
        return self._parse(self._reader.read(indices), indices)
