"""A sampler that puts records of similar lengths together.

Checkpoints depend on what it computes, so it uses only the raw bits of the generator, which
NumPy keeps from one release to the next.
"""

from typing import Any

import numpy as np

from hybrid_loader._core.arguments import checked_lengths, integer

_LENGTH_NOISE = 0.03
"""Lengths within this share of each other may change places from one epoch to the next."""
_PLACE_NOISE = 0.5
"""And so may records within this share of a batch of each other, however their lengths differ."""


class ByLength:
    """The sizes of the batches, from the longest records down, are the same in every epoch."""

    def __init__(self, lengths: np.ndarray, batch_size: int, max_tokens: int | None) -> None:
        self.lengths = lengths
        descending, rows, start = np.sort(lengths)[::-1], [], 0
        while start < len(lengths):
            fitting = batch_size if max_tokens is None else max_tokens // max(1, descending[start])
            rows.append(min(batch_size, int(fitting)))
            start += rows[-1]
        self._starts = np.cumsum([0, *rows]).clip(None, len(lengths)).tolist()
        self._rows = np.repeat(rows, rows)[: len(lengths)]
        """For each place, its batch's rows. A record fits any batch that has as many."""

    def __call__(self, rng: np.random.Generator, epoch: int) -> list[np.ndarray]:
        def noise(count: int = len(self.lengths)) -> np.ndarray:
            return (rng.bit_generator.random_raw(count) >> np.uint64(11)) * 2.0**-53

        order = np.lexsort([noise(), -self.lengths])
        blurred = self.lengths[order] * (1 + _LENGTH_NOISE * noise())
        order = order[np.lexsort([-blurred, self._rows])]
        places = np.arange(len(order)) + _PLACE_NOISE * self._rows * noise() + noise()
        order, starts = order[np.lexsort([places, self._rows])], self._starts
        numbers = noise(len(starts) - 1).argsort(kind="stable").tolist()
        return [order[starts[number] : starts[number + 1]] for number in numbers]


def by_length(lengths: Any, batch_size: int, *, max_tokens: int | None = None) -> ByLength:
    """A `sampler` whose batches hold records of similar lengths, and so need little padding.

    Each record comes once an epoch, in new groups in a new order.

    Args:
        lengths: One for each record of the source.
        batch_size: The most records in a batch.
        max_tokens: The most that a batch's rows times its longest length may come to.
    """
    lengths = checked_lengths(lengths, None).astype(np.int64)
    if max_tokens is not None:
        max_tokens = integer("max_tokens", max_tokens, 1, 2**62)
        if lengths.max(initial=0) > max_tokens:
            raise ValueError(
                f"record {lengths.argmax()} has the length {lengths.max()}, so no batch with it "
                f"fits max_tokens={max_tokens}. Cut it, or raise max_tokens."
            )
    return ByLength(lengths, integer("batch_size", batch_size, 1), max_tokens)
