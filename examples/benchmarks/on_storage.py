"""Sources that take real work to read: small records, and reads that wait."""

import contextlib
import functools
import itertools
import shutil
import tempfile
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
import peers
from array_record.python.array_record_module import ArrayRecordWriter
from harness import ZERO, Results, Run, add, check_numbers, checksum, loop, scanned, stored

import hybrid_loader as hl


def write_shards(folder: str, records: list[bytes], count: int = 4) -> list[str]:
    paths = [str(Path(folder, f"{number}.array_record")) for number in range(count)]
    for path, part in zip(paths, np.array_split(range(len(records)), count), strict=True):
        writer = ArrayRecordWriter(path, "group_size:1,uncompressed")
        for index in part:
            writer.write(records[index])
        writer.close()
    return paths


@contextlib.contextmanager
def small_shards(smoke: bool) -> Iterator[tuple[np.ndarray, list[str]]]:
    """Rows of 64 bytes, and the files that hold them as records."""
    rows = np.random.default_rng(0).integers(0, 256, (512 if smoke else 40_000, 64), np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        yield rows, write_shards(folder, list(map(bytes, rows)))


def cold_epochs(loader: hl.Loader) -> Run:
    """Jumps over epochs, so that nothing was read ahead while a peer had the clock."""

    def run() -> Any:
        loader.epoch += 10
        return loop(loader)

    return run


def parse(record: bytes) -> np.ndarray:
    return np.frombuffer(record, np.uint8)


def grain_workers(source: grain.MapDataset) -> grain.DatasetIterator:
    """Endless, so that the workers stay. Batches this small go faster through a pipe."""
    batches = source.shuffle(0).map(parse).batch(128).repeat()
    piped = grain.experimental.WithOptionsIterDataset(
        batches.to_iter_dataset(grain.ReadOptions(0, 0)),
        grain.experimental.DatasetOptions(min_shm_size=2**20),
    )
    return iter(piped.mp_prefetch(grain.MultiprocessingOptions(2, per_worker_buffer_size=4)))


def small_records(results: Results, _: peers.Columns) -> None:
    with small_shards(results.smoke) as (rows, paths):
        source = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(paths))
        seeds = itertools.count()

        def with_grain(threads: int) -> Run:
            options = grain.ReadOptions(threads, 4 * threads)
            return lambda: loop(
                source.shuffle(next(seeds)).map(parse).batch(128).to_iter_dataset(options)
            )

        loader, team = (
            hl.Loader(hl.array_records(paths), 128, shuffle=True, transforms=[parse], num_workers=n)
            for n in (0, 2)
        )
        runs = {"hybrid-loader": cold_epochs(loader), "hybrid-loader, 2 workers": cold_epochs(team)}
        runs |= {f"Grain, {threads} threads": with_grain(threads) for threads in (0, 2, 16)}
        with team, contextlib.closing(grain_workers(source)) as batches:
            runs["Grain, 2 workers"] = lambda: loop(itertools.islice(batches, len(loader)))
            race = results.race(f"{len(rows):,} small records", runs, stored(rows, 128), rounds=5)
    for ours, how in ("hybrid-loader", ""), ("hybrid-loader, 2 workers", " with 2 workers"):
        ratio = min(race.ratio(name, ours) for name in runs if "Grain" in name)
        results.at_least(f"small records{how}, speed over Grain's best", ratio, 2, 5)


class Remote:
    """Each read waits, as on network storage."""

    def __init__(self, count: int, seconds: float) -> None:
        self.count, self.seconds = count, seconds

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> np.ndarray:
        time.sleep(self.seconds)
        return np.full(16, index + 1, np.int32)  # No record is 0, which a total would not miss.

    def stored(self, batch_size: int) -> np.ndarray:
        return stored(16 * np.arange(1, self.count + 1), batch_size)


def remote_reads(results: Results, _: peers.Columns) -> None:
    source = Remote(128 if results.smoke else 4096, 0.005)
    pipeline = grain.MapDataset.source(source).shuffle(0).to_iter_dataset(grain.ReadOptions(16))
    runs = {
        "hybrid-loader": cold_epochs(hl.Loader(source, 64, shuffle=True, num_threads=16)),
        "Grain": lambda: loop(pipeline.batch(64)),
    }
    work = f"{len(source):,} reads of 5 ms, 16 threads"
    race = results.race(work, runs, source.stored(64), rounds=3)
    results.at_least("5 ms reads, speed over Grain", race.ratio("Grain", "hybrid-loader"), 0.9, 1)


