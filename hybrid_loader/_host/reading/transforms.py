"""The transforms that run on the host: on each record, and on rows in bulk."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import grain
import numpy as np

FILTERED: Any = object()
"""Stands in the place of a record that a filter left out."""

GRAIN_TRANSFORMS = (
    grain.transforms.Map,
    grain.transforms.RandomMap,
    grain.transforms.MapWithIndex,
    grain.transforms.Filter,
)


def own_copy(record: Any, arrays: bool) -> Any:
    """The record in new dicts and lists, for user code that assigns into what it gets."""
    kind = type(record)
    if kind is np.ndarray:
        return record.copy() if arrays else record
    if kind is dict:
        return {key: own_copy(value, arrays) for key, value in record.items()}
    if kind is list and record and isinstance(record[0], int | float | str):
        return record.copy()
    if kind is list or kind is tuple:
        return kind(own_copy(item, arrays) for item in record)
    if isinstance(record, tuple) and hasattr(record, "_make"):
        return record._make(own_copy(item, arrays) for item in record)
    return record


@dataclasses.dataclass(frozen=True)
class BatchMap:
    """A NumPy transform of many rows at once, run by the reader or the workers.

    `fn(batch) -> batch` sees real rows only, and any number of them, so it must treat
    each row by itself.

    >>> scale = BatchMap(lambda batch: {**batch, "x": batch["x"] / 255})
    """

    fn: Callable[[Any], Any]


@dataclasses.dataclass(frozen=True)
class HostTransforms:
    """All that the user asks of the host, in the order in which it runs."""

    record: tuple[Any, ...] = ()
    collate: Callable[[list[Any]], Any] | None = None
    batch: tuple[BatchMap, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.record or self.collate or self.batch)

    @property
    def filters(self) -> bool:
        return any(isinstance(item, grain.transforms.Filter) for item in self.record)

    @functools.cached_property
    def _kinds(self) -> list[tuple[int, type | None, Any]]:
        """Worked out once, since checks against Grain's abstract classes are slow."""
        return [
            (position, next((k for k in GRAIN_TRANSFORMS if isinstance(item, k)), None), item)
            for position, item in enumerate(self.record)
        ]

    def apply(self, record: Any, index: int, seed: int, counter: tuple[int, int]) -> Any:
        """Runs the record transforms. `counter` is (epoch, record), or (step, row)."""
        for position, kind, transform in self._kinds:
            if kind is None:
                record = transform(record)
            elif kind is grain.transforms.Map:
                record = transform.map(record)
            elif kind is grain.transforms.RandomMap:
                words = np.array([0, position, *counter], np.uint64)
                bits = np.random.Philox(key=seed, counter=words)
                record = transform.random_map(record, np.random.Generator(bits))
            elif kind is grain.transforms.MapWithIndex:
                record = transform.map_with_index(index, record)
            elif not transform.filter(record):
                return FILTERED
        return record

    def map_batch(self, batch: Any) -> Any:
        for transform in self.batch:
            batch = transform.fn(batch)
        return batch
