"""The transforms that run on the host, on each record or on each batch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import grain
import jax
import numpy as np

from hybrid_loader._core.errors import FILTERED

GRAIN_TRANSFORMS = (
    grain.transforms.Map,
    grain.transforms.RandomMap,
    grain.transforms.MapWithIndex,
    grain.transforms.Filter,
)


def jax_on_cpu() -> contextlib.AbstractContextManager[Any]:
    """A context in which the JAX calls of the user's code run on the CPU.

    On an accelerator, they would queue behind the program that is waiting for their batch.
    """
    platforms = jax.config.jax_platforms or "cpu"  # type: ignore[attr-defined]
    return jax.default_device("cpu") if "cpu" in platforms.split(",") else contextlib.nullcontext()


@dataclasses.dataclass(frozen=True)
class RandomMap(grain.transforms.RandomMap):
    """A random record transform, `fn(record, rng) -> record`. It is Grain's `RandomMap` too.

    `rng` is a NumPy generator, the same whichever thread or worker reads the record.

    >>> jitter = RandomMap(lambda x, rng: x + rng.normal(size=x.shape))
    """

    fn: Callable[[Any, np.random.Generator], Any]

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise TypeError(f"RandomMap takes a function fn(record, rng), but got {self.fn!r}.")

    def random_map(self, record: Any, rng: np.random.Generator) -> Any:
        return self.fn(record, rng)


@dataclasses.dataclass(frozen=True)
class BatchMap:
    """A NumPy transform of a batch, run by the reading threads or the workers.

    `fn(batch) -> batch` gets the real rows of one batch, and must keep their number.

    >>> scale = BatchMap(lambda batch: {**batch, "x": batch["x"] / 255})
    """

    fn: Callable[[Any], Any]


@dataclasses.dataclass
class _Key(np.random.bit_generator.ISeedSequence):
    """Gives Philox the same key as its argument `key` would.

    With that argument, NumPy also gathers entropy and discards it, which makes a generator several
    times as slow to create.
    """

    key: int

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        return np.array([self.key, 0], np.uint64)


@dataclasses.dataclass(frozen=True)
class HostTransforms:
    """The user's record transforms, `collate` and `BatchMap`s, which run in this order."""

    record: tuple[Any, ...] = ()
    collate: Callable[[list[Any]], Any] | None = None
    batch: tuple[BatchMap, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.record or self.collate or self.batch)

    @property
    def by_record(self) -> bool:
        """True if some of the user's code needs each record by itself."""
        return bool(self.record or self.collate)

    @property
    def filters(self) -> bool:
        return any(isinstance(item, grain.transforms.Filter) for item in self.record)

    @property
    def is_random(self) -> bool:
        return any(isinstance(item, grain.transforms.RandomMap) for item in self.record)

    @functools.cached_property
    def _kinds(self) -> list[tuple[int, type | None, Any]]:
        """Each record transform with its place and its Grain class, or None for a function.

        It is cached because `isinstance` is slow for Grain's abstract classes.
        """
        return [
            (place, next((k for k in GRAIN_TRANSFORMS if isinstance(item, k)), None), item)
            for place, item in enumerate(self.record)
        ]

    def apply(self, record: Any, index: int, seed: int, counter: Sequence[int]) -> Any:
        """Runs the record transforms. `counter` is (epoch, record), or (step, row)."""
        for place, kind, transform in self._kinds:
            if kind is None:
                record = transform(record)
            elif kind is grain.transforms.Map:
                record = transform.map(record)
            elif kind is grain.transforms.RandomMap:
                words = np.array([0, place, *counter], np.uint64)
                bits = np.random.Philox(_Key(seed), counter=words)  # type: ignore[arg-type]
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
