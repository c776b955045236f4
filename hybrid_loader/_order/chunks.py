"""The order of `ChunkShuffle`: every record once an epoch, from a few chunks at a time.

Each epoch shuffles the chunks, shuffles the records within each chunk, and cuts the resulting
sequence into `window` consecutive parts, called lanes. The rows of a batch are divided into
gcd(window, batch_size) equal groups. Each group has its own lanes, and takes the next record from
each of them in turn. A slot is one row of one step, numbered from the start of the epoch.
"""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from hybrid_loader._order import words
from hybrid_loader._order.base import Located, digest
from hybrid_loader._order.epochs import EpochOrder
from hybrid_loader._order.permutation import Walk, permute, permute_each, round_keys, walk_in_numpy
from hybrid_loader._order.words import U32, Array, Use

MAX_CHUNKS = 2**24
MAX_WINDOW = 2**16
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclasses.dataclass(frozen=True)
class ChunkShuffle:
    """A shuffle for data that does not fit in memory. It reads each chunk about once an epoch.

    Each epoch takes the chunks in a new order, shuffles the records within each chunk, and
    draws each batch from about `window` chunks.

    Args:
        window: How many chunks are open at once. A larger window mixes better, but uses more
            memory.
        size: The number of records in a chunk, to use instead of the source's own chunks.
    """

    window: int = 16
    size: int | None = dataclasses.field(default=None, kw_only=True)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ChunkOrder(EpochOrder):
    edges: np.ndarray
    """The first record of each chunk and then `num_records`, strictly ascending, as int64."""
    window: int
    traceable = False
    positions_ahead = 2**14  # Evaluating it takes about 160 bytes for each row.

    @property
    def open_records(self) -> int:
        return self.window * int(np.diff(self.edges).max())

    def describe(self) -> dict[str, Any]:
        chunks = digest(self.edges.astype("<i8").data)
        return {"shuffle": "chunks", "window": self.window, "chunks": chunks}

    def rebatched(self, step: int, batch_size: int) -> None:
        return None

    def arrange(
        self, seed: Array, epoch: Array, position: Array, rows: Array, walk: Walk = walk_in_numpy
    ) -> Located:
        shape = np.broadcast_shapes(epoch.shape, position.shape)
        epochs, which = np.unique(epoch, return_inverse=True)
        which = np.broadcast_to(which.reshape(epoch.shape), shape).reshape(-1)
        slots = np.broadcast_to(position, shape).astype(np.int64).reshape(-1)
        lane, offset, place = self._places(epochs, which, slots)

        chunks, starts, keys = _tables(self, seed.tobytes(), epochs.tobytes())
        place += which * self.num_records
        found = starts.searchsorted(place, side="right") - 1
        chunk = chunks[found]
        first = self.edges[chunk]
        within = permute_each(keys[found], place - starts[found], self.edges[chunk + 1] - first)
        indices = (first + within).reshape(shape)
        worker_key = self._worker_keys(lane, offset, rows).reshape(shape)
        return Located(indices, np.True_, (epoch, indices), worker_key)

    @property
    def _groups(self) -> int:
        return math.gcd(self.window, self.batch_size)

    def _places(
        self, epochs: np.ndarray, which: np.ndarray, slots: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each slot: its lane, its offset in that lane, and its place in the whole sequence."""
        size, groups = self.batch_size, self._groups
        rows, lanes = size // groups, self.window // groups

        def before(slot: np.ndarray, lane: np.ndarray) -> np.ndarray:
            """How many slots before `slot` draw from `lane`. Slot 0 is a batch's first row."""
            step, row = np.divmod(slot, size)
            in_group = step * rows + (row - lane // lanes * rows).clip(0, rows)
            return (in_group - lane % lanes + lanes - 1) // lanes

        # With "wrap", an epoch starts in the middle of a batch.
        extra = self.num_records % size if self.remainder == "wrap" else 0
        first_rows, kind = np.unique(epochs.astype(np.int64) * extra % size, return_inverse=True)
        every = np.arange(self.window)
        skipped = before(first_rows[:, None], every)
        lengths = before(first_rows[:, None] + self.num_records, every) - skipped
        starts = lengths.cumsum(1) - lengths - skipped

        kind = kind[which]
        step, row = np.divmod(slots + first_rows[kind], size)
        group, row = np.divmod(row, rows)
        offset, turn = np.divmod(step * rows + row, lanes)
        lane = group * lanes + turn
        return lane, offset, starts[kind, lane] + offset

    def _worker_keys(self, lane: np.ndarray, offset: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Computes `Located.worker_key`. Each lane of these rows covers an equal part of [0, 1)."""
        own = np.zeros((self._groups, self.window // self._groups), bool)
        own[rows // (self.batch_size // self._groups)] = True
        rank = own.cumsum().clip(1) - 1
        return (rank[lane] + offset * _GOLDEN_RATIO % 1) / own.sum()


def _tables(order: ChunkOrder, seed: bytes, epochs: bytes) -> tuple[np.ndarray, ...]:
    """`_layout`, cached if there are many chunks, since its cost grows with their number."""
    return (_kept_layout if len(order.edges) > 2**12 else _layout)(order, seed, epochs)


def _layout(order: ChunkOrder, seed: bytes, epochs: bytes) -> tuple[np.ndarray, ...]:
    """The shuffled chunks of these epochs, concatenated: each one's number, start and key."""
    count, epoch = len(order.edges) - 1, np.frombuffer(epochs, U32)[:, None]
    key = words.derive(np.frombuffer(seed, U32), Use.CHUNKS, epoch)
    places = np.tile(np.arange(count, dtype=U32), (len(epoch), 1))
    chunks = permute(round_keys(key, count), places, count, walk_in_numpy)
    keys = words.mix(words.mix(chunks + key[1]) + key[0])
    sizes = np.diff(order.edges)[chunks.reshape(-1)]
    return chunks.reshape(-1), sizes.cumsum() - sizes, keys.reshape(-1)


_kept_layout = functools.lru_cache(4)(_layout)
