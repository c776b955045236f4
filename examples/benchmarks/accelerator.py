"""Feeding JAX's default device. The targets are a GPU's, so a CPU is held to none of them.

Run as a script, it prints the peak memory of one donating scan, which needs a new process.
"""

import os
import re
import subprocess
import sys
import timeit
import warnings
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import peers
from harness import ZERO, Results, Run, add, loop, scanned, stored
from in_memory import shuffled

import hybrid_loader as hl

STEP_SECONDS = 0.01
BLOCKS_IN_FLIGHT = 3


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def note(results: Results, name: str, ratio: float, must: float, aim: float) -> None:
    targets = (None, None) if on_cpu() else (must, aim)
    results.at_most(f"on {jax.devices()[0].device_kind}: {name}", ratio, *targets)


def small_batches(results: Results, data: peers.Columns) -> None:
    limit = "batches already on the device"
    ours = {f"hybrid-loader, unroll={n}": scanned(shuffled(data), unroll=n) for n in (1, 8)}
    runs = ours | {limit: peers.batches_on_device(data, 128)}
    race = results.race(
        "Small batches in scan", runs, stored(data, 128), rounds=9, repeat=4, unshuffled=[limit]
    )
    plain, unrolled = (race.ratio(name, limit) for name in ours)
    name = "scan of small batches, time over a plain scan of batches on the device"
    note(results, name, plain, 1.15, 1)
    note(results, f"{name}, with unroll=8", unrolled, 1.15, 1)


def large_images(results: Results) -> tuple[peers.Columns, int]:
    """An epoch of 16 batches, and their size: 256 images of 224 x 224 x 3 bytes on a GPU."""
    batch_size, side = (4, 16) if results.smoke else (32, 224) if on_cpu() else (256, 224)
    rng, count = np.random.default_rng(0), 16 * batch_size
    images = rng.integers(0, 256, (count, side, side, 3), np.uint8)
    return {"image": images, "label": rng.integers(0, 1000, count, np.int32)}, batch_size


def from_pinned_memory(batches: list[peers.Columns]) -> Run:
    """The link's own time: it only copies, with no gather before and no step after."""
    pinned, on_device = (
        jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind=kind)
        for kind in ("pinned_host", "device")
    )
    ready = jax.block_until_ready(jax.device_put(batches, pinned))

    def run() -> None:
        jax.block_until_ready(jax.device_put(ready, on_device, may_alias=False))

    return run


def torch_with_workers(data: peers.Columns, batch_size: int, workers: int) -> Run:
    """Each worker gathers whole batches, which is far faster than PyTorch's default."""
    import torch
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

    warnings.filterwarnings("ignore", "os.fork")
    dataset = TensorDataset(*map(torch.from_numpy, data.values()))
    sampler = BatchSampler(RandomSampler(dataset), batch_size, drop_last=False)
    loader = DataLoader(
        dataset, None, sampler=sampler, num_workers=workers, persistent_workers=True
    )
    return lambda: loop([tensor.numpy() for tensor in batch] for batch in loader)


def large_batches_short_step(results: Results, _: peers.Columns) -> None:
    data, batch_size = large_images(results)
    loader = hl.Loader(data, batch_size, shuffle=True, sharding=jax.devices()[0])
    workers = min(8, os.cpu_count() or 1)
    scan, iterator = "hybrid-loader, scan", "hybrid-loader, iterator"
    link, theirs = "copies from pinned memory", f"PyTorch, {workers} workers"
    runs = {
        scan: scanned(hl.Loader(data, batch_size, shuffle=True)),
        iterator: lambda: loop(loader),
        theirs: torch_with_workers(data, batch_size, workers),
        link: from_pinned_memory(peers.ready_batches(data, batch_size)),
    }
    work = f"Batches of {batch_size} large images, short step"
    race = results.race(work, runs, stored(data, batch_size), rounds=5, repeat=3, unchecked=[link])
    for view, name in ("scan", scan), ("iterator", iterator):
        ratio = race.ratio(name, link)
        note(results, f"{view} of large batches, time over the link's own", ratio, 2, 1.25)
    ratio = race.ratio(iterator, theirs)
    note(results, "iterator of large batches, time over PyTorch with workers", ratio, 1, 0.5)


