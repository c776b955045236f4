"""Finding the remote chunks that an order comes to next, so that they can be fetched ahead."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from hybrid_loader._combine.base import Combined, TooManyChunksError
from hybrid_loader._combine.windowed import Windows, trace_to_rows
from hybrid_loader._core.requests import Purpose, Series
from hybrid_loader._engine.assigning import ChunkOwners
from hybrid_loader._engine.plan import ReadPlan
from hybrid_loader._engine.tasks import Task
from hybrid_loader._order.base import Order
from hybrid_loader._order.epochs import order_for
from hybrid_loader._order.words import split_seed
from hybrid_loader._sources.chunked import ChunkedSource, has_remote_chunks, is_streamed
from hybrid_loader._sources.fetches import AHEAD
from hybrid_loader._sources.source import Source, walk

_SAMPLES_PER_CHUNK = 16
"""About how many of each chunk's records are looked up. A chunk that is missed is fetched late."""
_MOST_SERIES = 64
"""For how many series the visits that were found are kept."""


class _Visit(NamedTuple):
    """A step at which a chunk is read."""

    step: int
    worker: int | None
    """None if every worker reads the chunk."""
    chunk: tuple[int, int]


class _Known(NamedTuple):
    """The steps of a series that have been sampled, and the visits found in them."""

    steps: range
    visits: list[_Visit]


