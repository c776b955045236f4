"""The class for formats that can only be decoded a chunk at a time."""

import abc
import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.errors import Raised
from hybrid_loader._sources import results
from hybrid_loader._sources.chunks import Chunks
from hybrid_loader._sources.source import Source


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
        return results.join(self._hl_pieces(indices), len(indices))

    def chunk_edges(self) -> np.ndarray:
        return self._hl_chunks.edges

    def close(self) -> None:
        self._hl_chunks.close()

    # These names have a prefix, so that those of a user's subclass do not hide them.

    @functools.cached_property
    def _hl_chunks(self) -> Chunks:
        return Chunks(np.cumsum([0, *self.chunk_sizes]))

    def _hl_pieces(self, indices: np.ndarray) -> Iterator[tuple[np.ndarray, Any]]:
        for _, chunk, places, offsets in self._hl_chunks.visit(indices, self._hl_decode):
            if type(chunk) is Raised:
                raise chunk.error
            yield places, results.take(chunk, offsets)

    def _hl_decode(self, number: int) -> tuple[Any, int]:
        result, count = self.read_chunk(number), int(self.chunk_sizes[number])
        chunk = results.as_columns(result, count)
        chunk = list(results.as_records(result, count)) if chunk is None else chunk
        return chunk, _nbytes(chunk)


def _nbytes(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes + (sum(map(_nbytes, value.flat)) if value.dtype == object else 0)
    if jax.tree_util.all_leaves([value]):
        return sys.getsizeof(value)
    return sum(map(_nbytes, jax.tree.leaves(value)))
