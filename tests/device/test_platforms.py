"""What matters on an accelerator, as far as a CPU can show it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import hybrid_loader as hl
from tests import reference, views
from tests.devices import make_mesh, other_device
from tests.helpers import BATCH, Numbers, eventually


@pytest.mark.parametrize("threads", [1, 2])
def test_reader_threads_run_jax_on_the_cpu_whatever_the_default_device(threads):
    def device_of_jax(record):
        return np.int32(jnp.zeros(()).device != jax.devices("cpu")[0])

    jax.config.update("jax_default_device", other_device(3))
    try:
        loader = hl.Loader(Numbers(40), 4, transforms=[device_of_jax], num_threads=threads)
        assert device_of_jax(None)
        assert not views.iterator(loader, 10)[0][1:].any()
    finally:
        jax.config.update("jax_default_device", None)


def test_platforms_without_cpu_are_refused_only_where_a_callback_is_needed():
    loader, before = hl.Loader(np.arange(8), 4), jax.config.values["jax_platforms"]
    state = loader.init_state()
    jax.config.update("jax_platforms", "cuda")  # Backends are set up, so it changes nothing else.
    try:
        assert loader.scan(views.emit, None, state)[1][0].tolist() == [[0, 1, 2, 3], [4, 5, 6, 7]]
        with pytest.raises(RuntimeError, match="Set it to 'cuda,cpu'"):
            jax.jit(loader.next).trace(state)
    finally:
        jax.config.update("jax_platforms", before)


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray], ids=["host", "resident"])
@pytest.mark.parametrize("place", ["default device", "other device", "mesh"])
def test_the_memory_kind_holds_in_both_views(convert, place):
    sharding = jax.sharding.SingleDeviceSharding(other_device(int(place == "other device")))
    if place == "mesh":
        sharding = NamedSharding(make_mesh((4,), ("data",), (AxisType.Auto,)), P("data"))
    loader = hl.Loader(convert(np.arange(8)), 4, sharding=sharding.with_memory_kind("pinned_host"))
    taken = [
        next(loader.iterate()),
        next(loader.stacks(2)),
        (next(iter(loader)), loader.zeros(), loader.element_spec),
        loader.next(loader.init_state())[:2],
    ]
    assert {x.sharding.memory_kind for x in jax.tree.leaves(taken)} == {"pinned_host"}
    assert [np.ravel(x[0])[:4].tolist() for x in taken] == [[0, 1, 2, 3]] * 4

    def total(carry, batch, mask):
        assert jax.typeof(batch).memory_space == jax.memory.Space.Host
        return carry + jax.device_put(batch, jax.memory.Space.Device).sum(), None

    def epoch(state):
        return loader.scan(total, 0, state)[0]

    assert epoch(loader.init_state()) == jax.jit(epoch)(loader.init_state()) == 28


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray], ids=["host", "resident"])
@pytest.mark.parametrize("rows", [None, "data"])
def test_chains_may_be_sharded_on_an_explicit_axis(convert, rows):
    mesh = make_mesh((2, 2), ("chains", "data"), (AxisType.Explicit,) * 2)
    sharding = rows and NamedSharding(mesh, P(rows))
    loader = hl.Loader(
        convert(np.arange(3 * BATCH)), BATCH, shuffle=True, cache_size=2, sharding=sharding
    )

    def chain(key):
        first, _, state = loader.next(loader.init_state(key))
        _, (rest, _), _ = loader.scan(views.emit, None, state, steps=5)
        return jnp.concatenate([first[None], rest])

    with jax.set_mesh(mesh):
        keys = jax.device_put(jax.vmap(jax.random.key)(jnp.arange(4)), P("chains"))
        found = jax.jit(jax.vmap(chain))(keys)
    assert found.sharding.spec[0] == "chains"
    expected = [
        reference.indices(3 * BATCH, BATCH, 6, shuffle=True, seed=seed).tolist()
        for seed in range(4)
    ]
    assert found.tolist() == expected


def test_with_a_sharding_batches_are_sent_ahead_of_the_step():
    def on_device():
        return sorted(int(np.asarray(x)[0, 0]) for x in jax.live_arrays() if x.shape == (1, 317))

    data = np.arange(2000)[:, None].repeat(317, 1)
    batches = hl.Loader(data, 1, sharding=jax.devices()[0]).iterate()

    def is_ahead():
        step = int(np.asarray(next(batches)[0])[0, 0])
        return {step + 1, step + 2} <= set(on_device())

    eventually(is_ahead)
    assert batches.get_state()["step"] == on_device()[-1] - 1
