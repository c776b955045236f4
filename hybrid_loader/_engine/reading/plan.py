"""What the constructor settles about how rows are made."""

import dataclasses
import functools
from typing import Any

import numpy as np

from hybrid_loader._core.buffers import Buffers
from hybrid_loader._engine.schemas import Schemas
from hybrid_loader._sources.chunk_use import ChunkUse
from hybrid_loader._transforms.host import HostTransforms


@dataclasses.dataclass(frozen=True)
class ReadPlan:
    """All that a reader needs, beside the source."""

    transforms: HostTransforms
    schemas: Schemas
    pad_values: tuple[Any, ...]
    rows: np.ndarray
    """This process's rows of the global batch, ascending, as uint32."""
    skip: bool
    chunks: ChunkUse
    gives_columns: bool
    buffers: Buffers = dataclasses.field(default_factory=Buffers)

    @functools.cached_property
    def slot_rows(self) -> np.ndarray:
        """The rows as the order sees them: one, if an element is a whole batch."""
        return self.rows if self.schemas.rows is None else np.zeros(1, np.uint32)

    @functools.cached_property
    def slots_per_step(self) -> int:
        return len(self.slot_rows)

    @functools.cached_property
    def rows_per_slot(self) -> int:
        return len(self.rows) // self.slots_per_step

    @property
    def step_bytes(self) -> int:
        """The size of this process's share of a batch, less what its objects hold."""
        return len(self.rows) * self.schemas.batch.row_bytes

    def empty(self, *axes: int) -> list[np.ndarray]:
        """Leaves that are still to be filled, and a false mask, whose first axes are these."""
        leaves = [self.buffers.empty(axes + x.shape, x.dtype) for x in self.schemas.batch.leaves]
        return [*leaves, np.zeros(axes, bool)]
