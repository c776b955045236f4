import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hybrid_loader as hl
from tests.helpers import Numbers, columns
from tests.views import assert_same


@pytest.fixture(params=[np.asarray, jnp.asarray], ids=["host", "resident"])
def where(request):
    return lambda data: jax.tree.map(request.param, data)


def masked_loss(weights):
    def add(total, batch, mask):
        return total + jnp.where(mask, jnp.tanh(batch["x"] @ weights), 0).sum()

    return add


@pytest.mark.parametrize("size", [1, 3, 4, 12, 13, 29])
def test_map_and_reduce_are_exact_whatever_the_sampling(where, size):
    data = columns(size)
    options = [{"shuffle": True, "remainder": "wrap"}, {"weights": np.arange(1, size + 1)}][
        size % 2
    ]
    loader = hl.Loader(where(data), 4, cache_size=3, pad_value={"x": np.nan}, **options)
    assert_same(jax.device_get(loader.map(lambda batch: batch)), data)

    def count(carry, batch, mask):
        return carry[0].at[batch["id"]].add(mask.astype(jnp.int32)), carry[1] + 1

    counts, steps = loader.reduce(count, (jnp.zeros(size, jnp.int32), 0))
    assert (counts.tolist(), int(steps)) == ([1] * size, -(-size // 4))


def test_the_gradient_is_that_on_the_whole_array_under_jit_vmap_and_cond(where):
    data, weights = columns(29), np.random.default_rng(0).normal(size=(3, 4)).astype(np.float32)
    loader = hl.Loader(where(data), 4, cache_size=3)
    slopes = 1 - np.tanh(weights @ data["x"].T) ** 2

    def by_reduce(weights):
        return loader.reduce(masked_loss(weights), 0.0)

    def by_map(weights):
        return loader.map(lambda batch: jnp.tanh(batch["x"] @ weights)).sum()

    def by_cond(weights):
        return jax.lax.cond(weights[0] < 100, by_reduce, jnp.sum, weights)

    for loss in by_map, by_cond:
        found = jax.jit(jax.vmap(jax.grad(loss)))(weights)
        np.testing.assert_allclose(found, slopes @ data["x"], atol=1e-4)
    for loss in by_reduce, by_cond:
        np.testing.assert_allclose(jax.grad(loss)(weights[0]), slopes[0] @ data["x"], atol=1e-4)


def test_map_pads_with_a_real_row_so_its_gradient_is_finite(where):
    loader = hl.Loader(where(np.float32([1, 2, 4])), 2)
    assert jax.grad(lambda w: loader.map(lambda x: w / x).sum())(1.0) == 1.75


def test_vmapped_chains_share_one_read():
    source = Numbers(40)
    loader = hl.Loader(source, 4, cache_size=3, num_threads=0)
    totals = jax.vmap(lambda k: loader.reduce(lambda c, b, m: c + k * b.sum(), 0))(jnp.arange(3))
    assert (totals.tolist(), source.reads[1:]) == ([0, 780, 1560], list(range(40)))


def test_memory_is_for_a_block_and_not_the_data_set_under_grad_too():
    data = {"x": np.broadcast_to(np.float32(1), (20_001, 256))}
    loader = hl.Loader(data, 16, cache_size=8)
    for loss in (
        lambda w: loader.reduce(masked_loss(w), 0.0),
        lambda w: loader.map(lambda batch: jnp.tanh(batch["x"] @ w)).sum(),
    ):
        compiled = jax.jit(jax.grad(loss)).lower(jnp.ones(256)).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < data["x"].nbytes / 20


def test_a_pass_sees_the_model_as_it_is_now():
    loader, model = hl.Loader(np.arange(3), 2), {"factor": 1}

    def predict(batch):
        return model["factor"] * batch

    assert loader.map(predict).tolist() == [0, 1, 2]
    model["factor"] = 2
    assert loader.map(predict).tolist() == [0, 2, 4]


def test_random_device_transforms_get_the_keys_of_epoch_0(where):
    noise = hl.DeviceMap(lambda batch, mask, key: jax.random.bits(key, batch.shape))
    loader = hl.Loader(where(np.arange(10)), 4, seed=3, cache_size=2, transforms=[noise])
    assert_same(np.asarray(loader.map(lambda batch: batch)), np.concatenate(list(loader)))
