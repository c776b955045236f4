"""What the loader's constructor settles about how batches are made."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from hybrid_loader._core.buffers import Buffers
from hybrid_loader._core.requests import Purpose, Series
from hybrid_loader._engine.schemas import Schemas
from hybrid_loader._sources.chunk_use import ChunkUse
from hybrid_loader._transforms.host import HostTransforms


@dataclasses.dataclass(frozen=True)
class ReadPlan:
    """All that a thread or a worker needs to read a task, beside the source."""

    transforms: HostTransforms
    schemas: Schemas
    pad_values: tuple[Any, ...]
    repeats: bool
    """True if the masked rows of steps hold real records, in the place of `pad_values`."""
    rows: np.ndarray
    """This process's rows of the global batch, ascending, as uint32."""
    skip: bool
    chunks: ChunkUse
    reads_columns: bool
    """True if the source gives columns, and nothing needs its records one by one."""
    whole_batches: bool
    """True if the user's code must get exactly one batch at a time."""
    is_in_memory: bool
    """True if a read neither waits nor runs the user's code, so that it is over at once."""
    has_arrays: bool
    """True if records are rows of the user's arrays, which may come masked, as from netCDF."""
    buffers: Buffers = dataclasses.field(default_factory=Buffers)

    @functools.cached_property
    def order_rows(self) -> np.ndarray:
        """The rows as the order sees them: only one, if an element is a whole batch."""
        return self.rows if self.schemas.rows is None else np.zeros(1, np.uint32)

    @functools.cached_property
    def width(self) -> int:
        """How many of the source's elements this process reads for a step."""
        return len(self.order_rows)

    @functools.cached_property
    def specs(self) -> list[tuple[tuple[int, ...], np.dtype]]:
        """The shape and dtype of each leaf of this process's batch, and then of its mask."""
        return self.schemas.specs(len(self.rows))

    @functools.cached_property
    def step_bytes(self) -> int:
        """The size of those arrays, without the text that they refer to."""
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self.specs)

    def repeats_rows(self, series: Series) -> bool:
        return self.repeats and series.purpose is Purpose.STEPS

    def empty(self, *axes: int) -> list[np.ndarray]:
        """Leaves that are still to be filled and a false mask, with these axes in front."""
        leaves = [self.buffers.empty(axes + shape, dtype) for shape, dtype in self.specs[:-1]]
        return [*leaves, np.zeros((*axes, len(self.rows)), bool)]

    def pad(self, leaves: list[np.ndarray], where: Any) -> None:
        for leaf, value in zip(leaves, self.pad_values, strict=True):
            leaf[where] = value
