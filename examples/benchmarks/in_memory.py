"""Shuffled epochs of images in host memory, with a step that only sums the batch."""

import contextlib
import functools
import io
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
import peers
from harness import ZERO, Results, Run, add, check, loop, scan_step, scanned, stored
from peers import Columns

import hybrid_loader as hl

BATCH = 128
CHAINS = 8


def shuffled(data: Any, **options: Any) -> hl.Loader:
    """Its padding is zeros, so that the step needs no mask and is the same as the peers'."""
    return hl.Loader(data, BATCH, shuffle=True, pad_value=0, **options)


def compiled_epoch(results: Results, data: Columns) -> None:
    def in_jit(epoch: Any, loader: hl.Loader) -> Run:
        jitted = jax.jit(functools.partial(epoch, loader), donate_argnums=0)
        return peers.threaded(jitted, loader.init_state())

    def by_scan(loader: hl.Loader, state: hl.State) -> Any:
        return loader.scan(scan_step, ZERO, state)[::2]

    def by_next(loader: hl.Loader, state: hl.State) -> Any:
        def body(carry: Any, _: None) -> tuple[Any, None]:
            batch, _, state = loader.next(carry[1])
            return (add(carry[0], batch), state), None

        return jax.lax.scan(body, (ZERO, state), length=len(loader))[0]

    loader = shuffled(data)
    outside, inside, resident = (f"hybrid-loader{x}" for x in ("", ", inside jit", ", resident"))
    stepped, by_hand = "lax.scan over loader.next", "hand-written blocks from a thread"
    gather, limit = "hand-written resident gather", "batches already on the device"
    runs = {
        outside: scanned(loader),
        inside: in_jit(by_scan, shuffled(data)),
        resident: scanned(shuffled(jax.device_put(data))),
        stepped: in_jit(by_next, shuffled(data)),
        f"{stepped}, resident": in_jit(by_next, shuffled(jax.device_put(data))),
        by_hand: peers.threaded_blocks(data, BATCH, loader.cache_size),
        gather: peers.resident_gather(data, BATCH),
        limit: peers.batches_on_device(data, BATCH),
    }
    race = results.race(
        "Epoch in scan", runs, stored(data, BATCH), rounds=17, repeat=4, unshuffled=[limit]
    )
    results.at_most("scan, time over hand-written blocks", race.ratio(outside, by_hand), 1.1)
    results.at_most("scan inside jit, time over a scan of next", race.ratio(inside, stepped), 1)
    for name, ours, aim in ("scan", outside, 1.05), ("scan inside jit", inside, 1.2):
        results.at_most(f"{name}, time over the limit", race.ratio(ours, limit), None, aim)
        results.at_most(f"{name}, time over a resident gather", race.ratio(ours, gather), 1.25, 0.7)
    for name in stepped, f"{stepped}, resident":
        results.at_most(f"{name}, time over a resident gather", race.ratio(name, gather), 1.25, 0.7)
    ratio = race.ratio(resident, gather)
    results.at_most("resident scan, time over a hand-written gather", ratio, 1.25)


def scan_beside_peers(results: Results, data: Columns) -> None:
    sizes = (4,) if results.smoke else (16, 32, 64, 128, 256, 384)
    sweep = {f"jax-sgmc, cache of {x} batches": peers.sgmc_scan(data, BATCH, x) for x in sizes}
    in_order = stored(data, BATCH)
    best = results.fastest("jax-sgmc, by cache size", sweep, in_order, rounds=3, repeat=5)
    runs = {"hybrid-loader": scanned(shuffled(data)), best: sweep[best]}
    race = results.race("Epoch in scan, beside jax-sgmc", runs, in_order, rounds=11, repeat=5)
    results.at_least("scan, speed over jax-sgmc", race.ratio(best, "hybrid-loader"), 1.5, 2.6)
    runs = {"cyreal, resident": peers.cyreal_scan(data, BATCH)}
    results.race("Epoch in cyreal's scan, which has no cache", runs, in_order, rounds=3)


def python_loop(results: Results, data: Columns) -> None:
    loader, ready = shuffled(data), peers.ready_batches(data, BATCH)
    runs = {
        "hybrid-loader": lambda: loop(loader),
        "jax-dataloader": peers.jax_dataloader_loop(data, BATCH),
        "PyTorch": peers.torch_loop(data, BATCH),
        "Grain": peers.grain_loop(data, BATCH),
    }
    race = results.race("Epoch in a Python loop", runs, stored(data, BATCH), rounds=5, repeat=3)
    ratio = race.ratio("jax-dataloader", "hybrid-loader")
    results.at_least("iterator, speed over jax-dataloader", ratio, 1, 1.4)

    # These use both cores, so their times vary the most and they get many more rounds.
    runs = {
        "hybrid-loader": lambda: loop(loader),
        "ready NumPy batches": lambda: loop(ready),
        "a bare gathering thread": peers.bare_thread(data, BATCH, loader.cache_size),
    }
    race = results.race(
        "The same, beside no loader", runs, stored(data, BATCH), rounds=31, repeat=4
    )
    ratio = race.ratio("hybrid-loader", "ready NumPy batches")
    results.at_most("iterator, time over ready batches", ratio, 1.5)
    least = race.ratio("a bare gathering thread", "ready NumPy batches")
    results.facts["A bare gathering thread, time over ready batches"] = f"{least:.2f}x"


