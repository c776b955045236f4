"""What the device asks of the host."""

from typing import NamedTuple

from hybrid_loader._order.base import Purpose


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
