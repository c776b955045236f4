"""A sampler that groups records of similar lengths.

Checkpoints depend on what it computes, so it uses only the generator's raw bits, which NumPy keeps
stable across releases.
"""

from typing import Any

import numpy as np

from hybrid_loader._core.arguments import checked_lengths, integer

_LENGTH_NOISE = 0.03
"""Records whose lengths differ by less than this fraction may swap places between epochs."""
_PLACE_NOISE = 0.5
"""Records that sort within this fraction of a batch may swap too, whatever their lengths."""


class ByLength:
    """The sampler that `by_length` returns. Every epoch has the same set of batch sizes."""

    def __init__(self, lengths: np.ndarray, batch_size: int, max_tokens: int | None) -> None:
        self.lengths = lengths
        descending, rows, start = np.sort(lengths)[::-1], [], 0
        while start < len(lengths):
            fitting = batch_size if max_tokens is None else max_tokens // max(1, descending[start])
            rows.append(min(batch_size, int(fitting)))
            start += rows[-1]
        self._starts = np.cumsum([0, *rows]).clip(None, len(lengths)).tolist()
        self._rows = np.repeat(rows, rows)[: len(lengths)]
        """For each rank by length, the size of its batch. The record fits any such batch."""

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

    Each epoch has every record once, in new batches and in a new order.

    Args:
        lengths: The length of each record of the source.
        batch_size: The most records in a batch.
        max_tokens: The limit on a batch's number of records times its longest length.
    """
    lengths = checked_lengths(lengths, None).astype(np.int64)
    if max_tokens is not None:
        max_tokens = integer("max_tokens", max_tokens, 1, 2**62)
        if lengths.max(initial=0) > max_tokens:
            raise ValueError(
                f"record {lengths.argmax()} has the length {lengths.max()}, so no batch with it "
                f"fits max_tokens={max_tokens}. Truncate the record, or raise max_tokens."
            )
    return ByLength(lengths, integer("batch_size", batch_size, 1), max_tokens)
