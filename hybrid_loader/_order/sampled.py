"""The batches that the user's sampler lists for each epoch."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from hybrid_loader._order.base import Located, Order, OrderError, digest
from hybrid_loader._order.permutation import Walk, walk_in_numpy
from hybrid_loader._order.words import Array, join_seed

Sampler = Callable[[np.random.Generator, int], Iterable[Any]]

_KEPT_EPOCHS = 4
_KEPT_BYTES = 2**28
"""Cached epochs are evicted only while there are more than both of these limits allow."""
_DIGESTS = 4096
"""How many evicted epochs keep a digest, to check that the sampler reproduces them."""
_UNSIZED_BATCHES = 2**22
"""A sampler with no length counts as endless after this many batches, plus four per record."""


@dataclasses.dataclass
class _Epoch:
    starts: np.ndarray
    """Where each batch starts in `indices`, and then their end."""
    indices: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.starts.nbytes + self.indices.nbytes + 512

    @functools.cached_property
    def digest(self) -> str:
        numbers = np.concatenate([self.starts, self.indices]).astype("<i8")
        return digest(numbers.data)


class SampledOrder(Order):
    """Runs the sampler once for each seed and epoch, and caches as many epochs as fit."""

    num_records: int
    repeats = True
    runs_user_code = True

    def __init__(
        self,
        sampler: Sampler,
        num_records: int,
        batch_size: int,
        seed: int,
        new_lock: Callable[[], Any],
    ) -> None:
        """`new_lock` makes a reentrant lock. This layer may not import `threading` itself."""
        self._sampler, self.num_records, self.batch_size = sampler, num_records, batch_size
        self._seed, self._steps, self._nbytes = seed, 0, 0
        self._new_lock, self._lock = new_lock, new_lock()
        self._epochs: collections.OrderedDict[tuple[int, int], _Epoch] = collections.OrderedDict()
        self._digests: dict[tuple[int, int], str] = {}
        first = self._epoch(seed, 0)
        self._steps, self._digest = len(first.starts) - 1, first.digest
        self.has_short_batches = len(first.indices) < self._steps * batch_size

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=state["_new_lock"]())

    @property
    def steps_per_epoch(self) -> int:
        return self._steps

    def describe(self) -> dict[str, Any]:
        return {"sampler": [self._seed, self._digest]}

    def describe_like(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        match saved.get("sampler"):
            case [int(seed), _] if seed != self._seed and seed >= 0:
                return {"sampler": [seed, self._epoch(seed, 0).digest]}
        return self.describe()

    def digest_at(self, seed: int, step: int) -> str | None:
        epoch, offset = divmod(step, self._steps)
        return self._epoch(seed, epoch).digest if offset else None

    def real_counts(self, seed: int, steps: range) -> np.ndarray:
        counts = np.zeros(len(steps), np.int64)
        for own, epoch, offsets in self._by_epoch(seed, np.arange(steps.start, steps.stop)):
            counts[own] = epoch.starts[offsets + 1] - epoch.starts[offsets]
        return counts

    def locate(self, seed: Array, steps: Array, rows: Array, walk: Walk = walk_in_numpy) -> Located:
        indices = np.zeros((len(steps), len(rows)), np.int64)
        counts = np.zeros((len(steps), 1), np.int64)
        for own, epoch, offsets in self._by_epoch(int(join_seed(seed)), steps):
            starts = epoch.starts[offsets, None]
            counts[own] = epoch.starts[offsets + 1, None] - starts
            if len(epoch.indices):
                indices[own] = epoch.indices.take(starts + rows % counts[own].clip(1), mode="clip")
        steps = steps[:, None]
        return Located(indices, (rows < counts) & self._live(steps), (steps, rows % counts.clip(1)))

    def _by_epoch(self, seed: int, steps: np.ndarray) -> Iterator[tuple[slice, _Epoch, np.ndarray]]:
        """Splits the steps by epoch. Yields a slice of `steps`, its epoch and its offsets in it."""
        epochs, offsets = np.divmod(steps.astype(np.int64), self._steps)
        firsts = np.flatnonzero(np.diff(epochs, prepend=-1)).tolist()
        for own in itertools.starmap(slice, itertools.pairwise([*firsts, len(steps)])):
            yield own, self._epoch(seed, int(epochs[own.start])), offsets[own]

    def _epoch(self, seed: int, epoch: int) -> _Epoch:
        with self._lock:
            if (key := (seed, epoch)) not in self._epochs:
                self._epochs[key] = self._checked_run(seed, epoch)
                self._nbytes += self._epochs[key].nbytes
            self._epochs.move_to_end(key)
            while len(self._epochs) > _KEPT_EPOCHS and self._nbytes > _KEPT_BYTES:
                dropped, found = self._epochs.popitem(last=False)
                self._nbytes -= found.nbytes
                if len(self._digests) < _DIGESTS:
                    self._digests[dropped] = found.digest
            return self._epochs[key]

    def _checked_run(self, seed: int, epoch: int) -> _Epoch:
        try:
            found = self._run(seed, epoch)
            if (seed, epoch) in self._digests and self._digests[seed, epoch] != found.digest:
                raise _BadBatchError(
                    "different batches when it was run again. Take all of its randomness from rng"
                )
            return found
        except _BadBatchError as error:
            message = f"in epoch {epoch}, the sampler gave {error}."
            raise OrderError(message, epoch * self._steps) from None
        except Exception as error:
            message = f"in epoch {epoch}, sampler(rng, epoch) raised {error!r}."
            raise OrderError(message, epoch * self._steps) from error

    def _run(self, seed: int, epoch: int) -> _Epoch:
        given = self._sampler(np.random.default_rng([epoch, seed]), epoch)
        if not isinstance(given, Iterable):
            raise _BadBatchError(f"a {type(given).__name__}, but must return a list of batches")
        most = len(given) if isinstance(given, Sized) else _UNSIZED_BATCHES + 4 * self.num_records
        most = self._steps or most
        batches = list(map(self._batch, itertools.islice(given, most + 1)))
        if self._steps and len(batches) != most:
            raise _BadBatchError(
                f"{len(batches) if len(batches) < most else f'more than {most}'} batches, but "
                f"every epoch must have as many as its first, {most}"
            )
        if not batches or len(batches) > most:
            raise _BadBatchError(
                f"more than the limit of {most} batches" if batches else "no batch"
            )
        indices = np.concatenate(batches)
        if len(bad := indices[(indices < 0) | (indices >= self.num_records)]):
            raise _BadBatchError(
                f"the index {bad[0]}, which is out of range: the source's records are 0 to "
                f"{self.num_records - 1}"
            )
        return _Epoch(np.cumsum([0, *map(len, batches)]), indices)

    def _batch(self, given: Any) -> np.ndarray:
        batch = np.asarray(given)
        if batch.ndim != 1 or (batch.size and batch.dtype.kind not in "iu"):
            raise _BadBatchError(
                f"{given!r:.60}, but a batch is a sequence of integers. Put a sampler of single "
                "indices in PyTorch's BatchSampler, or in itertools.batched"
            )
        if len(batch) > self.batch_size:
            raise _BadBatchError(
                f"a batch of {len(batch)} records, but batch_size is {self.batch_size}. Raise "
                "batch_size to the size of the longest batch"
            )
        return batch.astype(np.int64)


class _BadBatchError(Exception):
    pass
