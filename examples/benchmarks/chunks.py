"""Data in compressed chunks: what a shuffle costs, how it grows, and how well it mixes."""

import itertools
import runpy
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import peers
import zarr
from footprint import MIB, peak_bytes
from harness import Results, check_numbers, checksum, stored

import hybrid_loader as hl

ROWS = 500
WINDOW = 16


def write_hdf5(path: Path, images: np.ndarray) -> Path:
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=images, chunks=(ROWS, *images.shape[1:]), compression="gzip")
    return path


def epoch(array: Any, **options: Any) -> np.ndarray:
    """The first pixel row of each image is enough to show that none is lost."""
    with hl.Loader(array, 128, **options) as loader:
        return checksum(batch[:, 14].sum() for batch in loader)


def compressed_arrays(results: Results, data: peers.Columns) -> None:
    def each_chunk_once(array: Any) -> np.ndarray:
        return checksum(array[x : x + ROWS][:, 14].sum() for x in range(0, len(images), ROWS))

    images = data["image"]
    with tempfile.TemporaryDirectory() as folder:
        gzip, grid = zarr.codecs.GzipCodec(), (ROWS, *images.shape[1:])
        in_zarr = zarr.create_array(Path(folder, "z"), data=images, chunks=grid, compressors=gzip)
        with h5py.File(write_hdf5(Path(folder, "x.h5"), images)) as file:
            for name, array in ("HDF5", file["x"]), ("zarr", in_zarr):
                runs = {
                    "shuffle=True": partial(epoch, array, shuffle=True),
                    "each chunk once": partial(each_chunk_once, array),
                }
                work, in_order = f"Gzipped {name}", stored(images[:, 14], 128)
                race = results.race(work, runs, in_order, 5, unshuffled=["each chunk once"])
                ratio = race.ratio(*runs)
                results.at_most(
                    f"gzipped {name}, time over decoding each chunk once", ratio, 2, 1.2
                )


def past_chunk_memory(results: Results, data: peers.Columns) -> None:
    size = 4 * WINDOW * ROWS
    images = data["image"][:size]
    options = {"shuffle": hl.ChunkShuffle(WINDOW), "chunk_memory": size * images[0].nbytes}
    costs = []
    with tempfile.TemporaryDirectory() as folder:
        for copies in 1, 10:
            rows = np.concatenate([images] * copies)
            with h5py.File(write_hdf5(Path(folder, "x.h5"), rows)) as file:
                run, work = partial(epoch, file["x"], **options), f"{copies}x chunk_memory of HDF5"
                race = results.race(
                    work, {"ChunkShuffle": run}, stored(rows[:, 14], 128), rounds=3, warm_up=False
                )
                costs.append((race.medians["ChunkShuffle"], peak_bytes(run)))
    (time_1, peak_1), (time_10, peak_10) = costs
    results.at_most("ChunkShuffle, time a record at 10 times the data", time_10 / time_1 / 10, 1.25)
    results.at_most("ChunkShuffle, peak memory at 10 times the data", peak_10 / peak_1, 1.25)
    window = images[: WINDOW * ROWS].nbytes
    results.facts["ChunkShuffle's peak allocation, and its window"] = (
        f"{peak_10 / MIB:.0f} MiB, {window / MIB:.0f} MiB"
    )


def through_a_buffer(count: int, size: int, rng: np.random.Generator) -> list[int]:
    """The order that a shuffle buffer gives to records that come as they are stored."""
    held, order = list(range(min(size, count))), []
    for index, place in enumerate(rng.integers(len(held), size=count - len(held)), len(held)):
        order.append(held[place])
        held[place] = index
    return order + rng.permutation(held).tolist()


def mixing(results: Results, data: peers.Columns) -> None:
    """Five epochs of the quickstart's model, on images sorted by label."""
    quickstart = runpy.run_path(str(Path(__file__).parent.parent / "quickstart.py"))
    count = len(data["label"]) * 5 // 6
    by_label = data["label"][:count].argsort(kind="stable")
    train = {name: column[by_label] for name, column in data.items()}
    train["number"] = np.arange(count, dtype=np.int32)
    test = {name: column[count:] for name, column in data.items()}

    def loaded(shuffle: Any, seed: int) -> Iterator[Any]:
        with hl.Loader(train, 128, shuffle=shuffle, seed=seed, remainder="drop") as loader:
            for _ in range(5):
                yield from loader

    def buffered(in_new_order: bool, seed: int) -> Iterator[Any]:
        rng, chunks = np.random.default_rng(seed), np.split(np.arange(count), range(0, count, ROWS))
        for _ in range(5):
            places = rng.permutation(len(chunks)) if in_new_order else range(len(chunks))
            stored = np.concatenate([chunks[place] for place in places])
            order = stored[through_a_buffer(count, WINDOW * ROWS, rng)]
            for rows in order[: count - count % 128].reshape(-1, 128):
                yield {name: column[rows] for name, column in train.items()}

    orders = {
        "a full shuffle": partial(loaded, True),
        "ChunkShuffle(16)": partial(loaded, hl.ChunkShuffle(WINDOW, size=ROWS)),
        "ChunkShuffle(64)": partial(loaded, hl.ChunkShuffle(4 * WINDOW, size=ROWS)),
        "a buffer of 16 chunks": partial(buffered, False),
        "a buffer of 16 chunks, which come shuffled": partial(buffered, True),
    }
    for name, order in orders.items():
        labels, scores = [], []
        for seed in range(1 if results.smoke else 3):
            batches, numbers = order(seed), []
            params = quickstart["init"](first := next(batches))
            for batch in itertools.chain([first], batches):
                params, _ = quickstart["train_step"](params, batch)
                labels.append(len(np.unique(batch["label"])))
                numbers.append(batch["number"])
            for one_epoch in np.reshape(numbers, (5, count - count % 128)):
                check_numbers(name, one_epoch, count, shuffled=True, whole=False)
            scores.append(float(quickstart["accuracy"](params, test)))
        results.facts[f"Sorted by label, {name}: labels in a batch; accuracy"] = (
            f"{np.mean(labels):.1f}; {min(scores):.1%} to {max(scores):.1%}"
        )


BENCHMARKS = compressed_arrays, past_chunk_memory, mixing
