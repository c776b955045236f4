"""What the constructor settles about how blocks are built."""

import dataclasses
from typing import Any

import numpy as np

from hybrid_loader._host.prefetch.buffers import Buffers
from hybrid_loader._host.reading.transforms import HostTransforms
from hybrid_loader._host.schema.schema import Schema


@dataclasses.dataclass(frozen=True)
class Schemas:
    """What the first record says about all the others."""

    stacked: Schema
    """Stacked records, as the first `BatchMap` gets them. Else the same as `schema`."""
    schema: Schema
    rows: int | None
    """The rows of a batch, if the source's elements are batches already."""


@dataclasses.dataclass(frozen=True)
class ReadPlan:
    """All that a reader needs, beside the source, to build parts."""

    transforms: HostTransforms
    form: Schemas
    pad_values: tuple[Any, ...]
    rows: np.ndarray
    """This process's rows of the global batch, ascending, as uint32."""
    skip: bool
    buffers: Buffers = dataclasses.field(default_factory=Buffers)

    @property
    def slot_rows(self) -> np.ndarray:
        """The rows as the order sees them: one, if an element is a whole batch."""
        return self.rows if self.form.rows is None else np.zeros(1, np.uint32)

    @property
    def slots_per_step(self) -> int:
        return len(self.slot_rows)

    @property
    def rows_per_slot(self) -> int:
        return len(self.rows) // self.slots_per_step

    def empty_block(self, *axes: int) -> list[np.ndarray]:
        """Leaves that are still to be filled, and a false mask, with `axes` before the rows."""
        grid = *axes, len(self.rows)
        leaves = [self.buffers.empty(grid + x.shape, x.dtype) for x in self.form.schema.leaves]
        return [*leaves, np.zeros(grid, bool)]

    def pad(self, leaves: list[np.ndarray], mask: np.ndarray) -> None:
        """Writes the pad values into the masked rows."""
        for leaf, value in zip(leaves, self.pad_values, strict=True):
            leaf[~mask] = value

    def padding(self, rows: int) -> list[np.ndarray]:
        """Leaves of `rows` masked rows."""
        pairs = zip(self.form.schema.leaves, self.pad_values, strict=True)
        return [np.full((rows, *leaf.shape), value, leaf.dtype) for leaf, value in pairs]