class Lookahead:
    """Samples the order up to `AHEAD` chunks past each task, but not past the end of its epoch.

    It runs in the main process, and any thread may call it.
    """

    def __init__(
        self, source: Source, order: Order, plan: ReadPlan, owners: ChunkOwners | None, workers: int
    ) -> None:
        self._source, self._order, self._plan = source, order, plan
        self._owners, self._workers = owners, max(1, workers)
        places = {id(x): place for place, x in enumerate(walk(source))}
        self._remote = {id(x): (places[id(y)], y) for x, y in _remote_sources(source)}
        self._chunk_records = self._records_per_chunk() if self._remote else 0
        self._known: dict[Series, _Known] = {}

    @property
    def is_useful(self) -> bool:
        return self._chunk_records > 0

    def chunks_from(self, task: Task) -> list[tuple[int, int]]:
        """The chunks of this task and of those after it, in the order in which they are needed.

        Each is the place of its source in `walk(source)`, and its number in that source.
        """
        series, use = task.series, self._plan.chunks
        order = order_for(series.purpose, self._order)
        pattern = use.in_steps if series.purpose is Purpose.STEPS else use.in_passes
        has_parts = series.purpose is Purpose.STEPS and use.in_parts
        has_window = pattern.lifetime is not None or has_parts
        if order.runs_user_code or not (task.steps and has_window):
            return []
        # In order, each host reads a part of every chunk. Otherwise each has chunks of its own.
        rows = order.batch_size if order.in_order else self._plan.width
        steps_per_chunk = self._chunk_records * (self._workers if self._owners else 1) / rows
        if self._workers > 1 and task.shares == 1 and steps_per_chunk < len(task.steps):
            return []  # The next chunks may well go to another worker.
        start, end = task.steps.start, order.end
        if epoch := order.steps_per_epoch:
            end = min(end, -(-task.steps.stop // epoch) * epoch)
        reach = math.ceil(AHEAD * steps_per_chunk)

        known = self._known.pop(series, None)
        if known is None or not known.steps.start <= start <= known.steps.stop:
            known = _Known(range(start, start), [])
        visits, stop = [x for x in known.visits if x.step >= start], known.steps.stop
        if stop < min(end, task.steps.stop + reach // 2):
            steps = range(stop, stop := min(end, task.steps.stop + reach))
            visits += self._sample(series, order, steps, steps_per_chunk)
        self._known[series] = _Known(range(start, stop), visits)
        for old in list(self._known)[:-_MOST_SERIES]:
            self._known.pop(old, None)

        worker = task.share * self._workers // task.shares
        return list(dict.fromkeys(x.chunk for x in visits if x.worker in (None, worker)))

    def _sample(
        self, series: Series, order: Order, steps: range, steps_per_chunk: float
    ) -> list[_Visit]:
        """The first and the last step at which each worker is seen to read each chunk."""
        rows, workers = self._plan.order_rows, self._workers
        wanted = math.ceil(len(steps) / steps_per_chunk * _SAMPLES_PER_CHUNK * workers)
        count = min(len(steps), max(wanted // 8, wanted // len(rows), 1))
        # Sample at random, since a fixed stride may meet only a few of a window's chunks.
        rng = np.random.default_rng(steps.start)
        bounds = np.linspace(steps.start, steps.stop, count + 1).round().astype(np.int64)
        numbers = rng.integers(bounds[:-1], bounds[1:]).astype(np.uint32)
        located = order.locate(split_seed(series.seed), numbers, rows)
        grids = np.broadcast_arrays(numbers[:, None], located.indices, located.mask, rows)
        shape, kept = grids[0].shape, np.flatnonzero(grids[2])
        if len(kept) > 4 * wanted:
            kept = np.sort(rng.choice(kept, 4 * wanted, replace=False))
        at_step, indices = (x.ravel()[kept].astype(np.int64) for x in grids[:2])
        keys = located.worker_key
        keys = None if keys is None else np.broadcast_to(keys, shape).ravel()[kept]
        owners = self._owners.of(series, indices, keys) if self._owners else None

        visits = []
        for place, chunked, places, chunks in self._chunks_of(indices):
            pairs = chunks * workers + (0 if owners is None else owners[places])
            for pair, step in _first_and_last_steps(pairs, at_step[places]):
                chunk, worker = divmod(pair, workers)
                if not (order.in_order and is_streamed(chunked, chunk)):
                    visits.append(_Visit(step, None if owners is None else worker, (place, chunk)))
        return sorted(visits, key=lambda visit: visit.step)

    def _chunks_of(
        self, indices: np.ndarray
    ) -> Iterator[tuple[int, ChunkedSource, np.ndarray, np.ndarray]]:
        """Finds the remote chunks that these records are in.

        For each remote source, it yields the source's place in `walk`, the source, the places in
        `indices` that read from it, and the number of the chunk for each of those places.
        """
        for base, places, own in trace_to_rows(self._source, indices):
            if id(base) in self._remote:
                place, chunked = self._remote[id(base)]
                yield place, chunked, places, chunked.chunk_edges().searchsorted(own, "right") - 1

    def _records_per_chunk(self) -> float:
        """About how many records come from one remote chunk, or 0 if the source has no chunks.

        A chunk of packed rows or of windows is made from several remote ones.
        """
        try:
            edges = self._source.chunk_edges()
        except TooManyChunksError:
            return 0
        if edges is None or not len(filled := np.flatnonzero(sizes := np.diff(edges))):
            return 0
        median = filled[sizes[filled].argsort()[len(filled) // 2]]
        indices = edges[median] + sizes[median] * np.arange(256) // 256
        count = sum(len(np.unique(chunks)) for *_, chunks in self._chunks_of(indices))
        return sizes[median] / max(1, count)


def _first_and_last_steps(keys: np.ndarray, steps: np.ndarray) -> Iterator[tuple[int, int]]:
    """Each key with its first step, and with its last."""
    by_step = steps.argsort(kind="stable")
    for places in by_step, by_step[::-1]:
        found, firsts = np.unique(keys[places], return_index=True)
        yield from zip(found.tolist(), steps[places[firsts]].tolist(), strict=True)


def _remote_sources(source: Source) -> Iterator[tuple[Source, ChunkedSource]]:
    """Each remote source under any combinations, with the inner source that reads its chunks."""
    if isinstance(source, Combined | Windows):
        for inner in source.inner_sources():
            yield from _remote_sources(inner)
        return
    for inner in walk(source):
        if isinstance(inner, ChunkedSource) and has_remote_chunks(inner):
            # A wrapper that shares the edges of its chunks passes the indices on unchanged.
            if inner is source or inner.chunk_edges() is source.chunk_edges():
                yield source, inner
            return
