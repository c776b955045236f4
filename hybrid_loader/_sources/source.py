"""The base class of every format, built in or written by a user."""

import abc
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hybrid_loader._core.errors import FILTERED
from hybrid_loader._sources.results import as_records


class Source(abc.ABC):
    """Records by index. Subclass it, with `__len__` and `read`, to add a format.

    Workers get a pickled copy, so keep paths in it, and open files when they are first read.
    A subclass need not call `super().__init__()`. It is a Grain source too.

    >>> class Squares(Source):
    ...     def __len__(self):
    ...         return 100
    ...     def read(self, indices):
    ...         return {"x": indices, "y": indices**2}
    >>> int(Squares()[7]["y"])
    49
    """

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of records."""

    @abc.abstractmethod
    def read(self, indices: np.ndarray) -> Any:
        """The records at these int64 indices, which may repeat and come in any order.

        Return a list of records, or yield them, or return columns: an array, a dict or tuple of
        arrays, or an Arrow table, with one row for each index. If it raises, the loader reads
        the records one at a time to find the bad one.
        """

    def fingerprint(self) -> str | None:
        """A string that identifies the data, or None. Checkpoints store and compare it."""
        return None

    def close(self) -> None:  # noqa: B027
        """Closes any open files. A later read opens them again."""

    def file_of(self, index: int) -> str | None:
        """The path of the file that holds a record, for errors and `provenance`."""
        return None

    def place_of(self, index: int) -> str | None:
        """Where a record is in its file, such as "line 7", for errors."""
        return None

    def lengths_of(self, indices: np.ndarray) -> np.ndarray | None:
        """The length of each record, for `pack`, or None if finding it means reading them."""
        return None

    def chunk_edges(self) -> np.ndarray | None:
        """The index of each chunk's first record, followed by `len(self)`. None means no chunks.

        The order of a `ChunkShuffle` depends on them, so for the same data they must not change.
        """
        return None

    def chunk_bytes(self) -> np.ndarray | None:
        """About how much memory each chunk takes once decoded, or None if that is not known.

        With it, a loader refuses at once an order whose chunks it could not hold.
        """
        return None

    def longest_chunk(self) -> int:
        """The most records in a chunk, or 0. Override it if `chunk_edges` is costly."""
        edges = self.chunk_edges()
        return 0 if edges is None else int(np.diff(edges).max(initial=0))

    def inner_sources(self) -> Sequence["Source"]:
        """The sources that this one reads from, if it wraps others."""
        return ()

    def __repr__(self) -> str:
        """This must be the same in every process, because Grain's checkpoints compare it."""
        return f"{type(self).__name__}({len(self)} records)"

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([range(len(self))[operator.index(index)]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        indices = list(map(operator.index, indices))
        if not indices:
            return []
        if not 0 <= min(indices) <= max(indices) < len(self):
            raise IndexError(f"an index is outside the {len(self)} records.")
        records = as_records(self.read(np.array(indices, np.int64)), len(indices), copy=True)
        return [None if record is FILTERED else record for record in records]


def walk(source: Source) -> Iterator[Source]:
    """The source and all that it wraps, at any depth."""
    yield source
    for inner in source.inner_sources():
        yield from walk(inner)
