import re

import grain
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import hybrid_loader as hl
from tests import reference, views
from tests.devices import make_mesh, other_device
from tests.helpers import BATCH, SIZE, Numbers, columns, failing
from tests.views import assert_same

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def named(shape, spec, *types):
    names = ("data", "model")[: len(shape)]
    return NamedSharding(make_mesh(shape, names, types or (AUTO,) * len(shape)), spec)


SHARDINGS = {
    "device": lambda: other_device(2),
    "one axis": lambda: named((4,), P("data")),
    "one explicit axis": lambda: named((4,), P("data"), EXPLICIT),
    "replicated": lambda: named((4,), P()),
    "data x model": lambda: named((2, 2), P("data")),
    "explicit data x auto model": lambda: named((2, 2), P("data", "model"), EXPLICIT, AUTO),
    "two axes": lambda: named((2, 2), P(("model", "data"))),
    "two explicit axes": lambda: named((2, 2), P(("data", "model"), None), EXPLICIT, EXPLICIT),
    "rows and features": lambda: named((2, 2), P("data", "model"), EXPLICIT, EXPLICIT),
}


@pytest.fixture(params=SHARDINGS)
def sharding(request):
    return SHARDINGS[request.param]()


def some(*names):
    """Runs a test on these shardings, where the others would take the same path."""
    return pytest.mark.parametrize("sharding", names, indirect=True)


def data_of(size):
    return {**columns(size), "image": columns(size)["image"].reshape(size, 2, 3)}


def assert_placed(tree, sharding, lead=0):
    for leaf in jax.tree.leaves(tree):
        if isinstance(sharding, jax.Device):
            assert leaf.devices() == {sharding}
        else:
            cut = NamedSharding(sharding.mesh, P(*[*[None] * lead, *sharding.spec][: leaf.ndim]))
            assert leaf.sharding.is_equivalent_to(cut, leaf.ndim)
        assert leaf.committed


RESIDENT = "device", "data x model", "explicit data x auto model", "two explicit axes"


@pytest.mark.parametrize(
    ("sharding", "resident", "shuffle"),
    [
        *((name, False, True) for name in SHARDINGS),
        *((name, True, number % 2 == 1) for number, name in enumerate(RESIDENT)),
    ],
    indirect=["sharding"],
)
def test_both_views_give_the_global_batches_where_asked(sharding, resident, shuffle):
    data = data_of(SIZE)
    source = jax.device_put(data) if resident else data
    loader = hl.Loader(source, BATCH, shuffle=shuffle, cache_size=2, sharding=sharding)
    expected = reference.batches(data, BATCH, 7, shuffle=shuffle)
    for view in views.ALL:
        assert_same(view(loader, 7), expected)
    assert_placed(next(loader.iterate()), sharding)
    assert_placed(loader.zeros(), sharding)
    assert_placed(jax.jit(lambda: loader.next(loader.init_state())[:2])(), sharding)
    stack = next(loader.stacks(7))
    assert_placed(stack, sharding, lead=1)
    assert_same(jax.device_get(stack), expected)

    run = jax.vmap(lambda seed: loader.next(loader.init_state(jax.random.key(seed)))[0]["x"])
    wanted = [
        reference.batches(data, BATCH, 1, shuffle=shuffle, seed=seed)[0]["x"][0]
        for seed in range(3)
    ]
    assert_same(np.asarray(run(np.arange(3))), np.stack(wanted))


@some("device", "two axes", "explicit data x auto model", "rows and features")
def test_device_transforms_see_the_global_batch(sharding):
    def make(**options):
        seen = []
        transforms = [
            hl.DeviceMap(lambda b, mask, key: b["x"] + jax.random.bits(key, (8, 4), "uint8")),
            hl.HostCallback(lambda batch, mask: seen.append(1) or batch[::-1]),
        ]
        return hl.Loader(data_of(21), 8, transforms=transforms, **options), seen

    expected = views.iterator(make()[0], 4)
    loader, seen = make(sharding=sharding)
    for view in views.ALL:
        seen.clear()
        assert_same(view(loader, 4), expected)
        assert len(seen) == 4
    assert_placed(loader.next(loader.init_state())[:2], sharding)


@pytest.mark.parametrize(
    ("sharding", "size", "resident"),
    [
        *((name, 37, False) for name in ["device", "data x model", "rows and features"]),
        *((name, 3, False) for name in ["replicated", "two axes", "explicit data x auto model"]),
        *((name, 21, True) for name in ["device", "data x model", "two explicit axes"]),
    ],
    indirect=["sharding"],
)
def test_map_and_reduce_are_exact(sharding, size, resident):
    data = data_of(size)
    loader = hl.Loader(
        jax.device_put(data) if resident else data, 8, cache_size=2, sharding=sharding
    )
    assert_same(jax.device_get(loader.map(lambda batch: batch)), data)

    def total(scale):
        return loader.reduce(
            lambda c, batch, mask: c + (scale * (batch["id"] + 1) * mask).sum(), 0.0
        )

    assert total(1.0) == size * (size + 1) / 2
    with jax.set_mesh(getattr(sharding, "mesh", None)):
        assert jax.grad(total)(1.0) == size * (size + 1) / 2


