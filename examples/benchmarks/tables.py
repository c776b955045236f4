"""Rows of 16 floats and 64 tokens, from Parquet and from a Hugging Face dataset."""

import os
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import peers
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from harness import Results, check, mixed_checksum, stored

import hybrid_loader as hl

BATCH_SIZE = 256
GROUP_ROWS = 4_000
FILES = 5
"""Each holds ten whole row groups."""


def make_table(rows: int) -> pa.Table:
    rng = np.random.default_rng(0)
    columns = {
        "x": rng.standard_normal((rows, 16), np.float32),
        "tokens": rng.integers(0, 50_000, (rows, 64), np.int32),
    }
    columns["tokens"][:, 0] = np.arange(rows) % 50_000 + 1  # The row's number, for the checks.
    return pa.table(
        {
            name: pa.ListArray.from_arrays(np.arange(rows + 1) * x.shape[1], x.ravel())
            for name, x in columns.items()
        }
    )


def first_tokens(table: pa.Table) -> np.ndarray:
    """Only these are summed, so that the race is between the readers."""
    return stored(pc.list_element(table["tokens"], 0).to_numpy(), BATCH_SIZE)


def total(batches: Iterable[Any]) -> np.ndarray:
    return mixed_checksum(batch["tokens"][:, 0].copy() for batch in batches)


def epoch(source: Any, shuffle: Any) -> np.ndarray:
    with hl.Loader(source, BATCH_SIZE, shuffle=shuffle) as loader:
        return total(loader)


def import_datasets() -> Any:
    os.environ.update(HF_DATASETS_OFFLINE="1", HF_HUB_OFFLINE="1")
    import datasets

    datasets.disable_progress_bars()
    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # Else each streamed epoch ends in 5 s idle.
    return datasets


def parquet(results: Results, _: peers.Columns) -> None:
    datasets = import_datasets()
    table = make_table(2_000 if results.smoke else 200_000)
    rows, expected = len(table), first_tokens(table)

    def read_table() -> np.ndarray:
        """Even with use_threads=False, it decodes on as many cores as Arrow's pool has."""
        cores = pa.cpu_count()
        pa.set_cpu_count(1)
        found = pq.read_table(paths, use_threads=False)
        pa.set_cpu_count(cores)
        return first_tokens(found)

    def stream() -> Any:
        options = {"data_files": paths, "split": "train", "streaming": True, "cache_dir": folder}
        shuffled = datasets.load_dataset("parquet", **options).shuffle(0, buffer_size=10_000)
        return shuffled.with_format("numpy")

    with tempfile.TemporaryDirectory() as folder:
        paths = [f"{folder}/{number}.parquet" for number in range(FILES)]
        for number, path in enumerate(paths):
            pq.write_table(table.slice(number * rows // FILES, rows // FILES), path, GROUP_ROWS)
        runs = {
            "hybrid-loader": lambda: epoch(hl.parquet(paths), hl.ChunkShuffle()),
            "read_table, one thread, no shuffle": read_table,
            "Hugging Face's streaming with iter": lambda: total(stream().iter(BATCH_SIZE)),
        }
        ours, plain, in_bulk = runs
        race = results.race(f"{rows:,} rows of Parquet", runs, expected, 5, unshuffled=[plain])
    results.at_most("Parquet, time over read_table", race.ratio(ours, plain), 3.5, 2)
    speed = race.ratio(in_bulk, ours)
    results.at_least("Parquet, speed over Hugging Face's streaming in batches", speed, 1.5)


def hugging_face(results: Results, _: peers.Columns) -> None:
    datasets = import_datasets()
    table = make_table(1_000 if results.smoke else 100_000)
    with tempfile.TemporaryDirectory() as folder:
        datasets.Dataset(table).save_to_disk(folder)
        dataset = datasets.load_from_disk(folder).with_format("numpy")
        runs = {
            "hybrid-loader": lambda: epoch(dataset, True),
            "Hugging Face": lambda: total(dataset.shuffle(keep_in_memory=True).iter(BATCH_SIZE)),
        }
        work = f"{len(table):,} rows of a Hugging Face dataset"
        race = results.race(work, runs, first_tokens(table), rounds=3)
    speed = race.ratio("Hugging Face", "hybrid-loader")
    results.at_least("Hugging Face dataset, speed over its NumPy batches", speed, 15, 60)


def many_parquet_files(results: Results, _: peers.Columns) -> None:
    count = 20 if results.smoke else 1_000
    table = make_table(100 * count)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(count):
            pq.write_table(table.slice(100 * number, 100), Path(folder) / f"{number:04}.parquet")
        started = time.perf_counter()
        source = hl.parquet(folder)
        assert len(source) == len(table)
        seconds = time.perf_counter() - started
        found = epoch(source, hl.ChunkShuffle())
    check(f"{count:,} Parquet files", found, first_tokens(table), must_shuffle=True)
    results.facts[f"Opening {count:,} Parquet files"] = f"{seconds:.2f} s"


BENCHMARKS = parquet, hugging_face, many_parquet_files