def long_step() -> tuple[Any, Any]:
    """A step that sums the batch and then multiplies matrices for 10 ms, and its first carry."""
    width = 256 if on_cpu() else 2048
    matrix = jax.random.normal(jax.random.key(0), (width, width)) / width**0.5

    def multiply(x: jax.Array, count: int) -> jax.Array:
        return jax.lax.fori_loop(0, count, lambda _, x: jnp.tanh(x @ x.T), x)

    trial = jax.jit(lambda x: multiply(x, 16))
    seconds = min(timeit.repeat(lambda: trial(matrix).block_until_ready(), number=1, repeat=5))
    count = max(1, round(16 * STEP_SECONDS / seconds))

    def step(carry: Any, batch: Any, mask: Any = None) -> tuple[Any, None]:
        total = add(carry[0], batch)
        return (total, multiply(carry[1] + total[0] % 2 / width, count)), None

    return step, (ZERO, matrix)


def large_batches_long_step(results: Results, _: peers.Columns) -> None:
    data, batch_size = large_images(results)
    step, first = long_step()
    jitted = jax.jit(step)

    def stepped(batches: Any) -> jax.Array:
        carry = first
        for batch in batches:
            carry, _ = jitted(carry, batch)
        return carry[0]

    loader = hl.Loader(data, batch_size, shuffle=True, sharding=jax.devices()[0])
    ready = jax.device_put(peers.ready_batches(data, batch_size))
    limit = "batches already on the device"
    runs = {
        "hybrid-loader, scan": scanned(hl.Loader(data, batch_size, shuffle=True), step, first),
        "hybrid-loader, iterator": lambda: stepped(loader),
        limit: lambda: stepped(ready),
    }
    work = f"Batches of {batch_size} large images, 10 ms step"
    race = results.race(work, runs, stored(data, batch_size), rounds=5, repeat=3)
    for view in "scan", "iterator":
        name = f"{view} of large batches under a 10 ms step, time over ready batches"
        note(results, name, race.ratio(f"hybrid-loader, {view}", limit), 1.1, 1.02)


def donated_memory(results: Results, _: peers.Columns) -> None:
    # This process may have set aside most of the GPU already.
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, __file__, str(2**26 if results.smoke else 2**30)]
    ratio = float(subprocess.check_output(command, env=environment))
    name = "peak memory with donate=True, over the carry and the blocks in flight"
    note(results, name, ratio, 1.1, 1)


def memory_now_and_at_peak() -> tuple[int, int]:
    """In bytes. A CPU has no counters of its own, so there they are those of the process."""
    if stats := jax.devices()[0].memory_stats():
        return stats["bytes_in_use"], stats["peak_bytes_in_use"]
    status = Path("/proc/self/status").read_text()
    sizes = dict(re.findall(r"(VmRSS|VmHWM):\s*(\d+) kB", status))
    return 1024 * int(sizes["VmRSS"]), 1024 * int(sizes["VmHWM"])


def peak_over_least(carry_bytes: int) -> float:
    def step(carry: Any, batch: jax.Array, mask: jax.Array) -> tuple[Any, None]:
        # Given one value for all leaves, XLA on a CPU would broadcast it into scratch memory.
        return [leaf + batch[number].sum() for number, leaf in enumerate(carry)], None

    data = np.repeat(np.arange(1, 65, dtype=np.float32)[:, None], 2**14, axis=1)
    loader = hl.Loader(data, 8, cache_size=2)
    # A first run on a tiny carry loads the compiler, whose memory a CPU would count.
    _, _, state = loader.scan(step, [jnp.zeros(1)], loader.init_state())
    before, _ = memory_now_and_at_peak()
    carry = [jnp.zeros(carry_bytes // 4 // 8, jnp.float32) for _ in range(8)]
    carry, _, _ = jax.block_until_ready(loader.scan(step, carry, state, steps=16, donate=True))
    peak = memory_now_and_at_peak()[1] - before
    # Leaf n has summed row n of each batch, for two epochs.
    np.testing.assert_array_equal([x[0] for x in carry], 2 * data.reshape(8, 8, -1).sum((0, 2)))
    block_bytes = loader.cache_size * data[: loader.batch_size].nbytes
    return peak / (carry_bytes + BLOCKS_IN_FLIGHT * block_bytes)


BENCHMARKS = small_batches, large_batches_short_step, large_batches_long_step, donated_memory

if __name__ == "__main__":
    print(peak_over_least(int(sys.argv[1])))
