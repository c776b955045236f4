"""Choosing an order from the sampling options and the source's length."""

import threading
import warnings
from typing import Any

import numpy as np

from hybrid_loader._combine.mix import Mixture
from hybrid_loader._core.limits import MAX_NARROW_RECORDS, MAX_RECORDS
from hybrid_loader._loader import inspection
from hybrid_loader._loader.options import Options
from hybrid_loader._order.base import Order
from hybrid_loader._order.by_length import ByLength
from hybrid_loader._order.chunks import MAX_CHUNKS, ChunkOrder, ChunkShuffle
from hybrid_loader._order.draws import AliasTable, DrawOrder, build_alias_table
from hybrid_loader._order.endless import EndlessOrder
from hybrid_loader._order.epochs import EpochOrder, Remainder
from hybrid_loader._order.mixture import MixOrder
from hybrid_loader._order.sampled import SampledOrder
from hybrid_loader._sources.source import Source


def make_order(options: Options, source: Source | None, mixture: Mixture | None) -> Order:
    """Refuses a source that does not suit the options. `source` is None for a stream."""
    batch_size = options.batch_size or 1
    if source is None or inspection.is_endless(source):
        _refuse_without_epochs(options, is_stream=source is None)
        return EndlessOrder(batch_size)
    num_records = source.__len__()  # `len` would raise OverflowError past 2^63.
    if num_records < 1:
        raise ValueError("the source is empty. A loader needs at least one record.")
    if num_records > MAX_RECORDS:
        raise ValueError(
            f"the source has {num_records} records, past the limit of 2^48. Split it, or make "
            "it a grain.IterDataset."
        )
    if mixture:
        return _mixed_order(options, mixture)
    if sampler := options.sampler:
        if isinstance(sampler, ByLength) and len(sampler.lengths) != num_records:
            raise ValueError(
                f"the sampler has {len(sampler.lengths)} lengths, but the source has {num_records} "
                "records. Give hl.by_length one for each."
            )
        return SampledOrder(sampler, num_records, batch_size, options.seed, threading.RLock)
    if options.weights is not None:
        return DrawOrder(num_records, batch_size, _alias_table(options.weights, num_records))
    if options.replace:
        return DrawOrder(num_records, batch_size)
    return _epochs(source, batch_size, options.remainder, options.shuffle, options.chunk_shuffle)


def _refuse_without_epochs(options: Options, is_stream: bool) -> None:
    shuffle = "MapDataset.shuffle, before repeat or to_iter_dataset"
    refusals = {
        "shuffle": (options.shuffle, f"{shuffle}, or grain.experimental.WindowShuffleIterDataset"),
        "weights": (options.weights is not None, "MapDataset.mix or IterDataset.mix"),
        "replace": (options.replace, f"{shuffle}, and repeat"),
        "sampler": (options.sampler is not None, "batch, with batch_size=None here"),
        "remainder='wrap'": (is_stream and options.remainder == "wrap", "repeat"),
    }
    kind = "a stream has no random access" if is_stream else "an endless dataset has no epochs"
    for name, (given, remedy) in refusals.items():
        if given:
            raise ValueError(
                f"{kind}, so it refuses {name}. Do that in the source itself, or pass a source "
                f"with a length. In a Grain pipeline, use {remedy}."
            )
    if is_stream and options.seed:
        warn_of_unused_seed("seed", options, stacklevel=6)


def warn_of_unused_seed(name: str, options: Options, stacklevel: int) -> None:
    """Warns that the seed or key of a loader over a stream has no effect, if it has none."""
    if not options.has_random_transforms:
        warnings.warn(
            f"the {name} changes nothing here, since a stream keeps its own order and no transform "
            "is random. Seed the stream's own shuffle.",
            stacklevel=stacklevel,
        )


def _mixed_order(options: Options, mixture: Mixture) -> Order:
    if options.replace or options.sampler:
        raise ValueError(
            "a mixture takes each source through its own epochs, so it refuses replace, weights "
            "and a sampler. Give the weights to hl.mix, or draw from hl.concat of the sources."
        )
    by_chunks, parts = options.chunk_shuffle, []
    any_has_chunks = bool(mixture.source.longest_chunk())
    for source in mixture.source.sources:
        # If other parts have chunks, a part without any is shuffled record by record.
        has_none = (
            by_chunks and not by_chunks.size and any_has_chunks and not source.longest_chunk()
        )
        own = None if has_none or not len(source) else by_chunks
        parts.append(_epochs(source, 1, "pad", options.shuffle, own))
    return MixOrder(tuple(parts), mixture.stages, options.batch_size or 1)


def _epochs(
    source: Source, batch_size: int, remainder: Remainder, shuffle: bool, by: ChunkShuffle | None
) -> EpochOrder:
    if by is None:
        return EpochOrder(len(source), batch_size, shuffle, remainder)
    edges = _chunk_edges(source, by.size)
    return ChunkOrder(len(source), batch_size, True, remainder, edges=edges, window=by.window)


def describe_order(options: Options, order: Order, source: Source | None) -> dict[str, Any]:
    """Everything that determines the order, as JSON values for a checkpoint."""
    return (
        ({} if source is None else inspection.digests(source))
        | {
            "num_records": order.num_records,
            "batch_size": options.batch_size,
            "shuffle": options.shuffle,
            "weights": None,
            "replace": options.replace,
            "remainder": options.remainder,
        }
        | order.describe()
    )


def _chunk_edges(source: Source, size: int | None) -> np.ndarray:
    edges = None if size else source.chunk_edges()
    if edges is None and size is None:
        raise ValueError(
            "the source has no chunks of its own, so ChunkShuffle needs a size in records, as in "
            "hl.ChunkShuffle(size=1024). For data in memory, shuffle=True mixes better. A subset "
            "keeps its source's chunks only if its indices are sorted."
        )
    count = -(-len(source) // (size or 1)) if edges is None else len(edges) - 1
    if count > MAX_CHUNKS:
        raise ValueError(
            f"the source has {count} chunks, past ChunkShuffle's limit of 2^24. Give it a size of "
            f"at least {-(-len(source) // MAX_CHUNKS)} records."
        )
    if edges is None:
        edges = np.append(np.arange(0, len(source), size), len(source))
    return np.unique(edges).astype(np.int64)


def _alias_table(given: Any, num_records: int) -> AliasTable:
    if num_records > MAX_NARROW_RECORDS:
        raise ValueError(f"weights work for up to 2^31 - 1 records, but there are {num_records}.")
    try:
        weights = np.asarray(given, np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(f"weights must be numbers, one for each record: {error}") from None
    if weights.shape != (num_records,):
        raise ValueError(
            f"weights has shape {weights.shape}, but needs one number for each of the "
            f"{num_records} records. For weights by class, pass class_weights[labels]."
        )
    bad = np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))
    if len(bad):
        raise ValueError(
            f"weights[{bad[0]}] is {weights[bad[0]]}, but weights must be finite and not negative."
        )
    if not weights.any():
        raise ValueError("weights are all zero. At least one must be positive.")
    return build_alias_table(weights)
