"""The batches that have been read for some steps, and how to slice and join them."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hybrid_loader._core.failures import Failure
from hybrid_loader._engine.plan import ReadPlan


class Result(NamedTuple):
    """The batches of consecutive steps. Whoever holds a result owns its arrays."""

    steps: range
    arrays: Sequence[np.ndarray]
    """The leaves and then the mask, each with a first axis of steps.

    If the task reads only a share of the records, these are the leaves and then the positions of
    those records, each with a first axis of records.
    """
    loose: Sequence[Any] = ()
    """Used instead of `arrays`: each step's batch from `collate`, or None if it has no records."""
    skipped: Sequence[tuple[int, Failure]] = ()
    """The step and the failure of each record that was skipped."""
    notices: frozenset[str] = frozenset()
    text_bytes: int = 0
    """The size in bytes of its strings, byte strings and loose batches."""

    def cut(self, start: int, stop: int) -> "Result":
        """The part of this result from step `start` up to `stop`. Its arrays are views."""
        steps = range(max(start, self.steps.start), min(stop, self.steps.stop))
        if steps == self.steps:
            return self
        own = slice(steps.start - self.steps.start, steps.stop - self.steps.start)
        skipped = [entry for entry in self.skipped if entry[0] in steps]
        return Result(steps, [x[own] for x in self.arrays], self.loose[own], skipped, self.notices)

    def has_records(self) -> bool:
        if self.loose:
            return any(batch is not None for batch in self.loose)
        return bool(self.arrays[-1].any())


def concatenate(results: Sequence[Result]) -> Result:
    """Joins the results of consecutive steps into one."""
    if len(results) == 1:
        return results[0]
    steps = range(results[0].steps.start, results[-1].steps.stop)
    arrays = [np.concatenate(x) for x in zip(*(x.arrays for x in results), strict=True)]
    return _joined(results, steps, arrays)


def from_shares(plan: ReadPlan, shares: Sequence[Result], steps: range) -> Result:
    """Merges the results of all the shares of these steps into whole batches."""
    return _joined(shares, steps, spread(plan, [share.arrays for share in shares], steps))


def spread(
    plan: ReadPlan, shares: Sequence[Sequence[np.ndarray]], steps: range
) -> list[np.ndarray]:
    """Places each share's records at their positions in these steps, and pads the other rows."""
    shape = len(steps), plan.width
    first, count = steps.start * plan.width, len(steps) * plan.width
    *leaves, positions = shares[0]
    # If one share has every row, its leaves need no copy.
    if len(positions) == count and positions[0] == first and positions[-1] == first + count - 1:
        mask = np.empty(shape, bool)
        mask.fill(True)  # `np.ones` takes three times as long.
        return [x.reshape(shape + x.shape[1:]) for x in leaves] + [mask]

    arrays = plan.empty(len(steps))
    *targets, mask = (x.reshape(count, *x.shape[2:]) for x in arrays)
    for *leaves, positions in shares:
        own = slice(*positions.searchsorted([first, first + count]))
        places = positions[own] - first
        mask[places] = True
        for target, leaf in zip(targets, leaves, strict=True):
            target[places] = leaf[own]
    plan.pad(targets, ~mask)
    return arrays


def as_blocks(plan: ReadPlan, chains: Sequence[Sequence[Result]], steps: int) -> list[np.ndarray]:
    """Stacks the chains' results as [chains, steps, ...], and pads any missing steps."""
    if len(chains) == 1 and [len(result.steps) for result in chains[0]] == [steps]:
        return [array[None] for array in chains[0][0].arrays]
    blocks = plan.empty(len(chains), steps)
    for chain, results in enumerate(chains):
        filled = 0
        for result in results:
            for block, array in zip(blocks, result.arrays, strict=True):
                block[chain, filled : filled + len(array)] = array
            filled += len(result.steps)
        plan.pad(blocks[:-1], (chain, slice(filled, None)))
    return blocks


def _joined(results: Sequence[Result], steps: range, arrays: list[np.ndarray]) -> Result:
    """A result with these steps and arrays, and with everything else gathered from `results`."""
    if len(results) == 1 and results[0].steps == steps:
        return results[0]._replace(arrays=arrays)
    return Result(
        steps,
        arrays,
        list(itertools.chain.from_iterable(x.loose for x in results)),
        [entry for x in results for entry in x.skipped if entry[0] in steps],
        frozenset().union(*(x.notices for x in results)),
        sum(x.text_bytes for x in results if x.steps.start >= steps.start),
    )