def cache_and_bar(results: Results, data: Columns) -> None:
    bar = scanned(shuffled(data), progress=True)

    def with_bar() -> Any:
        with contextlib.redirect_stderr(io.StringIO()):
            return jax.block_until_ready(bar())

    runs = {
        "1.6 MB cache": scanned(shuffled(data, cache_size=16)),
        "47 MB cache": scanned(shuffled(data, cache_size=469)),
        "default": scanned(shuffled(data)),
        "default, with a progress bar": with_bar,
    }
    # The largest cache gets two epochs read ahead while the others have the clock.
    race = results.race("Epoch in scan, by option", runs, stored(data, BATCH), rounds=3, repeat=24)
    ratio = race.ratio("47 MB cache", "1.6 MB cache")
    results.at_most("47 MB cache, time over a 1.6 MB cache", ratio, 2)
    extra = race.medians["default, with a progress bar"] - race.medians["default"]
    results.facts["A progress bar adds to an epoch"] = f"{1000 * extra:.1f} ms"


def jitted_next(results: Results, data: Columns) -> None:
    def stepped(loader: hl.Loader) -> Run:
        take, step = jax.jit(loader.next, donate_argnums=0), jax.jit(add)
        state = loader.init_state()

        def run() -> Any:
            nonlocal state
            total = ZERO
            for _ in range(len(loader)):
                batch, _, state = take(state)
                total = step(total, batch)
            return total

        return run

    with tempfile.TemporaryDirectory() as folder:
        files = {}
        for name, column in data.items():
            np.save(Path(folder, name), column)
            files[name] = np.load(Path(folder, f"{name}.npy"), mmap_mode="r")
        sizes = (256,) if results.smoke else (1024, 4096, 16384, 60_000)
        sweep = {
            f"cyreal, prefetch of {x:,}": peers.cyreal_disk_next(files, BATCH, x) for x in sizes
        }
        in_order = stored(data, BATCH)
        best = results.fastest("cyreal from disk, by prefetch", sweep, in_order, rounds=2)
        runs = {
            "hybrid-loader": stepped(shuffled(files)),
            "hybrid-loader, callback='pure'": stepped(shuffled(files, callback="pure")),
            best: sweep[best],
        }
        race = results.race("jit(next) in a loop, from disk", runs, in_order, rounds=5)
    ratio = race.ratio(best, "hybrid-loader")
    results.at_least("jit(next) in a loop, speed over cyreal", ratio, 3, 6)


def chains(results: Results, data: Columns) -> None:
    loader = shuffled(data)
    keys = jax.random.split(jax.random.key(0), 2 * CHAINS)
    epoch = jax.jit(lambda state: loader.scan(scan_step, ZERO, state)[::2], donate_argnums=0)
    together = jax.jit(jax.vmap(epoch), donate_argnums=0)
    states = [loader.init_state(key) for key in keys[:CHAINS]]
    stacked = jax.vmap(loader.init_state)(keys[CHAINS:])

    def in_turn() -> Any:
        totals, states[:] = zip(*map(epoch, states), strict=True)
        return np.sum(totals, axis=0)

    def vmapped() -> Any:
        nonlocal stacked
        totals, stacked = together(stacked)
        return np.asarray(totals).sum(axis=0)

    runs = {"under vmap": vmapped, "one after another": in_turn}
    race = results.race(f"{CHAINS} chains", runs, CHAINS * stored(data, BATCH), rounds=9, repeat=2)
    ratio = race.ratio("under vmap", "one after another")
    results.at_most(f"{CHAINS} vmapped chains, time over one after another", ratio, 1.25, 0.8)


def resident_compile_time(results: Results, data: Columns) -> None:
    def compile_once(count: int) -> float:
        part = {name: column[:count] for name, column in data.items()}
        loader = shuffled(jax.device_put(part))
        state = loader.init_state()
        started = time.perf_counter()
        epoch = jax.jit(lambda state: loader.scan(scan_step, ZERO, state)[0]).lower(state).compile()
        seconds = time.perf_counter() - started
        check("the resident scan", np.asarray(epoch(state)), stored(part, BATCH), must_shuffle=True)
        return seconds

    count = peers.length(data)
    tries = range(1 if results.smoke else 3)
    small, large = (min(compile_once(size) for _ in tries) for size in (count // 3, count))
    results.at_most("resident compile time, for 3 times the records", large / small, 1.25)


BENCHMARKS = (
    compiled_epoch,
    scan_beside_peers,
    python_loop,
    cache_and_bar,
    jitted_next,
    chains,
    resident_compile_time,
)
