"""Packed rows against Grain's, what their plan costs, and mixtures against one array."""

import pickle
import time
from collections.abc import Iterable
from functools import partial
from typing import Any

import grain
import numpy as np
import peers
from footprint import peak_bytes, time_over
from harness import Results, check_numbers, checksum, loop, stored

import hybrid_loader as hl

LENGTH, BATCH = 1024, 32


def document_lengths(count: int) -> np.ndarray:
    """None is longer than a row, since Grain's first fit refuses those."""
    return np.random.default_rng(0).lognormal(5.5, 1, count).astype(int).clip(1, LENGTH)


def packed_rows(results: Results, _: peers.Columns) -> None:
    rng, fills = np.random.default_rng(0), {}
    lengths = document_lengths(300 if results.smoke else 20_000)
    documents = [{"tokens": rng.integers(1, 50_000, size, np.int32)} for size in lengths]

    def epoch(name: str, batches: Iterable[Any]) -> np.ndarray:
        sums, rows = np.transpose([(x["tokens"].sum(), len(x["tokens"])) for x in batches])
        fills[name] = lengths.sum() / (rows.sum() * LENGTH)
        return checksum(sums)

    def ours(method: str, shuffle: bool = True) -> np.ndarray:
        with hl.Loader(hl.pack(documents, LENGTH, method=method), BATCH, shuffle=shuffle) as loader:
            return epoch(method, loader)

    def theirs(name: str, packer: Any, shuffle: bool = True, **options: Any) -> np.ndarray:
        """With no threads, as Grain advises for data in memory."""
        source = grain.MapDataset.source(documents)
        stream = (source.shuffle(0) if shuffle else source).to_iter_dataset(grain.ReadOptions(0, 0))
        return epoch(name, packer(stream, length_struct={"tokens": LENGTH}, **options).batch(BATCH))

    first_fit = grain.experimental.FirstFitPackIterDataset
    contests = {
        "fit": ({f"Grain, {x} bins": {"num_packing_bins": x} for x in (128, 1024)}, first_fit),
        "concat": ({"Grain": {}}, grain.experimental.ConcatThenSplitIterDataset),
    }
    for method, bounds in ("fit", (5, 50)), ("concat", (5, 25)):
        settings, packer = contests[method]
        others = {name: partial(theirs, name, packer, **x) for name, x in settings.items()}
        runs = {"hybrid-loader": partial(ours, method)} | others
        work = f'{len(documents):,} documents, packed by "{method}"'
        in_order = [run(shuffle=False) for run in runs.values()]
        in_order.append(checksum(x["tokens"].sum() for x in documents))
        race = results.race(work, runs, in_order, rounds=3, warm_up=False)
        ratio = min(race.ratio(name, "hybrid-loader") for name in others)
        results.at_least(f'"{method}", plan included, speed over Grain\'s best', ratio, *bounds)
    results.at_most('"fit", padding over 1% of the tokens', 100 * (1 - fills["fit"]), 1, 0.2)
    for name in "fit", *contests["fit"][0]:
        results.facts[f"Share of real tokens: {name}"] = f"{fills[name]:.2%}"


def check_plan(method: str, lengths: np.ndarray) -> None:
    """Packs documents whose tokens are numbered from 1, and checks that each token comes once."""
    documents = np.split(np.arange(1, lengths.sum() + 1, dtype=np.int32), lengths.cumsum()[:-1])
    packed = hl.pack([{"tokens": x} for x in documents], LENGTH, method=method, lengths=lengths)
    with hl.Loader(packed, BATCH) as loader:
        tokens = np.concatenate([batch["tokens"] for batch in loader])
    check_numbers(f'"{method}"', tokens[tokens > 0] - 1, lengths.sum(), shuffled=False)


def planning(results: Results, _: peers.Columns) -> None:
    """With `lengths` given, so that only the plan is timed."""

    def plan(method: str, lengths: np.ndarray) -> Any:
        return hl.pack(hl.mapped(lengths, np.ones), LENGTH, method=method, lengths=lengths)

    def cost(method: str, corpora: list[np.ndarray]) -> tuple[float, float]:
        """Seconds in all, and the bytes for each document in what a worker gets."""
        started = time.process_time()
        plans = [plan(method, lengths) for lengths in corpora]
        seconds, lengths = time.process_time() - started, corpora[0]
        return seconds, (len(pickle.dumps(plans[0])) - lengths.nbytes) / len(lengths)

    count = 2000 if results.smoke else 10**6
    lengths = document_lengths(10 * count)
    for method in "fit", "concat":
        # Ten small plans are kept at once, so that they need fresh memory as the large one does.
        # One round of "concat" is so short that its first page faults would decide the result.
        rounds = [
            [cost(method, np.split(lengths, parts)) for parts in (10, 1)]
            for _ in range(5 if method == "concat" else 1)
        ]
        (small, few), (large, many) = np.median(rounds, 0)
        name = f'"{method}", planning'
        results.at_most(f"{name} time a document at 10 times as many", large / small, 1.25)
        results.at_most(f"{name} keeps for each document, over 32 bytes", max(few, many) / 32, 1)
        sample = lengths[: count // 10]
        check_plan(method, sample[:2000])
        peak = peak_bytes(partial(plan, method, sample)) / len(sample)
        results.facts[f"{name} {count:,} documents; 10 times as many"] = (
            f"{small / 10:.2f} s, {few:.1f} bytes each; {large:.2f} s, {many:.1f} bytes each"
        )
        results.facts[f"{name}: peak allocation"] = f"{peak:.0f} bytes a document"


def mixtures(results: Results, _: peers.Columns) -> None:
    count = 960 if results.smoke else 32_000
    rows = np.random.default_rng(0).integers(0, 50_000, (count, LENGTH), np.int32)
    parts = np.split(rows, [count // 2, count * 3 // 4])
    mixture = hl.mix(parts, [2, 1, 1])

    def epoch(source: Any, shuffle: bool = True) -> Any:
        with hl.Loader(source, BATCH, shuffle=shuffle) as loader:
            return loop(batch for batch, _ in loader.iterate(steps=count // BATCH))

    runs = {"a mixture of three": partial(epoch, mixture), "one array": partial(epoch, rows)}
    in_order = [stored(rows, BATCH), epoch(mixture, shuffle=False)]
    race = results.race(f"{count:,} rows of tokens", runs, in_order, rounds=11)
    results.at_most("a mixture of three arrays, time over one array", race.ratio(*runs), 2, 1.2)

    def first_batch(saved: dict[str, Any]) -> None:
        with hl.Loader(mixture, BATCH, shuffle=True, num_threads=0) as loader:
            batches = loader.iterate()
            batches.set_state(saved)
            next(batches)

    start = hl.Loader(mixture, BATCH, shuffle=True).iterate().get_state()
    ratio = time_over(partial(first_batch, start | {"step": 10**9}), partial(first_batch, start))
    results.at_most("a mixture's first batch, time at step 10^9 over step 0", ratio, 2, 1)


BENCHMARKS = packed_rows, planning, mixtures
