"""What the device asks of the host."""

import enum
from typing import NamedTuple


class Purpose(enum.IntEnum):
    """What batches are read for: a state's steps, or one pass in record order."""

    STEPS = enum.auto()
    REDUCE = enum.auto()
    MAP = enum.auto()


class Series(NamedTuple):
    """With a step, this decides a batch."""

    purpose: Purpose
    seed: int
    origin: int = 0
    """Which reading of a stream: see `Bookmarks`."""
    loose: bool = False
    """True if a batch from `collate` may have a form of its own."""


class Position(NamedTuple):
    """Where a chain's block starts."""

    seed: int
    step: int
    origin: int = 0
    """Which reading of a stream."""
    taken: int = 0
    """How many steps of its run came before."""


class BlockRequest(NamedTuple):
    purpose: Purpose
    steps: int
    """The length of a block's arrays."""
    needed: int
    """How many steps are sure to be used. A cache is filled with a multiple of them."""
    run: int
    """The steps of the whole loop, which is likely to be followed by another as long."""
    chains: int = 1
    """How many chains run beside each other, whether or not they need a block now."""
    may_be_short: bool = False
    """It may end at a bad record before `needed` steps, as long as it has one."""
