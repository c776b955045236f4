"""Windows: over padded episodes in memory, and over a weather record in compressed zarr."""

import tempfile
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import peers
import zarr
from footprint import MIB, peak_bytes
from harness import Results, check_mixed, checksum, stored

import hybrid_loader as hl

OFFSETS = {"state": np.arange(-1, 1), "action": np.arange(16)}
EPISODE_BATCH = 250
TIMES, CHUNK, BATCH = 5, 25, 32
"""The times in a window and in a stored chunk, and the windows in a batch."""


def padded_episodes(results: Results, _: peers.Columns) -> None:
    count = 2000 if results.smoke else 200_000
    rng = np.random.default_rng(0)
    ids = np.repeat(np.arange(count // 100), rng.integers(100, 300, count // 100))[:count]
    steps = {key: rng.random((count, 14), np.float32) for key in OFFSETS}
    for column in steps.values():
        column[:, 0] = np.arange(count)
    firsts, lasts = ids.searchsorted(ids), ids.searchsorted(ids, side="right") - 1

    def gathered(anchors: np.ndarray) -> Any:
        window, valid = {}, {}
        first, last = firsts[anchors, None], lasts[anchors, None]
        for key, offsets in OFFSETS.items():
            wanted = anchors[:, None] + offsets
            rows = wanted.clip(first, last)
            window[key], valid[key] = steps[key].take(rows, axis=0), rows == wanted
        return window, valid

    def total(batches: Iterable[Any]) -> np.ndarray:
        """The first and the last row of a window, and whether they are real, stand for all."""
        return checksum(
            window["state"][:, 0, 0].sum(dtype=int)
            + window["action"][:, -1, 0].sum(dtype=int)
            + np.count_nonzero(valid["action"][:, -1])
            for window, valid in batches
        )

    def by_hand(order: np.ndarray) -> np.ndarray:
        return total(map(gathered, order.reshape(-1, EPISODE_BATCH)))

    def ours() -> np.ndarray:
        windows = hl.windows(steps, OFFSETS, episodes=ids, pad=True)
        with hl.Loader(windows, EPISODE_BATCH, shuffle=True) as loader:
            return total(loader)

    runs = {"hl.windows": ours, "NumPy by hand": lambda: by_hand(rng.permutation(count))}
    race = results.race("Padded episode windows", runs, by_hand(np.arange(count)))
    results.at_most("padded episode windows, time over a NumPy gather", race.ratio(*runs), 1.5, 1)


def write_weather(path: Path, count: int) -> Any:
    """Returns it opened with xarray. The first value of each field is the number of its time."""
    import xarray

    fields = np.random.default_rng(0).normal(280, 10, (count, 32, 64)).round(1).astype(np.float32)
    fields[:, 0, 0] = np.arange(count)
    grid, names = (CHUNK, *fields.shape[1:]), ["time", "y", "x"]
    zarr.create_group(path).create_array("heat", data=fields, chunks=grid, dimension_names=names)
    return xarray.open_zarr(path, chunks=None, consolidated=False)["heat"]


def weather_checksum(who: str, batches: Iterable[Any]) -> np.ndarray:
    times = [np.asarray(batch)[:, :, 0, 0].astype(int) for batch in batches]
    check_mixed(who, np.concatenate(times)[:, 0])
    return checksum(batch.sum() for batch in times)


def in_order(count: int) -> np.ndarray:
    return stored(np.arange(count - TIMES + 1)[:, None] + np.arange(TIMES), BATCH)


def our_epoch(heat: Any, **options: Any) -> np.ndarray:
    """A new loader each time, so that no chunk is left decoded from the last run."""
    with hl.Loader(hl.windows(heat, TIMES), BATCH, **options) as loader:
        return weather_checksum("hl.windows", loader)


def zarr_windows(results: Results, _: peers.Columns) -> None:
    import xbatcher
    from torch.utils.data import DataLoader
    from xbatcher.loaders.torch import MapDataset

    count, rng = 100 if results.smoke else 2000, np.random.default_rng(0)

    def decoded_once(array: Any) -> Iterator[np.ndarray]:
        fields, order = array[:], rng.permutation(count - TIMES + 1)
        for starts in np.split(order, range(BATCH, len(order), BATCH)):
            yield fields.take(starts[:, None] + np.arange(TIMES), axis=0)

    with tempfile.TemporaryDirectory() as folder:
        heat = write_weather(Path(folder), count)
        array = zarr.open_array(Path(folder, "heat"), mode="r")
        ours = partial(our_epoch, heat, shuffle=True)
        runs = {
            "hl.windows": ours,
            "decoded once": lambda: weather_checksum("the gather", decoded_once(array)),
        }
        race = results.race("Windows of zarr", runs, in_order(count))
        results.at_most("zarr windows, time over decoding once", race.ratio(*runs), 2, 1.3)

        # Without Dask, which is xbatcher's fastest way for so small a read.
        examples = xbatcher.BatchGenerator(
            heat, dict(heat.sizes) | {"time": TIMES}, input_overlap={"time": TIMES - 1}
        )

        def theirs(workers: int) -> Any:
            options = {"multiprocessing_context": "spawn", "persistent_workers": True}
            loader = DataLoader(
                MapDataset(examples), BATCH, True, num_workers=workers, **options if workers else {}
            )
            return lambda: weather_checksum("xbatcher", loader)

        workers = [0] if results.smoke else [0, 2]
        rivals = {f"xbatcher, {number} workers": theirs(number) for number in workers}
        runs = {"hl.windows": ours, **rivals}
        race = results.race("Windows of zarr, against xbatcher", runs, in_order(count), rounds=2)
        speed = min(race.ratio(name, "hl.windows") for name in rivals)
        results.at_least("zarr windows, speed over xbatcher", speed, 8, 20)


def window_memory(results: Results, _: peers.Columns) -> None:
    """A shuffled epoch with `ChunkShuffle`, whose memory should not depend on the series."""
    peaks = []
    for count in (100, 200) if results.smoke else (2000, 20_000):
        with tempfile.TemporaryDirectory() as folder:
            run = partial(our_epoch, write_weather(Path(folder), count), shuffle=hl.ChunkShuffle(4))
            work = f"Windows of {count:,} times"
            results.race(work, {"ChunkShuffle": run}, in_order(count), rounds=1)
            peaks.append(peak_bytes(run))
    results.at_most("windows, peak memory at 10 times the series", peaks[1] / peaks[0], 1.3, 1)
    results.facts["Peak allocation of windows; and at 10 times the series"] = (
        f"{peaks[0] / MIB:.0f} MiB; {peaks[1] / MIB:.0f} MiB"
    )


BENCHMARKS = padded_episodes, zarr_windows, window_memory
