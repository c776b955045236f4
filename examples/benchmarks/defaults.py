"""The default `cache_size` beside hand-picked ones, on very different work."""

from typing import Any

import numpy as np
import peers
from harness import Results, scanned, stored
from on_storage import Remote, parse, small_shards

import hybrid_loader as hl


def compare(
    results: Results,
    work: str,
    in_order: np.ndarray,
    sizes: list[int],
    repeat: int,
    rounds: int = 3,
    **options: Any,
) -> None:
    options["pad_value"] = 0  # The step sums all rows.
    default = hl.Loader(shuffle=True, **options)
    others = [size for size in sizes if size != default.cache_size][: 1 if results.smoke else None]
    loaders = {str(size): hl.Loader(shuffle=True, cache_size=size, **options) for size in others}
    name = f"default ({default.cache_size})"
    runs = {name: scanned(default)} | {size: scanned(x) for size, x in loaders.items()}
    race = results.race(f"By cache_size: {work}", runs, in_order, rounds, repeat)
    ratio = max(race.ratio(name, size) for size in loaders)
    results.at_most(f"default cache_size, time over the best: {work}", ratio, 1.25, 1.1)
    for loader in default, *loaders.values():
        loader.close()


def default_cache(results: Results, data: peers.Columns) -> None:
    """Each round takes many blocks of every size, or read-ahead would work off the clock."""
    rng, scale = np.random.default_rng(0), 0.01 if results.smoke else 1
    compare(
        results, "images", stored(data, 128), [8, 16, 64, 128], 10, 5, source=data, batch_size=128
    )

    tiny = rng.integers(0, 256, (int(400_000 * scale), 4), np.int32)
    options: dict[str, Any] = {"source": tiny, "batch_size": 8}
    compare(results, "tiny batches", stored(tiny, 8), [256, 2048, 16384], 12, rounds=7, **options)

    huge = rng.integers(0, 256, (400, int(2**20 * scale)), np.uint8)
    compare(results, "50 MB batches", stored(huge, 50), [1, 2, 4], 3, source=huge, batch_size=50)

    rows = list(tiny)
    compare(
        results, "Python records", stored(tiny, 32), [64, 512, 4096], 4, source=rows, batch_size=32
    )

    remote = Remote(int(8192 * scale), 0.001)
    options = {"source": remote, "batch_size": 32, "num_threads": 16}
    compare(results, "slow reads", remote.stored(32), [1, 4, 64], 3, **options)


def default_cache_with_workers(results: Results, _: peers.Columns) -> None:
    """Records so cheap that the price of a refill shows."""
    with small_shards(results.smoke) as (rows, paths):
        source = hl.array_records(paths)
        options: dict[str, Any] = {"batch_size": 128, "transforms": [parse], "num_workers": 2}
        work = "small records, 2 workers"
        compare(results, work, stored(rows, 128), [8, 16, 64], 8, source=source, **options)


BENCHMARKS = default_cache, default_cache_with_workers