def from_new_loaders(results: Results, _: peers.Columns) -> None:
    """Construction is on the clock, and nothing has been read ahead."""
    source = Remote(128 if results.smoke else 2048, 0.005)

    def epoch() -> Any:
        with hl.Loader(source, 32, shuffle=True, num_threads=16) as loader:
            return loop(loader)

    def with_grain() -> Any:
        records = grain.MapDataset.source(source).shuffle(0)
        return loop(records.to_iter_dataset(grain.ReadOptions(16)).batch(32))

    work = f"{len(source):,} reads of 5 ms, 16 threads, from new"
    runs = {"hybrid-loader": epoch, "Grain": with_grain}
    race = results.race(work, runs, source.stored(32), rounds=5)
    ratio = race.ratio("Grain", "hybrid-loader")
    results.at_least("5 ms reads from a new loader, speed over Grain", ratio, 0.9, 1)

    def first_batch() -> Any:
        with hl.Loader(source, 32) as loader:
            return checksum([next(iter(loader)).sum()])

    runs = {
        "first batch": first_batch,
        "its reads": lambda: checksum([sum(source[i] for i in range(32)).sum()]),
    }
    work, in_order = "One batch of 5 ms reads, one thread", Remote(32, 0).stored(32)
    race = results.race(work, runs, in_order, unshuffled=runs)
    ratio = race.ratio("first batch", "its reads")
    results.at_most("first batch of 5 ms reads, time over its reads", ratio, 2)


def many_files(results: Results, _: peers.Columns) -> None:
    """As many shuffled records from 512 files as from 32, once a first run has opened them."""
    size, steps = (64, 10) if results.smoke else (50_000, 500)
    rows = np.random.default_rng(0).integers(0, 256, (size, 64), np.uint8)

    def expected(count: int) -> np.ndarray:
        """The files are copies, so a loader of the records' numbers tells which must come."""
        with hl.Loader(np.arange(count * size, dtype=np.int32), 128, shuffle=True) as loader:
            numbers = np.concatenate([batch for batch, _ in loader.iterate(steps=steps)])
        check_numbers(f"{count} files", numbers, count * size, shuffled=True, whole=False)
        return stored(rows.sum(1)[np.sort(numbers) % size], 128)

    def read(loader: hl.Loader) -> np.ndarray:
        return checksum(batch.sum() for batch, _ in loader.iterate(steps=steps))

    in_order, runs = {f"{count} files": expected(count) for count in (32, 512)}, {}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as loaders:
        paths = [str(Path(folder, str(number))) for number in range(512)]
        (written,) = write_shards(folder, list(map(bytes, rows)), 1)
        for path in paths:
            shutil.copy(written, path)
        for count in 32, 512:
            started = time.perf_counter()
            loader = hl.Loader(
                hl.array_records(paths[:count]), 128, shuffle=True, transforms=[parse]
            )
            read(loaders.enter_context(loader))
            fact = f"The first {128 * steps:,} records of {count} ArrayRecord files, with opening"
            results.facts[fact] = f"{time.perf_counter() - started:.1f} s"
            runs[f"{count} files"] = functools.partial(read, loader)
        work = f"{128 * steps:,} records from open files of {size:,}"
        race = results.race(work, runs, in_order, rounds=5, warm_up=False)
    results.at_most("512 ArrayRecord files, time over 32", race.ratio("512 files", "32 files"), 3)


def costly_matrix() -> jax.Array:
    """Large enough that its square takes a millisecond, on whatever device there is."""

    def seconds(matrix: jax.Array) -> float:
        return min(timeit.repeat(lambda: (matrix @ matrix).block_until_ready(), number=1))

    matrices = (jnp.eye(2**power) / 2 for power in itertools.count(9))
    return next(matrix for matrix in matrices if seconds(matrix) > 0.001)


def slow_reads(results: Results, data: peers.Columns) -> None:
    """Reads wait 0.7 times as long as the steps compute, and should hide behind them."""
    steps, weights = -(-peers.length(data) // 128), costly_matrix()

    def step(carry: Any, batch: Any, mask: Any) -> tuple[Any, None]:
        total, weights = carry
        return (add(total, batch), jnp.tanh(weights @ weights) + jnp.eye(len(weights)) / 4), None

    @jax.jit
    def compute(batch: Any) -> Any:
        def body(carry: Any, number: Any) -> tuple[Any, None]:
            # The flip keeps XLA from summing the batch once and for all.
            return step(
                carry, jax.tree.map(lambda x: x ^ (number & 1).astype(x.dtype), batch), None
            )

        return jax.lax.scan(body, (ZERO, weights), jnp.arange(steps))[0]

    batch = jax.device_put(peers.ready_batches(data, 128)[0])

    def alone() -> None:
        jax.block_until_ready(compute(batch))

    seconds = np.median(timeit.repeat(alone, number=1, repeat=3)[1:])

    def wait(rows: Any) -> Any:
        time.sleep(0.7 * seconds * peers.length(rows) / peers.length(data))
        return rows

    loader = hl.Loader(data, 128, shuffle=True, pad_value=0, transforms=[hl.BatchMap(wait)])
    runs = {"with slow reads": scanned(loader, step, (ZERO, weights)), "with no loader": alone}
    race = results.race(
        "Epoch of real steps", runs, stored(data, 128), 5, repeat=2, unchecked=["with no loader"]
    )
    ratio = race.ratio("with slow reads", "with no loader")
    results.at_most("slow reads, time over compute alone", ratio, 1.15, 1.02)


BENCHMARKS = slow_reads, small_records, remote_reads, from_new_loaders, many_files
