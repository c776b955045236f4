"""Tar shards and JSON lines, read through their indices."""

import contextlib
import io
import json
import os
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import peers
from harness import Results, Run, checksum, mixed_checksum, stored

import hybrid_loader as hl

BATCH_SIZE = 256
SHUFFLES = {"shuffle=True": True, "ChunkShuffle": hl.ChunkShuffle()}


@contextlib.contextmanager
def folder_and_cache() -> Iterator[Path]:
    """A folder for data, while indices go to an empty cache."""
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=cache),
    ):
        yield Path(folder)


def first_open(results: Results, name: str, make: Callable[[], Any]) -> None:
    started = time.perf_counter()
    records = len(make())
    seconds = time.perf_counter() - started
    results.facts[f"Building the index of {records:,} {name}"] = f"{seconds:.2f} s"


def epochs(make: Callable[[], Any], numbers: Callable[[Any], np.ndarray]) -> dict[str, Run]:
    """For each shuffle, an epoch of a new source in a new loader."""

    def epoch(shuffle: Any) -> np.ndarray:
        with hl.Loader(make(), BATCH_SIZE, shuffle=shuffle) as loader:
            return mixed_checksum(map(numbers, loader))

    return {f"hybrid-loader, {name}": lambda x=x: epoch(x) for name, x in SHUFFLES.items()}


def write_tar(path: Path, rows: np.ndarray, first: int) -> None:
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for number, row in enumerate(rows, first):
            for suffix, data in ("bin", bytes(row)), ("cls", b"%d" % number):
                member = tarfile.TarInfo(f"{path.stem}-{number:06}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def tar_shards(results: Results, _: peers.Columns) -> None:
    import webdataset

    rows = np.random.default_rng(0).integers(0, 256, (400 if results.smoke else 20_000, 784))
    rows = rows.astype(np.uint8)
    with folder_and_cache() as folder:
        paths = [str(folder / f"{number}.tar") for number in range(8)]
        for number, part in enumerate(np.split(rows, len(paths))):
            write_tar(Path(paths[number]), part, number * len(part))

        def numbers(data: Any, labels: Any) -> np.ndarray:
            return np.add([*map(len, data)], [*map(int, labels)])

        def theirs() -> np.ndarray:
            samples = webdataset.WebDataset(paths, shardshuffle=len(paths)).shuffle(1000)
            batches = samples.to_tuple("bin", "cls").batched(BATCH_SIZE)
            return mixed_checksum(numbers(*batch) for batch in batches)

        first_open(results, "tar samples", lambda: hl.tar_shards(paths))
        ours = epochs(lambda: hl.tar_shards(paths), lambda x: numbers(x["bin"], x["cls"]))
        in_order = stored(np.arange(len(rows)) + rows.shape[1], BATCH_SIZE)
        runs = ours | {"WebDataset": theirs}
        race = results.race(f"{len(rows):,} small tar samples", runs, in_order, rounds=3)
    for name, run in zip(SHUFFLES, ours, strict=True):
        results.at_least(
            f"Tar shards, {name}, speed over WebDataset", race.ratio("WebDataset", run), 2, 10
        )


def json_lines(results: Results, _: peers.Columns) -> None:
    rng, size = np.random.default_rng(0), 400 if results.smoke else 100_000
    words = ["the", "a", "loader", "reads", "naïve", '"quoted"', "line\n", "of", "text"]
    texts = [" ".join(rng.choice(words, rng.integers(20, 200))) for _ in range(1000)]
    with folder_and_cache() as folder:
        paths = [folder / f"{number}.jsonl" for number in range(4)]
        for number, path in enumerate(paths):
            numbers = range(1 + number * size // 4, 1 + (number + 1) * size // 4)
            rows = ({"id": n, "text": texts[n % 1000], "score": n / 7} for n in numbers)
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))

        def plain() -> np.ndarray:
            total = 0
            for path in paths:
                with open(path, encoding="utf-8") as lines:
                    for line in lines:
                        total += json.loads(line)["id"]
            return checksum([total])

        first_open(results, "JSON lines", lambda: hl.json_lines(paths))
        ours = epochs(lambda: hl.json_lines(paths), lambda batch: batch["id"])
        runs = ours | {"json.loads": plain}
        work, in_order = f"{size:,} JSON lines", stored(np.arange(1, size + 1), BATCH_SIZE)
        race = results.race(work, runs, in_order, rounds=5, unshuffled=["json.loads"])
    for name, run in zip(SHUFFLES, ours, strict=True):
        results.at_most(
            f"JSON lines, {name}, time over json.loads", race.ratio(run, "json.loads"), 3, 1.5
        )


BENCHMARKS = (tar_shards, json_lines)
