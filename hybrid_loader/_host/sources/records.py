"""Anything with a length that gives one record for each index."""

import itertools
import sys
from collections.abc import Iterator
from typing import Any

import grain

from hybrid_loader._host.errors import Raised
from hybrid_loader._host.reading.transforms import FILTERED, own_copy
from hybrid_loader._host.sources.array_records import ArrayRecords

_ENDLESS = 2**40
"""Grain's endless length is `sys.maxsize`, which slicing and batching then divide.
Below this, a slice of an endless dataset is taken to be meant as finite."""


class Records:
    """A list, or a PyTorch, Hugging Face or Grain dataset."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self._is_grain = isinstance(dataset, grain.MapDataset)
        # Unlike `len`, this does not overflow before the limit can be checked.
        length = int(dataset.__len__())
        endless = length >= _ENDLESS and any(x.__len__() == sys.maxsize for x in self._pipeline())
        self.num_records = None if endless else length

    def _pipeline(self) -> list[Any]:
        nodes = [self.dataset] if self._is_grain else []
        for node in nodes:
            nodes.extend(node.parents)
        return nodes

    @property
    def in_memory(self) -> bool:
        return type(self.dataset) in (list, tuple)

    @property
    def filters(self) -> bool:
        """True for a Grain pipeline with a `filter` in it."""
        return any(type(node).__name__ == "FilterMapDataset" for node in self._pipeline())

    def read_copies(self, indices: list[int]) -> Iterator[Any]:
        """Like `read`, for a transform. A dataset's arrays may be lazy, so they stay."""
        records, arrays = self.read(indices), self.in_memory
        if isinstance(self.dataset, ArrayRecords):
            return records
        return map(own_copy, records, itertools.repeat(arrays))

    def read(self, indices: list[int]) -> Iterator[Any]:
        """For each index its record, `FILTERED` or `Raised`, read no sooner than needed."""
        if hasattr(self.dataset, "__getitems__"):
            try:
                records = self.dataset.__getitems__(indices)
            except KeyboardInterrupt:
                raise
            except BaseException:
                records = None  # Reading one by one finds the culprit.
            # Some datasets give a collated batch here, which has no records to take.
            if isinstance(records, list) and len(records) == len(indices):
                yield from records
                return
        for index in indices:
            try:
                record = self.dataset[index]
            except BaseException as error:
                record = Raised(error)
            yield FILTERED if record is None and self._is_grain else record

    def file_of(self, index: int) -> str | None:
        return self.dataset.file_of(index) if isinstance(self.dataset, ArrayRecords) else None

    def close(self) -> None:
        if isinstance(self.dataset, ArrayRecords):
            self.dataset.close()
