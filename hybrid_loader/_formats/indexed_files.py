"""The base class of JSON lines and tar shards, which are files whose records need an index."""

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

    Making one reads no data. The files are indexed when their records are first counted or read,
    so `hl.prepare` can first share that work out, with `with_index_folder` and `build_indexes`.
    After that, the source can be pickled and opened in any process without another scan.

    Attributes:
        files: The files in order, including the empty ones.
        index_folder: The folder that `index_dir=` gave, or None for the user's own cache.
    """

    def __init__(
        self, files: Sequence[File], index_folder: Folder | None, scanner: Scanner
    ) -> None:
        self.files, self.index_folder, self._scanner = files, index_folder, scanner
        self._indexes: list[FileIndex] | None = None
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None, "_opening": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._opened: IndexReader | None = None
        self._opening = threading.RLock()

    @abc.abstractmethod
    def _parse(self, raw_records: list[Any], indices: np.ndarray) -> list[Any]:
        """Makes new records from the raw ones that `Scanner.unpack` gave. Errors name `indices`."""

    @abc.abstractmethod
    def _place(self, label: bytes) -> str:
        """Where the record with this label lies in its file, for error messages."""

    def _take_notes(self, found: list[Indexed]) -> None:
        """Called once the files are indexed, with what the scan of each has noted."""

    def with_index_folder(self, folder: Folder) -> Self:
        """A copy of this source that loads and stores its indexes in this folder."""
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
                if not any(index.chunks for index, _ in found):
                    others = ", like all the other files" if len(self.files) > 1 else ""
                    raise ValueError(
                        f"{self.files[0].path} is empty{others}: it holds no records. Check the "
                        "paths."
                    )
                self._take_notes(found)
                self._indexes = [index for index, _ in found]

    def per_file(self) -> list[Self]:
        """One source for each file that has records. Together they give this source's records."""
        indexes = self._reader.indexes
        parts = [copy.copy(self) for _ in indexes]
        for part, index in zip(parts, indexes, strict=True):
            part.files, part._indexes = [index.file], [index]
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
        except (OSError, ValueError):  # The caller is already reporting this same failure.
            return None
        return self._place(label)

    def chunk_edges(self) -> np.ndarray:
        return self._reader.whole_chunks.chunk_edges()

    def chunk_bytes(self) -> np.ndarray:
        return self._reader.chunk_bytes()

    def inner_sources(self) -> Sequence[Source]:
        """Shows the loader a `ChunkedSource` if the files are remote or compressed.

        The loader then checks that the chunks fit in memory, and fetches them ahead.
        """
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
                self._opened = self._opened or IndexReader(indexes)
        return self._opened

    @property
    def _paths(self) -> list[str]:
        return [file.path for file in self.files]

    def _read_together(self, indices: np.ndarray) -> list[Any]:
        return self._parse(self._reader.read(indices), indices)
