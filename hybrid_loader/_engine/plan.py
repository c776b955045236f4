"""The settings for making batches, which the loader's constructor fixes."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from hybrid_loader._core.buffers import Buffers
from hybrid_loader._core.requests import Purpose, Series
from hybrid_loader._engine.schemas import Schemas
from hybrid_loader._sources.chunk_context import ChunkUse
from hybrid_loader._transforms.host import HostTransforms


@dataclasses.dataclass(frozen=True)
class ReadPlan:
    """Everything except the source that a thread or a worker needs to read a task."""

    transforms: HostTransforms
    schemas: Schemas
    pad_values: tuple[Any, ...]
    repeats: bool
    """True if masked rows hold real records instead of `pad_values`. See `repeats_rows`."""
    rows: np.ndarray
    """This process's rows of the global batch, ascending, as uint32."""
    skip: bool
    chunks: ChunkUse
    reads_columns: bool
    """True if the source returns columns, and nothing needs the records one by one."""
    whole_batches: bool
    """True if the user's code must get exactly one batch at a time."""
    is_in_memory: bool
    """True if a read neither waits for I/O nor runs the user's code, so it ends quickly."""
    has_arrays: bool
    """True if the records are rows of the user's arrays, which may be masked arrays (netCDF)."""
    buffers: Buffers = dataclasses.field(default_factory=Buffers)

    @functools.cached_property
    def order_rows(self) -> np.ndarray:
        """The rows to ask the order for. There is only one if each element is a whole batch."""
        return self.rows if self.schemas.rows is None else np.zeros(1, np.uint32)

    @functools.cached_property
    def width(self) -> int:
        """How many records this process reads for a step, or 1 if each element is a batch."""
        return len(self.order_rows)

    @functools.cached_property
    def specs(self) -> list[tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of each leaf of this process's batch, and then of its mask."""
        return self.schemas.specs(len(self.rows))

    @functools.cached_property
    def step_bytes(self) -> int:
        """The size of one batch and its mask, not counting the strings that they refer to."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.specs)

    def repeats_rows(self, series: Series) -> bool:
        """True if masked rows are filled with real records. `map` and `reduce` do not use this."""
        return self.repeats and series.purpose is Purpose.STEPS

    def empty(self, *axes: int) -> list[np.ndarray]:
        """Uninitialised leaves and an all-false mask, with these axes before the batch's own."""
        leaves = [self.buffers.empty(axes + shape, dtype) for shape, dtype in self.specs[:-1]]
        return [*leaves, np.zeros((*axes, len(self.rows)), bool)]

    def pad(self, leaves: list[np.ndarray], where: Any) -> None:
        """Writes each leaf's pad value at the NumPy index `where`."""
        for leaf, value in zip(leaves, self.pad_values, strict=True):
            leaf[where] = value
