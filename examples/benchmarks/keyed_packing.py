"""Inputs and targets, each packed to its own length, against Grain's first fit."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import grain
import numpy as np
import peers
from harness import Results, checksum

import hybrid_loader as hl

LENGTHS, BATCH = {"inputs": 512, "targets": 128}, 32


def examples(count: int) -> list[dict[str, np.ndarray]]:
    """Both keys need about as many rows, so neither alone decides the packing.

    None is longer than a row, since Grain's first fit refuses those.
    """
    rng = np.random.default_rng(0)
    sizes = {
        key: (length / 6 * rng.lognormal(0, 0.8, count)).astype(int).clip(1, length)
        for key, length in LENGTHS.items()
    }
    return [
        {key: rng.integers(1, 50_000, sizes[key][number], np.int32) for key in LENGTHS}
        for number in range(count)
    ]


def inputs_and_targets(results: Results, _: peers.Columns) -> None:
    records, fills = examples(300 if results.smoke else 20_000), {}
    tokens = sum(len(x) for record in records for x in record.values())

    def total(batch: Any) -> int:
        return sum(batch[key].sum() for key in LENGTHS)

    def epoch(name: str, batches: Iterable[Any]) -> np.ndarray:
        sums, rows = np.transpose([(total(x), len(x["targets_segment_ids"])) for x in batches])
        fills[name] = tokens / (rows.sum() * sum(LENGTHS.values()))
        return checksum(sums)

    def ours(shuffle: bool = True) -> np.ndarray:
        with hl.Loader(hl.pack(records, LENGTHS), BATCH, shuffle=shuffle) as loader:
            return epoch("hybrid-loader", loader)

    def theirs(name: str, bins: int, shuffle: bool = True) -> np.ndarray:
        """With no threads, as Grain advises for data in memory."""
        source = grain.MapDataset.source(records)
        stream = (source.shuffle(0) if shuffle else source).to_iter_dataset(grain.ReadOptions(0, 0))
        rows = grain.experimental.FirstFitPackIterDataset(
            stream, length_struct=LENGTHS, num_packing_bins=bins
        )
        return epoch(name, rows.batch(BATCH))

    bins = {f"Grain, {count} bins": count for count in (128, 1024)}
    runs = {"hybrid-loader": ours} | {name: partial(theirs, name, x) for name, x in bins.items()}
    in_order = [run(shuffle=False) for run in runs.values()]
    in_order.append(checksum(map(total, records)))
    race = results.race(f"{len(records):,} inputs and targets, packed", runs, in_order, rounds=3)
    name = "inputs and targets packed to their own lengths"
    speed = min(race.ratio(other, "hybrid-loader") for other in bins)
    results.at_least(f"{name}, plan included: speed over Grain's first fit", speed, 5, 15)
    fill = fills["hybrid-loader"] / max(fills[other] for other in bins)
    results.at_least(f"{name}: fill over Grain's best", fill, 1)
    for contestant, value in fills.items():
        results.facts[f"Real tokens in packed inputs and targets: {contestant}"] = f"{value:.2%}"


BENCHMARKS = (inputs_and_targets,)
