import jax
import numpy as np
import pytest

import hybrid_loader as hl
from tests import views
from tests.forks import run_forked
from tests.helpers import columns, run_script
from tests.views import assert_same


def add_bits(name):
    return hl.DeviceMap(lambda batch, mask, key: {**batch, name: jax.random.bits(key, mask.shape)})


def test_device_transforms_give_the_same_in_both_views(view):
    def negate(batch, mask):
        assert type(batch["x"]) is type(mask) is np.ndarray
        batch["x"][mask] *= -1
        return batch

    def make(**options):
        transforms = [add_bits("a"), hl.HostCallback(negate), add_bits("b")]
        return hl.Loader(columns(10), 4, transforms=transforms, **options)

    batches, masks = view(make(cache_size=2), 5)
    assert_same((batches, masks), views.iterator(make(cache_size=3), 5))
    assert_same(batches["x"][:3][masks[:3]], -columns(10)["x"])
    other_seed, _ = view(make(seed=1), 5)
    assert len(np.unique([batches["a"], batches["b"], other_seed["a"]])) == 60
    short = list(make())[-1]
    assert_same(jax.device_get(short), jax.tree.map(lambda leaf: leaf[2, :2], batches))


def test_the_cache_holds_the_compact_dtype():
    to_float = hl.DeviceMap(lambda batch, mask, key: batch / 255)
    loader = hl.Loader(np.ones((100, 50), np.uint8), 4, cache_size=10, transforms=[to_float])
    batch, _, state = loader.next(loader.init_state())
    assert batch.dtype == np.float32
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(state)) < 1.1 * 10 * 4 * 50


def logger(seen):
    return hl.HostCallback(lambda batch, mask: seen.append(batch[0].item()) or batch)


def test_a_host_callback_sees_each_batch_taken_and_no_other(view):
    seen = []
    loader = hl.Loader(np.arange(100), 1, cache_size=4, transforms=[logger(seen)])
    view(loader, 6)
    view(loader, 2)
    assert seen == [0, 1, 2, 3, 4, 5, 0, 1]


def test_a_host_callback_runs_in_order_for_each_chain_even_if_the_batch_is_unused():
    seen = []
    loader = hl.Loader(np.arange(100), 1, transforms=[logger(seen)])

    def run(step):
        state = loader.init_state(step=step)
        for _ in range(6):
            _, _, state = loader.next(state)

    jax.jit(jax.vmap(run))(np.array([0, 50]))
    jax.effects_barrier()
    assert [i for i in seen if i < 50] == list(range(6))
    assert [i for i in seen if i >= 50] == list(range(50, 56))


@pytest.mark.parametrize("error", [ValueError("mine"), StopIteration("mine")])
def test_after_a_host_callback_has_raised_the_next_run_works(view, error):
    errors = [error]

    def once(batch, mask):
        if batch[0] == 2 and errors:
            raise errors.pop()
        return batch

    loader = hl.Loader(np.arange(9), 1, transforms=[hl.HostCallback(once)])
    with pytest.raises(Exception, match=r"mine|raised StopIteration"):
        view(loader, 4)
    assert view(loader, 4)[0].ravel().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("result", [None, np.ones(3, np.int32), np.ones(2), np.full(2, 2**40)])
def test_a_host_callback_must_return_the_same_form(view, result):
    loader = hl.Loader(np.arange(9), 2, transforms=[hl.HostCallback(lambda batch, mask: result)])
    with pytest.raises(Exception, match=r"transforms\[0\], a HostCallback"):
        view(loader, 1)


@pytest.mark.parametrize("devices", [1, 4])
@pytest.mark.slow
def test_jax_inside_a_callback_or_a_record_transform_does_not_deadlock(tmp_path, devices):
    # With several devices, importing the package must reserve spare threads.
    (run_script if devices > 1 else run_forked)(
        tmp_path,
        f"""
        import faulthandler
        faulthandler.dump_traceback_later(60, exit=True)
        jnp = jax.numpy
        heavy = jax.jit(lambda x: jnp.sort(x) + 0 * (x.reshape(200, -1) @ x.reshape(-1, 200))[0, 0])
        transforms = [
            lambda record: heavy(jnp.asarray(record)) + 1,
            hl.HostCallback(lambda batch, mask: heavy(jnp.asarray(batch)) + 1),
        ]
        mesh = jax.sharding.Mesh(jax.devices(), "data")
        sharding = jax.NamedSharding(mesh, jax.P("data")) if {devices} > 1 else None
        data = np.ones((32, 50_000), np.float32)
        step = lambda w, batch, mask: (jnp.tanh(w @ w + batch.max()), batch.max())
        for threads in 0, 1:
            options = dict(transforms=transforms, num_threads=threads, sharding=sharding)
            loader = hl.Loader(data, 4, cache_size=1, **options)
            weights, state = jnp.eye(300), loader.init_state()
            for _ in range(2):
                weights, seen, state = loader.scan(step, weights @ weights, state)
            assert seen.tolist() == [3] * 8
        """,
        devices=devices,
        optimize=True,
    )
