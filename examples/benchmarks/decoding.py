"""JPEGs from ArrayRecord, decoded by two workers."""

import io
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import grain
import numpy as np
import peers
import psutil
from harness import Race, Results, checksum, loop, wait_until_idle
from on_storage import cold_epochs, write_shards
from PIL import Image

import hybrid_loader as hl

OPTIONS = {"batch_size": 64, "shuffle": True, "num_workers": 2}
TEAMS = 8
"""A worker decodes up to 7% faster or slower for life, by the luck of its buffers' alignment.
So each loader races with this many pairs of them."""


def decode(record: bytes) -> np.ndarray:
    return np.array(Image.open(io.BytesIO(record)).resize((96, 96), Image.Resampling.BILINEAR))


def make_jpeg(rng: np.random.Generator) -> bytes:
    smooth = Image.fromarray(rng.integers(0, 256, (32, 32, 3), np.uint8)).resize((256, 256))
    file = io.BytesIO()
    smooth.save(file, "JPEG", quality=90)
    return file.getvalue()


class Decoded:
    """The PyTorch dataset, with the same bulk reads as ours."""

    def __init__(self, paths: list[str]) -> None:
        self.records = hl.array_records(paths)

    def __len__(self) -> int:
        return len(self.records)

    def __getitems__(self, indices: list[int]) -> list[np.ndarray]:
        return [decode(record) for record in self.records.__getitems__(indices)]


def with_torch(paths: list[str]) -> Any:
    from torch.utils.data import DataLoader

    warnings.filterwarnings("ignore", "os.fork")  # PyTorch forks, as it does for its users.
    return DataLoader(Decoded(paths), persistent_workers=True, **OPTIONS)


def with_grain(paths: list[str]) -> Any:
    source = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(paths))
    decoded = source.shuffle(0).map(decode).to_iter_dataset(grain.ReadOptions(0, 0))
    workers = grain.MultiprocessingOptions(OPTIONS["num_workers"])
    return iter(decoded.batch(OPTIONS["batch_size"]).mp_prefetch(workers))


def with_ours(paths: list[str]) -> hl.Loader:
    return hl.Loader(hl.array_records(paths), transforms=[decode], **OPTIONS)


def jpegs(results: Results, _: peers.Columns) -> None:
    import torch.utils.data  # noqa: F401  # Not to be timed with the first batch.

    rng = np.random.default_rng(0)
    distinct, copies = [make_jpeg(rng) for _ in range(128)], 1 if results.quick else 32
    total = copies * checksum([decode(record) for record in distinct])
    starts: dict[str, list[float]] = {}
    workers: dict[str, set[psutil.Process]] = {}

    def started(name: str, make: Callable[[list[str]], Any]) -> Any:
        wait_until_idle()
        others, before = set(psutil.Process().children()), time.perf_counter()
        made = make(paths)
        next(iter(made))
        starts.setdefault(name, []).append(time.perf_counter() - before)
        workers[name] = set(psutil.Process().children()) - others
        return made

    def race_new_workers() -> Race:
        started("Grain", with_grain).close()
        theirs = started("PyTorch", with_torch)
        with started("hybrid-loader", with_ours) as ours:
            runs = {
                "hybrid-loader": cold_epochs(ours),
                "PyTorch": lambda: loop(batch.numpy() for batch in theirs),
            }
            race = results.race(f"{128 * copies:,} JPEGs, 2 workers", runs, total, rounds=3)
            for name in runs:
                size = sum(worker.memory_full_info().uss for worker in workers[name]) / 2**20
                results.facts[f"Private memory of 2 JPEG workers: {name}"] = f"{size:.0f} MiB"
        return race

    with tempfile.TemporaryDirectory() as folder:
        paths = write_shards(folder, distinct * copies)
        for _ in range(1 if results.quick else TEAMS):
            race = race_new_workers()
    results.at_least("JPEGs, speed over PyTorch", race.ratio("PyTorch", "hybrid-loader"), 1, 1.5)
    for name, seconds in starts.items():
        results.facts[f"First JPEG batch with 2 workers: {name}"] = f"{np.median(seconds):.2f} s"


BENCHMARKS = (jpegs,)
