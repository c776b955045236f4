import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hybrid_loader as hl
from hybrid_loader._core.limits import MAX_NARROW_RECORDS, MAX_STEPS
from hybrid_loader._device.resident import walk_in_jax
from hybrid_loader._order.words import split_seed
from tests import reference, views
from tests.helpers import columns, make_order
from tests.views import assert_same


@pytest.mark.parametrize("size", [1, 3, 70_000, MAX_NARROW_RECORDS])
@pytest.mark.parametrize(
    "options",
    [{"shuffle": True}, {"shuffle": True, "remainder": "wrap"}, {"replace": True}],
    ids=str,
)
def test_the_device_works_out_the_order_without_x64(size, options):
    steps, order = [0, 5, 2**24 + 1, MAX_STEPS - 1], make_order(size, 200, **options)
    locate = jax.jit(lambda *arrays: order.locate(*arrays, walk_in_jax))
    index, mask, *_ = locate(split_seed(2**40), np.uint32(steps), np.arange(200, dtype=np.uint32))
    found = np.where(mask, np.asarray(index, np.int64), -1)
    np.testing.assert_array_equal(found, reference.indices(size, 200, steps, seed=2**40, **options))


def test_weighted_draws_are_those_of_the_host(view):
    data, weights = columns(30), np.arange(30) % 4
    found = view(hl.Loader(jax.device_put(data), 8, weights=weights), 20)
    assert_same(found, views.iterator(hl.Loader(data, 8, weights=weights), 20))
    assert weights[found[0]["id"]].all()


def test_a_for_loop_gives_short_jax_arrays():
    batches = list(hl.Loader(jnp.arange(5), 2))
    assert all(isinstance(batch, jax.Array) for batch in batches)
    assert [batch.tolist() for batch in batches] == [[0, 1], [2, 3], [4]]


def test_the_program_has_no_callback_no_data_and_no_copy_for_each_chain():
    data = jnp.asarray(np.random.default_rng(0).integers(0, 256, (4000, 1000), np.uint8))
    loader = hl.Loader(data, 8, shuffle=True)
    states = jax.vmap(loader.init_state)(jax.random.split(jax.random.key(0), 16))
    epoch = jax.vmap(
        lambda state: loader.scan(lambda c, b, m: (c + b.sum(), None), np.uint32(0), state)
    )
    lowered = jax.jit(epoch).lower(states)
    assert "callback" not in lowered.as_text().replace(__name__, "")
    assert len(lowered.as_text()) < data.nbytes / 10
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(states)) < 1000
    assert lowered.compile().memory_analysis().temp_size_in_bytes < data.nbytes
    assert jax.jit(epoch)(states)[0].tolist() == [int(data.sum())] * 16


@pytest.mark.parametrize("options", [{"replace": True}, {"weights": np.arange(30)}], ids=["", "w"])
def test_vmapped_draws_compile_whatever_the_step_does_with_them(options):
    def run(source):
        loader = hl.Loader(source, 2, **options)
        take = jax.vmap(lambda key: jnp.tile(loader.next(loader.init_state(key))[0], 2))
        return np.asarray(jax.jit(take)(jax.random.split(jax.random.key(0), 3)))

    assert_same(run(jnp.arange(30)), run(np.arange(30)))
