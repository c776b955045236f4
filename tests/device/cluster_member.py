"""One process of a cluster on loopback. It joins at its top level, with no guard."""

import functools
import json
import sys
from pathlib import Path

import grain
import jax
import numpy as np

import hybrid_loader as hl
from tests.helpers import Numbers

port, count, index = map(int, sys.argv[1:4])
checkpoint = Path(sys.argv[4])
jax.distributed.initialize(f"127.0.0.1:{port}", count, index, cluster_detection_method="deactivate")

AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
devices = np.array(jax.devices())
rows = jax.NamedSharding(jax.sharding.Mesh(devices, "data"), jax.P("data"))
report = {}


@functools.cache
def gather_on(mesh):
    return jax.jit(lambda x: x, out_shardings=jax.NamedSharding(mesh, jax.P()))


def whole(array):
    return np.asarray(gather_on(array.sharding.mesh)(array)).tolist()


def scan(loader, steps, state=None):
    state = loader.init_state() if state is None else state
    _, batches, state = loader.scan(lambda c, batch, mask: (c, batch), None, state, steps=steps)
    return whole(batches), state


def both_views(loader, steps):
    batches = [whole(batch) for batch, _ in loader.iterate(steps=steps)]
    assert scan(loader, steps)[0] == batches
    return batches


def make(source=None, batch_size=8, **options):
    source = Numbers(21) if source is None else source
    return hl.Loader(source, batch_size, **{"sharding": rows, "pad_value": -1} | options)


def stream(size):
    return grain.MapDataset.range(size).to_iter_dataset(grain.ReadOptions(0, 0))


def add_batch(carry, batch, mask):
    return (carry[0] + batch, carry[1] + batch, carry[2] + 1), None


def error_of(call):
    try:
        call()
    except ValueError as error:
        return str(error)


def restore_with_seed(seed):
    batches = make().iterate()
    batches.set_state(batches.get_state() | {"seed": seed})
    next(batches)


def first_run():
    grids = {
        "one axis": rows,
        "data x model": jax.NamedSharding(
            jax.sharding.Mesh(devices.reshape(2, 2), ("data", "model"), (EXPLICIT,) * 2),
            jax.P("data"),
        ),
        "interleaved": jax.NamedSharding(
            jax.sharding.Mesh(devices.reshape(2, 2), ("a", "b"), (AUTO,) * 2), jax.P(("b", "a"))
        ),
    }
    for name, sharding in grids.items():
        source = Numbers(21)
        loader = make(source, shuffle=True, sharding=sharding, cache_size=2, num_threads=0)
        batches, _ = scan(loader, 6)
        report[name] = {"batches": batches, "reads": source.reads[1:]}
        assert both_views(loader, 6) == batches

    with make(shuffle=True, num_workers=1) as loader:
        report["workers"] = both_views(loader, 6)
    report["resident"] = both_views(make(jax.numpy.arange(21), shuffle=True), 6)
    short = {"records": Numbers(18), "columns": np.arange(18), "resident": jax.numpy.arange(18)}
    for name, source in short.items():
        report[f"repeats {name}"] = both_views(make(source, shuffle=True, pad_value=None), 3)
    collated = make(Numbers(18), shuffle=True, pad_value=None, collate=np.stack)
    report["repeats collate"] = both_views(collated, 3)
    resident = make(jax.numpy.arange(21))
    report["resident in jit"] = whole(jax.jit(lambda: resident.next(resident.init_state())[0])())
    report["stream"] = both_views(make(stream(18), cache_size=2), 3)
    report["stream steps"] = len(list(make(stream(17)).iterate()))
    report["batched"] = both_views(make(grain.MapDataset.range(10).batch(8), None), 2)
    report["for"] = [whole(batch) for batch in make(Numbers(20))]
    report["unsharded"] = np.concatenate(list(make(sharding=None))).tolist()
    for size in 3, 21:
        loader = make(Numbers(size))
        total = loader.reduce(lambda c, batch, mask: c + (batch * mask).sum(), 0)
        report[f"passes {size}"] = loader.map(lambda batch: 2 * batch).tolist(), total.item()

    everywhere = jax.NamedSharding(rows.mesh, jax.P())
    varying = make(
        Numbers(20), collate=lambda x: np.arange(x[0] + 1), sharding=everywhere, pad_value=0
    )
    assert [whole(batch) for batch in varying] == [list(range(n + 1)) for n in (0, 8, 16)]

    loader, zeros = make(Numbers(24), cache_size=2), jax.numpy.zeros(8, "int32", device=rows)
    carry = zeros, zeros, 0
    after, _, _ = loader.scan(add_batch, carry, loader.init_state(), donate=True)
    sums = list(range(24, 48, 3))
    assert zeros.is_deleted() and list(map(whole, after)) == [sums, sums, 3]

    report["errors"] = {
        "seed": error_of(lambda: make(seed=index)),
        "num_records": error_of(lambda: make(Numbers(21 + index))),
        "batch_size": error_of(lambda: make(batch_size=8 + index)),
        "seed of a key": error_of(lambda: make().init_state(jax.random.key(index))),
        "seed of a checkpoint": error_of(lambda: restore_with_seed(index)),
        "step": error_of(lambda: make().init_state(step=index)),
        "epoch": error_of(lambda: setattr(make(), "epoch", index)),
        "cache_size": error_of(lambda: make(cache_size=1 + index)),
        "HostCallback": error_of(lambda: make(transforms=[hl.HostCallback(print)])),
    }
    own = {
        "the same": lambda process: make(sharding=None, shuffle=True),
        "a seed": lambda process: make(sharding=None, shuffle=True, seed=process),
        "a stream": lambda process: make(lambda: range(process, 99, 2), sharding=None),
    }
    for name, loader_of in own.items():
        saved = loader_of(0).iterate().get_state()
        saved["process"][0] = 0
        report[f"with {name} each"] = error_of(lambda: loader_of(index).load_state(saved))  # noqa: B023
    loaders = make(shuffle=True, seed=5), make(stream(99), cache_size=1)
    saved = [loader.save_state(scan(loader, 4)[1]) for loader in loaders]
    if index == 0:
        checkpoint.write_text(json.dumps(saved))


def resumed_run():
    loaders = make(shuffle=True), make(stream(99))
    pairs = zip(loaders, json.loads(checkpoint.read_text()), strict=True)
    report["resumed"] = [scan(loader, 4, loader.load_state(saved))[0] for loader, saved in pairs]


(first_run if count == 2 else resumed_run)()
print(json.dumps(report))
jax.distributed.shutdown()
