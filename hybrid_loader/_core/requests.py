"""The types with which the device layer asks the engine for batches."""

import enum
from typing import NamedTuple


class Purpose(enum.IntEnum):
    """What batches are read for: the loader's own steps, or one pass in record order."""

    STEPS = enum.auto()
    REDUCE = enum.auto()
    MAP = enum.auto()


class Series(NamedTuple):
    """Everything other than the step that determines a batch."""

    purpose: Purpose
    seed: int
    origin: int = 0
    """For a stream, which pass or restored checkpoint is being read. See `Bookmarks`."""
    loose: bool = False
    """True if the batches from `collate` may vary in structure and shape."""


class BlockStart(NamedTuple):
    """Where a chain's block starts."""

    seed: int
    step: int
    origin: int = 0
    """As in `Series`."""
    taken: int = 0
    """How many steps the loop has run before this block."""


class BlockRequest(NamedTuple):
    purpose: Purpose
    steps: int
    """The number of steps in a block's arrays."""
    needed: int
    """How many steps will certainly be used. A cache is filled with a multiple of this number."""
    run: int
    """The number of steps in the whole loop. The next loop is assumed to be equally long."""
    chains: int = 1
    """How many chains run side by side under `vmap`, including those that need no block now."""
    may_be_short: bool = False
    """True if a bad record may cut the block short of `needed` steps. It has at least one."""