@some("device", "data x model", "rows and features")
def test_a_training_loop_makes_no_implicit_transfer(sharding):
    scale = hl.DeviceMap(lambda batch, mask, key: batch["x"] * 2)
    step = jax.jit(lambda batch: batch.sum())
    for source in data_of(20), jax.device_put(data_of(20)):
        loader = hl.Loader(source, 8, sharding=sharding, transforms=[scale])
        with jax.transfer_guard("disallow"):
            sums = [step(batch) for batch in [loader.zeros(), *loader]]
            sums += [step(batch) for batch, _ in loader.iterate(steps=3)]
            sums += [step(batches) for batches, _ in loader.stacks(3, steps=3)]
            state = loader.load_state(loader.save_state(loader.init_state()))
            sums.append(step(loader.scan(views.emit, None, state)[1][0]))
        np.testing.assert_allclose(sum(map(float, sums)), 8 * data_of(20)["x"].sum(), rtol=1e-4)


def test_it_works_under_set_mesh():
    sharding = SHARDINGS["one explicit axis"]()
    with jax.set_mesh(sharding.mesh):
        for source in np.arange(12), jnp.arange(12):
            loader = hl.Loader(source, 8, sharding=sharding)
            assert jax.typeof(
                loader.next(loader.init_state(jax.random.key(0)))[0]
            ).sharding.spec == P("data")
            assert [batch.tolist() for batch in loader] == [list(range(8)), [8, 9, 10, 11]]
            assert loader.map(lambda batch: batch).tolist() == list(range(12))


def test_the_refill_has_no_collective_and_each_device_caches_its_own_rows(sharding):
    loader = hl.Loader(data_of(21), 8, cache_size=2, sharding=sharding)
    state = loader.init_state()
    text = jax.jit(loader.next).lower(state).compile().as_text()
    assert "callback" in text
    assert not re.search(r"all-reduce|all-gather|all-to-all|collective-|reduce-scatter", text)
    for cache in state.cache, loader.next(state)[2].cache:
        assert_placed(cache.arrays, sharding, lead=1)


def test_rows_replicated_over_model_are_read_once():
    source = Numbers(4000)
    loader = hl.Loader(source, 4, cache_size=2, num_threads=0, sharding=SHARDINGS["data x model"]())
    assert views.scan(loader, 1000)[0].ravel().tolist() == list(range(4000))
    assert source.reads[1:] == list(range(4000))


def test_a_bad_record_stops_every_device_and_the_next_run_works():
    source = Numbers(40, failing(21))
    loader = hl.Loader(source, 4, cache_size=3, sharding=SHARDINGS["one axis"]())

    def run(steps):
        add = lambda total, batch, mask: (total + batch.sum(), None)  # noqa: E731
        return int(loader.scan(add, 0, loader.init_state(), steps=steps)[0])

    assert run(5) == sum(range(20))
    with pytest.raises(hl.RecordError, match="record 21"):
        run(10)
    source.hook = None
    assert run(10) == sum(range(40))


@some("device", "data x model", "two explicit axes")
def test_the_progress_bar_works_when_sharded(sharding, capfd):
    loader = hl.Loader(np.arange(80), 8, sharding=sharding)
    jax.block_until_ready(loader.scan(views.emit, None, loader.init_state(), progress=True))
    jax.effects_barrier()
    assert "10/10" in capfd.readouterr().err


def test_sizes_that_cannot_be_split_are_refused_with_ones_that_can():
    with pytest.raises(ValueError, match=r"batch_size 10 .* Use 8 or 12"):
        hl.Loader(np.arange(40), 10, sharding=SHARDINGS["one axis"]())
    with pytest.raises(ValueError, match=r"leaf \['image'\] has shape \(8, 3, 2\), whose axis 1"):
        hl.Loader(columns(40), 8, sharding=SHARDINGS["rows and features"]())


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (np.arange(10), {}),
        (np.arange(16), {"on_error": "skip"}),
        (grain.MapDataset.range(16).filter(bool).map(abs), {}),
        (grain.MapDataset.range(16).to_iter_dataset(grain.ReadOptions(0, 0)), {}),
    ],
)
def test_a_for_loop_is_refused_at_once_if_a_short_batch_could_not_be_sharded(source, options):
    loader = hl.Loader(source, 8, sharding=SHARDINGS["one axis"](), **options)
    with pytest.raises(ValueError, match=r"loader\.iterate\(\).*remainder='drop'"):
        iter(loader)
    assert loader.epoch == 0
    on_one = hl.Loader(source, 8, sharding=other_device(), **options)
    assert (
        np.concatenate(list(on_one)).tolist() == np.concatenate(list(hl.Loader(source, 8))).tolist()
    )
