"""The other loaders on columns in memory, each set up as its own users would."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grain
import jax
import jax.numpy as jnp
import numpy as np
from harness import ZERO, Run, add, loop, scan_step

Columns = dict[str, np.ndarray]


def length(data: Columns) -> int:
    return len(data["label"])


def sgmc_scan(data: Columns, batch_size: int, cache_size: int) -> Run:
    from jax_sgmc.data import random_reference_data
    from jax_sgmc.data.numpy_loader import NumpyDataLoader

    steps = -(-length(data) // batch_size)
    init, take, _ = random_reference_data(NumpyDataLoader(**data), cache_size, batch_size)

    def body(carry: Any, _: None) -> tuple[Any, None]:
        state, batch = take(carry[1])
        return (add(carry[0], batch), state), None

    @jax.jit
    def epoch(state: Any) -> tuple[Any, Any]:
        (total, state), _ = jax.lax.scan(body, (ZERO, state), length=steps - 1)
        # Its masked rows are not zeros. Only the last step pays for that.
        state, (batch, info) = take(state, information=True)
        rows = [x.reshape(batch_size, -1) * info.mask[:, None] for x in batch.values()]
        return add(total, rows), state

    return threaded(epoch, init(shuffle=True, in_epochs=True))


def _cyreal(source: Any, batch_size: int) -> Any:
    from cyreal.loader import DataLoader
    from cyreal.transforms import BatchTransform

    return DataLoader([source, BatchTransform(batch_size=batch_size, pad_last_batch=True)])


def cyreal_scan(data: Columns, batch_size: int) -> Run:
    """Its fastest way, which needs all the data on the device."""
    from cyreal.sources import ArraySource

    loader = _cyreal(ArraySource(jax.device_put(data), ordering="shuffle"), batch_size)

    epoch = jax.jit(lambda state: loader.scan_epoch(state, ZERO, scan_step)[1])
    keys = map(jax.random.key, itertools.count())
    return lambda: epoch(loader.init_state(next(keys)))


def cyreal_disk_next(files: Columns, batch_size: int, prefetch_size: int) -> Run:
    from cyreal.sources import DiskSource

    # A plain view of a mapped file is several times as quick to index as an `np.memmap`.
    files = {name: np.asarray(column) for name, column in files.items()}

    def sample(index: int) -> Columns:
        return {name: column[index] for name, column in files.items()}

    source = DiskSource(length(files), sample, ordering="shuffle", prefetch_size=prefetch_size)
    loader = _cyreal(source, batch_size)
    take, step = jax.jit(loader.next, donate_argnums=0), jax.jit(add)
    keys = map(jax.random.key, itertools.count())

    def run() -> Any:
        total, state = ZERO, jax.tree.map(jnp.copy, loader.init_state(next(keys)))
        for _ in range(loader.steps_per_epoch):
            batch, state, _ = take(state)
            total = step(total, batch)
        return total

    return run


def jax_dataloader_loop(data: Columns, batch_size: int) -> Run:
    import jax_dataloader as jdl

    loader = jdl.DataLoader(jdl.ArrayDataset(*data.values()), "jax", batch_size, shuffle=True)
    return lambda: loop(loader)


def torch_loop(data: Columns, batch_size: int) -> Run:
    """With a batch sampler, which gathers in bulk: far faster than the default."""
    import torch
    from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset

    dataset = TensorDataset(*map(torch.from_numpy, data.values()))
    sampler = BatchSampler(RandomSampler(dataset), batch_size, drop_last=False)
    loader = DataLoader(dataset, batch_size=None, sampler=sampler)
    return lambda: loop([tensor.numpy() for tensor in batch] for batch in loader)


def grain_loop(data: Columns, batch_size: int) -> Run:
    """With bulk gathers, and no threads, as Grain advises for data in memory."""
    indices, seeds = grain.MapDataset.range(length(data)), itertools.count()

    def run() -> Any:
        pieces = indices.shuffle(next(seeds)).batch(batch_size, batch_fn=np.array)
        batches = pieces.map(lambda index: {name: column[index] for name, column in data.items()})
        return loop(batches.to_iter_dataset(grain.ReadOptions(0, 0)))

    return run


def resident_gather(data: Columns, batch_size: int) -> Run:
    """The loop that people write by hand when the data fits on the device. Indices are ready."""
    order = np.random.default_rng(0).permutation(length(data))
    whole = len(order) - len(order) % batch_size
    arguments = jax.device_put((data, order[:whole].reshape(-1, batch_size), order[whole:]))

    @jax.jit
    def epoch(data: Any, batches: jax.Array, rest: jax.Array) -> jax.Array:
        def body(total: jax.Array, index: jax.Array) -> tuple[jax.Array, None]:
            return add(total, jax.tree.map(lambda x: x[index], data)), None

        return body(jax.lax.scan(body, ZERO, batches)[0], rest)[0]

    return lambda: epoch(*arguments)


def threaded_blocks(data: Columns, batch_size: int, cache_size: int) -> Run:
    """By hand, from host memory: a thread gathers blocks by a ready permutation, two ahead."""
    order, rows = np.random.default_rng(0).permutation(length(data)), batch_size * cache_size
    pieces, thread = np.split(order, range(rows, len(order), rows)), ThreadPoolExecutor(1)

    def gather(index: np.ndarray) -> Any:
        padded = np.resize(index, -(-len(index) // batch_size) * batch_size)
        block = [column.take(padded, 0) for column in data.values()]
        for leaf in block:
            leaf[len(index) :] = 0
        return jax.device_put([x.reshape(-1, batch_size, x[0].size) for x in block])

    scan = jax.jit(lambda total, xs: jax.lax.scan(lambda t, x: (add(t, x), None), total, xs)[0])
    following = itertools.cycle(pieces)
    ahead = [thread.submit(gather, next(following)) for _ in range(2)]

    def run() -> Any:
        total = ZERO
        for _ in pieces:
            ahead.append(thread.submit(gather, next(following)))
            total = scan(total, ahead.pop(0).result())
        return total

    return run


def ready_batches(data: Columns, batch_size: int) -> list[Columns]:
    order = np.random.default_rng(0).permutation(length(data))
    pieces = np.split(order, range(batch_size, len(order), batch_size))
    return [{name: column[index] for name, column in data.items()} for index in pieces]


def bare_thread(data: Columns, batch_size: int, cache_size: int) -> Run:
    """The least that a loader can do: a thread shuffles, and gathers two blocks ahead.

    It writes over batches that it gave out five blocks ago, which a real loader must not.
    """
    rows, rng, thread = batch_size * cache_size, np.random.default_rng(0), ThreadPoolExecutor(1)
    starts = range(0, length(data), rows)

    def aligned(column: np.ndarray) -> np.ndarray:
        memory = np.empty(rows * column[0].nbytes + 64, np.uint8)
        shape = rows, *column.shape[1:]
        return np.ndarray(shape, column.dtype, memory, -memory.ctypes.data % 64)

    def gather() -> Iterator[list[np.ndarray]]:
        columns = data["image"], data["label"]
        buffers = itertools.cycle([[*map(aligned, columns)] for _ in range(5)])
        while True:
            for index in np.split(rng.permutation(length(data)), starts[1:]):
                pairs = zip(columns, next(buffers), strict=True)
                yield [x.take(index, 0, out[: len(index)], "clip") for x, out in pairs]

    blocks = gather()
    ahead = [thread.submit(next, blocks) for _ in range(2)]

    def epoch() -> Iterator[Columns]:
        for _ in starts:
            ahead.append(thread.submit(next, blocks))
            image, label = ahead.pop(0).result()
            cuts = [slice(row, row + batch_size) for row in range(0, len(label), batch_size)]
            yield from [{"image": image[cut], "label": label[cut]} for cut in cuts]

    return lambda: loop(epoch())


def batches_on_device(data: Columns, batch_size: int) -> Run:
    """The limit for `scan`: nothing to load, nothing to gather."""

    def stack(column: np.ndarray) -> np.ndarray:
        padding = np.zeros((-len(column) % batch_size, *column.shape[1:]), column.dtype)
        return np.concatenate([column, padding]).reshape(-1, batch_size, *column.shape[1:])

    stacked = jax.device_put(jax.tree.map(stack, data))
    epoch = jax.jit(lambda xs: jax.lax.scan(lambda t, x: (add(t, x), None), ZERO, xs)[0])
    return lambda: epoch(stacked)


def threaded(epoch: Any, state: Any) -> Run:
    """Runs `epoch(state) -> (total, state)`, each time from the last state."""

    def run() -> Any:
        nonlocal state
        total, state = epoch(state)
        return total

    return run
