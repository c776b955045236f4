"""The former interface of sources, kept until the engine is on `source.Source`."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from hybrid_loader._core.errors import Raised
from hybrid_loader._sources import reading, results, source


class Source:
    may_mask = True

    def __init__(self, inner: source.Source, inspection: Any) -> None:
        self.inner = inner
        self.num_records = None if inspection.is_endless(inner) else len(inner)
        self.in_memory = inspection.is_in_memory(inner)
        self.reads_batches = inspection.needs_whole_batches(inner)
        self.filters = inspection.may_filter(inner)
        self.can_gather = self.columnar = False
        self.least_read = 1

    def read_each(self, indices: Sequence[int], copy: bool = False) -> Iterator[Any]:
        size = max(1, len(indices)) if self.reads_batches else 256
        for start in range(0, len(indices), size):
            some = np.array(indices[start : start + size], np.int64)
            yield from reading.read_records(self.inner, some, copy=copy or len(indices) > size)

    def read_copies(self, indices: Sequence[int]) -> Iterator[Any]:
        return self.read_each(indices, copy=True)

    def gather(self, indices: np.ndarray, empty: Any) -> Any:
        indices = indices.astype(np.int64)
        result = results.settled(self.inner.read(indices), len(indices))
        if not isinstance(result, list) and all(x.dtype != object for x in jax.tree.leaves(result)):
            return result
        records = list(results.as_records(result, len(indices)))
        assert Raised not in set(map(type, records))
        return self.schema.treedef.unflatten(self.schema.stack(records))

    schema: Any = None

    def file_of(self, index: int) -> str | None:
        return self.inner.file_of(index)

    def place_of(self, index: int) -> str | None:
        return self.inner.place_of(index)

    def close(self) -> None:
        self.inner.close()
