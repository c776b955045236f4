"""The former interface of sources, kept until every format is on `source.Source`."""

import abc
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from hybrid_loader._core import buffers
from hybrid_loader._core.copies import copy_record
from hybrid_loader._core.errors import FILTERED, MismatchError, Raised
from hybrid_loader._sources import chunked, reading, source

Empty = Callable[[int, tuple[int, ...], np.dtype], np.ndarray]
"""`empty(leaf number, shape, dtype)` gives an array that a gather may fill and return."""


class Source(source.Source):
    """Records by index. It pickles small, opens its files lazily, and is a Grain source."""

    num_records: int | None
    """None for an endless dataset."""
    in_memory = False
    """True if a read neither waits on a file nor runs the user's code."""
    columnar = False
    """True if record i is row i of some arrays."""
    can_gather = False
    """True if `gather` works."""
    reads_batches = False
    """True if each call of `read` should get the indices of exactly one batch."""
    least_read = 1
    """Fewer records than this in one `read` waste much of its cost."""
    filters = False
    """True if some records are known to come as `FILTERED`."""
    may_mask = False
    """True if its own arrays may come masked, which the user's code may not expect."""
    decodes_chunks = False
    """True if to read one record costs as much as to read its whole chunk."""
    rereads = False
    """True if an epoch may read the same place of a chunk more than once."""

    @abc.abstractmethod
    def read_each(self, indices: Sequence[int]) -> Iterator[Any]:
        """For each index its record, `FILTERED` or `Raised`, read no sooner than needed."""

    def read(self, indices: np.ndarray) -> Any:
        if self.can_gather:
            try:
                return self.gather(indices, lambda _, shape, dtype: buffers.empty(shape, dtype))
            except MismatchError:
                pass
        return map(_or_raise, self.read_each(indices.tolist()))

    def read_copies(self, indices: Sequence[int]) -> Iterator[Any]:
        """Like `read`, for the user's code, which may change what it gets."""
        return map(copy_record, self.read_each(indices))

    def gather(self, indices: np.ndarray, empty: Empty) -> Any:
        """The records at once, as one pytree of new arrays."""
        raise NotImplementedError

    def blank(self) -> Any:
        """A record of the right form that takes no memory, if real ones are huge. Else None."""
        return None

    def listed(self) -> Sequence[Any] | None:
        """All the records, if to look at each costs next to nothing."""
        return None

    def lengths_of(self, indices: np.ndarray) -> np.ndarray | None:
        """The first axis that all of each record's arrays share, if that is known in bulk."""
        return None

    def parts(self) -> list[tuple[str, range]]:
        """The name and the records of each source that was joined to make it."""
        return []

    def describe(self) -> dict[str, str]:
        """Digests of what decides which records it has, for a checkpoint."""
        return {}

    def check_plain(self, x64: bool) -> None:
        """Raises if it holds what no batch can, short of a transform that mends it."""

    def file_of(self, index: int) -> str | None:
        """The path of the file that holds a record."""
        return None

    def place_of(self, index: int) -> str | None:
        """Where in that file it lies, such as "line 7"."""
        return None

    def chunk_edges(self) -> np.ndarray | None:
        """The first record of each chunk and then `num_records`, as int64. A chunk may be empty.

        A `ChunkShuffle` rests on them, so for the same files they must never change.
        """
        return None

    def longest_chunk(self) -> int:
        """In records, or 0 if it has none."""
        edges = self.chunk_edges()
        return 0 if edges is None else int(np.diff(edges).max(initial=0))

    def close(self) -> None:
        """Lets go of open files. A later read opens them again."""

    def __repr__(self) -> str:
        """The same in every process, as Grain's checkpoints need."""
        return f"{type(self).__name__}({self.num_records} records)"

    def __len__(self) -> int:
        if self.num_records is None:
            raise TypeError("an endless dataset has no len().")
        return self.num_records

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([range(len(self))[operator.index(index)]])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        indices = list(map(operator.index, indices))
        if indices and not 0 <= min(indices) <= max(indices) < len(self):
            raise IndexError(f"an index is outside the {len(self)} records.")
        records = []
        for record in self.read_each(indices):
            if type(record) is Raised:
                raise record.error
            records.append(None if record is FILTERED else record)
        return records


def _or_raise(record: Any) -> Any:
    if type(record) is Raised:
        raise record.error
    return record


class _Adapter(Source):
    def __init__(self, inner: source.Source) -> None:
        self._inner, self.num_records = inner, len(inner)
        self.decodes_chunks = any(isinstance(x, chunked.ChunkedSource) for x in source.walk(inner))

    def read(self, indices: np.ndarray) -> Any:
        return self._inner.read(indices)

    def read_each(self, indices: Sequence[int]) -> Iterator[Any]:
        for start in range(0, len(indices), 256):
            yield from reading.read_records(self._inner, np.array(indices[start : start + 256]))

    def inner_sources(self) -> Sequence[source.Source]:
        return (self._inner,)

    def __repr__(self) -> str:
        return repr(self._inner)

    def close(self) -> None:
        self._inner.close()

    def file_of(self, index: int) -> str | None:
        return self._inner.file_of(index)

    def place_of(self, index: int) -> str | None:
        return self._inner.place_of(index)

    def lengths_of(self, indices: np.ndarray) -> np.ndarray | None:
        return self._inner.lengths_of(indices)

    def chunk_edges(self) -> np.ndarray | None:
        return self._inner.chunk_edges()


def adapted(given: Any) -> Any:
    """A source on the new interface, behind the former one."""
    is_new = isinstance(given, source.Source) and not isinstance(given, Source)
    return _Adapter(given) if is_new else given
