"""Loops that come from PyTorch: padded texts, a generator, and a WebDataset."""

import tempfile
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import peers
from decoding import decode, make_jpeg
from harness import Results, loop, stored

import hybrid_loader as hl

BATCH = 32


def pad(texts: list[np.ndarray]) -> dict[str, np.ndarray]:
    """To a multiple of 8, as for a step that is compiled."""
    lengths = np.array([len(text) for text in texts])
    mask = np.arange(-(-lengths.max() // 8) * 8) < lengths[:, None]
    tokens = np.zeros(mask.shape, np.int32)
    tokens[mask] = np.concatenate(texts)
    return {"input_ids": tokens, "attention_mask": mask.astype(np.int32)}


class EachEpoch:
    """Our sampler as PyTorch's `batch_sampler`."""

    def __init__(self, sampler: Any) -> None:
        self.sampler, self.epoch = sampler, -1

    def __iter__(self) -> Iterator[list[int]]:
        self.epoch += 1
        batches = self.sampler(np.random.default_rng([self.epoch, 0]), self.epoch)
        return (batch.tolist() for batch in batches)


def padded_texts(results: Results, _: peers.Columns) -> None:
    from torch.utils.data import DataLoader

    rng, count = np.random.default_rng(0), 3200 if results.smoke else 20_000
    lengths = rng.lognormal(5, 0.8, count).astype(int).clip(1, 16 if results.smoke else 1024)
    texts = [rng.integers(1, 50_000, length, np.int32) for length in lengths]
    sampler = hl.by_length(lengths, BATCH)
    # It is faster with no workers, on work this light.
    theirs = DataLoader(texts, batch_sampler=EachEpoch(sampler), collate_fn=pad)
    # A rare width may first come in a timed epoch, so the step is compiled for all of them now.
    loop(pad([np.ones(width, np.int32)] * BATCH) for width in range(8, lengths.max() + 8, 8))
    in_caller = hl.Loader(texts, BATCH, sampler=sampler, collate=pad, num_threads=0)
    with hl.Loader(texts, BATCH, sampler=sampler, collate=pad) as ours, in_caller:
        runs = {
            "hybrid-loader": lambda: loop(ours),
            "PyTorch": lambda: loop(theirs),
            "hybrid-loader, num_threads=0": lambda: loop(in_caller),
        }
        work = f"{count:,} texts, grouped by length and padded"
        in_order = stored([np.array([text.sum() for text in texts]), lengths], BATCH)
        race = results.race(work, runs, in_order, rounds=21, repeat=3)  # Its times vary a lot.
        share = float(lengths.sum() / sum(batch["input_ids"].size for batch in ours))
    results.at_least(
        "padded texts, speed over PyTorch", race.ratio("PyTorch", "hybrid-loader"), 0.9, 1.3
    )
    results.at_most("padded texts, padding over 10% of the tokens", 10 * (1 - share), 1, 0.3)
    ratio = race.ratio("PyTorch", "hybrid-loader, num_threads=0")
    results.facts["Padded texts with num_threads=0, speed over PyTorch"] = f"{ratio:.2f}x"
    results.facts["Share of real tokens: by_length"] = f"{share:.1%}"


def as_numpy(batches: Iterable[dict[str, Any]]) -> Iterator[dict[str, np.ndarray]]:
    return ({name: tensor.numpy() for name, tensor in batch.items()} for batch in batches)


def generator(results: Results, _: peers.Columns) -> None:
    from torch.utils.data import DataLoader, IterableDataset

    count = 640 if results.smoke else 32_000
    features = np.random.default_rng(0).integers(0, 1000, (count, 16), np.int32)

    def records() -> Iterator[dict[str, Any]]:
        for number, row in enumerate(features):
            yield {"x": row, "label": number % 10}

    class Records(IterableDataset):
        def __iter__(self) -> Iterator[dict[str, Any]]:
            return records()

    theirs = DataLoader(Records(), BATCH)
    with hl.Loader(records, BATCH) as ours:
        runs = {"hybrid-loader": lambda: loop(ours), "PyTorch": lambda: loop(as_numpy(theirs))}
        work = f"{count:,} small records from a generator"
        in_order = stored([features, np.arange(count) % 10], BATCH)
        race = results.race(work, runs, in_order, unshuffled=runs)
    results.at_least(
        "a generator, speed over PyTorch", race.ratio("PyTorch", "hybrid-loader"), 0.9, 1.2
    )


def decode_sample(sample: dict[str, Any]) -> dict[str, Any]:
    return {"image": decode(sample["jpg"]), "label": int(sample["cls"])}


def web_dataset(results: Results, _: peers.Columns) -> None:
    """PyTorch's workers each read and decode their own shards, and batch them there."""
    import webdataset
    from torch.utils.data import DataLoader

    warnings.filterwarnings("ignore", "os.fork")
    rng, shards = np.random.default_rng(0), 2 if results.smoke else 8
    jpegs = [make_jpeg(rng) for _ in range(64 if results.smoke else 256)]
    sums = [int(decode(jpeg).sum()) + number % 10 for number, jpeg in enumerate(jpegs)]
    in_order = stored(np.tile(sums, shards), 64)
    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{shard}.tar" for shard in range(shards)]
        for path in paths:
            with webdataset.TarWriter(path) as writer:
                for number, jpeg in enumerate(jpegs):
                    writer.write({"__key__": str(number), "jpg": jpeg, "cls": number % 10})

        decoded = webdataset.WebDataset(paths, shardshuffle=False).map(decode_sample)
        theirs = DataLoader(
            decoded.to_tuple("image", "label"), 64, num_workers=2, persistent_workers=True
        )
        samples = webdataset.WebDataset(paths, shardshuffle=False)
        with hl.Loader(samples, 64, transforms=[decode_sample], num_workers=2) as ours:
            runs = {
                "PyTorch": lambda: loop([x.numpy() for x in batch] for batch in theirs),
                "hybrid-loader": lambda: loop(ours),
            }
            work = f"{shards * len(jpegs):,} JPEGs in a WebDataset, 2 workers"
            race = results.race(work, runs, in_order, rounds=5, unshuffled=runs)
    ratio = race.ratio("PyTorch", "hybrid-loader")
    results.at_least("a WebDataset, speed over PyTorch", ratio, 0.9, 1.4)


BENCHMARKS = padded_texts, generator, web_dataset
