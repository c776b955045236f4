"""What `collate` returns needs no row axis, with no sharding or on one device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P

import hybrid_loader as hl
from tests import views
from tests.devices import other_device
from tests.views import assert_same

RECORDS = [np.full((size % 3 + 1, 2), size, np.float32) for size in range(1, 11)]


class Graph(NamedTuple):
    nodes: Any
    edges: None
    sizes: Any
    count: Any
    nothing: Any


def pad(records):
    nodes, sizes = np.zeros((13, 2), np.float32), np.zeros(5, np.int32)
    sizes[: len(records)] = list(map(len, records))
    nodes[: sizes.sum()] = np.concatenate(records)
    return Graph(nodes, None, sizes, np.int32(len(records)), np.zeros((0, 3), np.float32))


def expected(steps, change=lambda graph: graph):
    groups = [RECORDS[step % 3 * 4 :][:4] for step in range(steps)]
    return views.stack([(change(pad(group)), np.arange(4) < len(group)) for group in groups])


@pytest.fixture(params=["default", "device", "mesh of one"])
def make(request):
    device = other_device()
    mesh = NamedSharding(jax.sharding.Mesh([device], "data"), P("data"))
    sharding = {"default": None, "device": device, "mesh of one": mesh}[request.param]
    return lambda **more: hl.Loader(
        RECORDS, 4, collate=pad, cache_size=2, sharding=sharding, **more
    )


def test_every_view_gives_the_graphs_and_says_which_records_were_real(make, view):
    assert_same(view(make(), 5), expected(5))


def test_so_do_stacks_a_for_loop_and_traced_scans(make):
    loader = make()
    assert_same(jax.device_get(next(loader.stacks(5))), expected(5))
    assert_same(views.stack(list(loader)), expected(3)[0])
    assert jax.tree.map(jnp.shape, loader.zeros()) == jax.tree.map(np.shape, pad(RECORDS[:1]))
    for steps in 1, 5:
        scan = jax.jit(lambda state, n=steps: loader.scan(views.emit, None, state, steps=n)[1])
        assert_same(jax.device_get(scan(loader.init_state())), expected(steps))


def test_chains_take_graphs(make):
    def chain(step):
        graph, mask, state = loader.next(loader.init_state(step=step))
        return (graph, mask), loader.scan(views.emit, None, state, steps=3)[1]

    loader = make()
    first, rest = jax.device_get(jax.jit(jax.vmap(chain))(jnp.arange(2)))
    assert_same(first, expected(2))
    assert_same(rest, jax.tree.map(lambda x: np.stack([x[1:4], x[2:5]]), expected(5)))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["outside", "inside"])
def test_map_and_reduce_take_graphs(make, wrap):
    loader = make()
    sizes = wrap(lambda: loader.map(lambda graph: graph.sizes[:4]))()
    total = wrap(lambda: loader.reduce(lambda total, graph, _: total + graph.nodes.sum(), 0.0))()
    assert sizes.tolist() == list(map(len, RECORDS)) and total == np.concatenate(RECORDS).sum()


def change(graph):
    return graph._replace(nodes=graph.nodes * graph.count.astype("float32"), count=-graph.count)


@pytest.mark.parametrize("kind", [hl.DeviceMap, hl.HostCallback])
def test_device_transforms_take_graphs(make, kind):
    loader = make(transforms=[kind(lambda graph, *_: change(graph))])
    for view in views.ALL:
        assert_same(view(loader, 4), expected(4, change))
    assert_same(views.stack(list(loader)), expected(3, change)[0])
    if kind is hl.DeviceMap:
        assert_same(jax.device_get(next(loader.stacks(4))), expected(4, change))


def test_a_scalar_of_64_bits_passes_through_callbacks():
    def collate(records):
        return np.int64(2**40 + len(records))

    with jax.enable_x64():
        transforms = [hl.HostCallback(lambda total, mask: total + 1)]
        loader = hl.Loader(RECORDS, 4, collate=collate, transforms=transforms)
        assert views.jit(loader, 3)[0].tolist() == [2**40 + 5, 2**40 + 5, 2**40 + 3]
