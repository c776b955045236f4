"""The class for formats that can only be decoded a chunk at a time."""

import abc
import dataclasses
import reprlib
import sys
import threading
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.errors import MismatchError
from hybrid_loader._sources import results
from hybrid_loader._sources.chunk_cache import ChunkCache
from hybrid_loader._sources.chunks import Chunks, Remote
from hybrid_loader._sources.joining import join
from hybrid_loader._sources.source import Source, walk
from hybrid_loader._storage import errors
from hybrid_loader._storage.files import FetchedRanges

_SAMPLED = 64
_replacing = threading.RLock()


class ChunkedSource(Source):
    """A source whose records are decoded a chunk at a time, such as one file or row group.

    Subclass it, with `chunk_sizes` and `read_chunk`. The loader keeps decoded chunks within its
    `chunk_memory`, and `ChunkShuffle` decodes each about once an epoch.

    Attributes:
        chunk_sizes: The number of records in each chunk.
    """

    chunk_sizes: Sequence[int]

    @abc.abstractmethod
    def read_chunk(self, number: int) -> Any:
        """All the records of one chunk, in any form that `Source.read` may return."""

    def __len__(self) -> int:
        return int(self._hl_chunks.edges[-1])

    def read(self, indices: np.ndarray) -> Any:
        visits = self._hl_chunks.visit(indices, self._hl_decode, self._hl_remote)
        return join(((x.places, results.take(x.chunk, x.offsets)) for x in visits), len(indices))

    def chunk_edges(self) -> np.ndarray:
        return self._hl_chunks.edges

    def close(self) -> None:
        self._hl_chunks.close()

    # These names have a prefix, so that they cannot clash with those of a user's subclass.

    _hl_copies_chunks = True
    """True if chunks are copied into the cache, since `read_chunk` may reuse its buffers."""

    _hl_remote_bytes: np.ndarray | None = None
    """If any chunk is at a URL, how many bytes `_hl_fetch` gets for each. 0 for a local chunk."""

    def _hl_fetch(self, number: int) -> FetchedRanges:
        """Downloads the bytes that `read_chunk` will need. Many threads may call it at once."""
        raise NotImplementedError

    def _hl_is_streamed(self, number: int) -> bool:
        """True if reads in order take this chunk's records without `read_chunk`."""
        return False

    @property
    def _hl_remote(self) -> Remote | None:
        nbytes = self._hl_remote_bytes
        return None if nbytes is None else Remote(nbytes, self._hl_fetch)

    @property
    def _hl_chunks(self) -> Chunks:
        """A `copy.copy` of this source makes its own, or it would get this one's cached chunks."""
        chunks = vars(self).get("_hl_made")
        if chunks and chunks.belong_to(self):
            return chunks
        made = Chunks(self._hl_edges(), owner=self)
        with _replacing:  # Threads that get here together must end up with the same one.
            if vars(self).get("_hl_made") is chunks:
                vars(self)["_hl_made"] = made
        return vars(self)["_hl_made"]

    def _hl_edges(self) -> np.ndarray:
        sizes = np.asarray(given := getattr(self, "chunk_sizes", None))
        if sizes.ndim != 1 or (sizes.size and (sizes.dtype.kind not in "iu" or sizes.min() < 0)):
            raise ValueError(
                f"{type(self).__name__}.chunk_sizes must be a list of the number of records in "
                f"each chunk, but is {reprlib.repr(given)}."
            )
        return np.append(0, sizes.cumsum(dtype=np.int64))

    def _hl_decode(self, number: int) -> tuple[Any, int]:
        """Calls `read_chunk` and checks its result. Returns the chunk and its size in bytes."""
        first, stop = self._hl_chunks.edges[number : number + 2].tolist()
        try:
            result = self.read_chunk(number)
            chunk = results.settled(result, stop - first, copy=self._hl_copies_chunks)
        except OSError as error:
            # A decoder reports bad bytes without an errno. With one, the storage has failed.
            if error.errno is None and not isinstance(error, ConnectionError | TimeoutError):
                raise
            where = error.filename or f"chunk {number} of {type(self).__name__}"
            raise errors.unreadable(where, error) from error
        except results.CountError as error:
            raise MismatchError(
                f"{type(self).__name__}.read_chunk({number}) gave {error.found}, but "
                f"chunk_sizes[{number}] is {stop - first}. Make the two agree."
            ) from None
        return chunk, _nbytes(chunk)


def has_remote_chunks(source: Source) -> bool:
    return isinstance(source, ChunkedSource) and source._hl_remote is not None


def is_streamed(source: ChunkedSource, number: int) -> bool:
    return source._hl_is_streamed(number)


def fetch_ahead(source: Source, chunks: Sequence[tuple[int, int]], cache: ChunkCache) -> None:
    """Starts to download remote chunks that later reads will need.

    Each chunk is a pair: the place of its source in `walk(source)`, and its number in that source.
    """
    sources: list[Any] = list(walk(source))
    found = (
        sources[place]._hl_chunks.to_fetch(number, sources[place]._hl_remote, cache)
        for place, number in chunks
    )
    cache.fetches.need_later(filter(None, found))


def _nbytes(value: Any) -> int:
    """Estimates the memory that a chunk, or a value in one, takes."""
    if isinstance(value, np.ndarray):
        return value.nbytes + (_total_bytes(value.ravel()) if value.dtype == object else 0)
    if isinstance(value, dict):
        return sys.getsizeof(value) + _total_bytes(list(value.values()))
    if isinstance(value, list | tuple):
        return sys.getsizeof(value) + _total_bytes(value)
    if not jax.tree_util.all_leaves([value]):
        return _total_bytes(jax.tree.leaves(value))
    if dataclasses.is_dataclass(value):
        return _total_bytes([getattr(value, x.name, None) for x in dataclasses.fields(value)])
    nbytes = getattr(value, "nbytes", None)
    return nbytes if isinstance(nbytes, int) else sys.getsizeof(value)


def _total_bytes(values: Any) -> int:
    """Estimates the size from a sample, since measuring every record is slower than decoding."""
    sample = values[:: max(1, len(values) // _SAMPLED)]
    return sum(map(_nbytes, sample)) * len(values) // max(1, len(sample))
