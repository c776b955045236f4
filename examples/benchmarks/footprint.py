"""What must stay flat: start-up, memory, threads and descriptors, as things grow."""

import gc
import time
import timeit
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import peers
import psutil
from harness import ZERO, Results, check, check_numbers, checksum, loop, scan_step, scanned, stored

import hybrid_loader as hl

# No public call lets one machine play a host of a large cluster.
from hybrid_loader._order.epochs import EpochOrder

MIB = 2**20


class Virtual:
    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> np.ndarray:
        return np.full(8, index, np.int64).view(np.uint8)  # Its number, in 64 bytes.


def peak_bytes(work: Callable[[], Any]) -> int:
    """The most that Python and NumPy held at once during `work`, beyond what they had."""
    tracemalloc.start()
    work()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak


def time_over(work: Callable[[], Any], other: Callable[[], Any]) -> float:
    """The ratio of two short pieces of work, which run in turn."""
    seconds = partial(timeit.timeit, number=3)
    return float(np.median([seconds(work) / seconds(other) for _ in range(31)]))


def start_up(results: Results, data: peers.Columns) -> None:
    def first_batch(source: Any, **options: Any) -> float:
        started = time.perf_counter()
        with hl.Loader(source, 128, shuffle=True, **options) as loader:
            next(iter(loader))
            return time.perf_counter() - started

    small, large = (partial(first_batch, Virtual(10**x), num_threads=0) for x in (4, 12))
    for count in 10**4, 10**12:
        with hl.Loader(Virtual(count), 128, shuffle=True) as loader:
            numbers = next(iter(loader)).view(np.int64)[:, 0]
        check_numbers(f"the first batch of {count:,}", numbers, count, shuffled=True, whole=False)
    results.at_most("start-up time, 10^12 records over 10^4", time_over(large, small), 1.25)
    ratio = peak_bytes(large) / peak_bytes(small)
    results.at_most("start-up memory, 10^12 records over 10^4", ratio, 1.25)

    seconds = np.median([first_batch(data) for _ in range(9)])
    results.facts["First batch from memory, as an iterator"] = f"{1000 * seconds:.1f} ms"
    started = time.perf_counter()
    loader = hl.Loader(data, 128, shuffle=True)
    jax.block_until_ready(loader.next(loader.init_state()))
    seconds = time.perf_counter() - started
    results.facts["First batch from memory, in jit, with compiling"] = f"{1000 * seconds:.0f} ms"


def many_hosts(results: Results, _: peers.Columns) -> None:
    def locate(hosts: int) -> Callable[[], Any]:
        order = EpochOrder(10**12, 128 * hosts, shuffle=True)
        rows = np.arange(128 * (hosts - 1), 128 * hosts, dtype=np.uint32)
        seed, steps = np.zeros(2, np.uint32), np.arange(32, dtype=np.uint32)
        return partial(order.locate, seed, steps, rows)

    for hosts in 1, 1024:
        indices = locate(hosts)()[0]
        check_numbers(f"one of {hosts:,} hosts", indices, 10**12, shuffled=True, whole=False)
    ratio = time_over(locate(1024), locate(1))
    results.at_most("a host's 128 rows, time among 1,024 hosts over 1", ratio, 1.25)


def usage() -> np.ndarray:
    """Resident MiB, threads and descriptors."""
    process = psutil.Process()
    return np.array([process.memory_info().rss / MIB, process.num_threads(), process.num_fds()])


def report_growth(results: Results, over: str, before: np.ndarray) -> np.ndarray:
    now = usage()
    memory, threads, descriptors = now - before
    text = f"{memory:+.1f} MiB, {threads:+.0f} threads, {descriptors:+.0f} descriptors"
    results.facts[f"Growth over {over}"] = text
    return now


def soak(results: Results, data: peers.Columns) -> None:
    steps, loaders = (1000, 2) if results.smoke else (100_000, 200)
    # So many records that the steps are a whole number of epochs, whose total is known.
    records = {name: column[: 800 if results.smoke else 40_000] for name, column in data.items()}
    in_order = steps * 16 // peers.length(records) * stored(records, 16)
    labels = steps * 16 // peers.length(records) * stored(records["label"], 16)
    with hl.Loader(records, 16, shuffle=True) as loader:
        scan, batches = scanned(loader, steps=steps), loader.iterate()

        def both_views() -> None:
            check("the long scan", np.asarray(scan()), in_order, must_shuffle=True)
            found = checksum(next(batches)[0]["label"].sum() for _ in range(steps))
            check("the long iterator", found, labels, must_shuffle=True)

        both_views()
        before = usage()
        for half in "first", "next":
            for _ in range(5):
                both_views()
            before = report_growth(results, f"the {half} {5 * steps:,} steps in each view", before)

    def use_and_drop(number: int) -> None:
        loader = hl.Loader(data, 128, shuffle=True, seed=number, num_workers=int(number % 40 == 0))
        next(iter(loader))
        jax.block_until_ready(loader.scan(scan_step, ZERO, loader.init_state(), steps=2))

    for number in range(loaders // 10 + 1):
        use_and_drop(number)
    gc.collect()
    before = usage()
    for number in range(1, loaders + 1):
        use_and_drop(number)
    gc.collect()
    report_growth(results, f"{loaders} loaders made, compiled and dropped", before)


def ten_times_the_data(results: Results, data: peers.Columns) -> None:
    def cost(data: peers.Columns) -> tuple[float, int]:
        with hl.Loader(data, 128, shuffle=True, pad_value=0) as loader:
            run, work = scanned(loader), f"Epoch of {peers.length(data):,} images"
            race = results.race(work, {"scan": run}, stored(data, 128), repeat=3)
        return race.medians["scan"], peak_bytes(lambda: loop(hl.Loader(data, 128, shuffle=True)))

    larger = {name: np.concatenate([column] * 10) for name, column in data.items()}
    (time_1, peak_1), (time_10, peak_10) = cost(data), cost(larger)
    results.facts["Time for 10 times the data"] = f"{time_10 / time_1:.1f}x"
    results.facts["Iterator's peak allocation, beyond the data; and for 10 times the data"] = (
        f"{peak_1 / MIB:.1f} MiB; {peak_10 / MIB:.1f} MiB"
    )


BENCHMARKS = start_up, many_hosts, ten_times_the_data, soak
