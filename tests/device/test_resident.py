import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hybrid_loader as hl
from hybrid_loader._core.limits import MAX_NARROW_RECORDS, MAX_STEPS
from hybrid_loader._device.walk import walk_in_jax
from hybrid_loader._order.permutation import grid_size
from hybrid_loader._order.words import split_seed
from tests import reference, views
from tests.helpers import BATCH, SIZE, columns, make_order
from tests.views import assert_same


@pytest.mark.parametrize("size", [1, 3, 70_000, MAX_NARROW_RECORDS])
@pytest.mark.parametrize(
    "options",
    [{"shuffle": True}, {"shuffle": True, "remainder": "wrap"}, {"replace": True}],
    ids=str,
)
def test_the_device_works_out_the_order_without_x64(size, options):
    order, rows = make_order(size, 200, **options), np.arange(200, dtype=np.uint32)
    locate = jax.jit(lambda *arrays: order.locate(*arrays, walk_in_jax))
    for first in 0, 348, 2**24 + 1, MAX_STEPS - 4:
        steps = range(first, first + 4)
        index, mask, *_ = locate(split_seed(2**40), np.uint32(steps), rows)
        expected = reference.indices(size, 200, steps, seed=2**40, **options)
        np.testing.assert_array_equal(np.where(mask, np.asarray(index, np.int64), -1), expected)


@pytest.mark.parametrize(
    ("size", "batch_size", "steps", "remainder"),
    [
        (2, 1, 9, "pad"),
        (5, 7, 1, "wrap"),
        (9, 4, 1, "wrap"),
        (9, 4, 11, "drop"),
        (9, 12, 3, "pad"),
        (33, 5, 1, "pad"),
        (33, 5, 30, "wrap"),
        (33, 17, 6, "drop"),
        (129, 16, 20, "pad"),
    ],
)
def test_the_walk_of_the_device_is_that_of_the_host(size, batch_size, steps, remainder):
    """These sizes have the most strays, so that some of the 500 seeds have long walks."""
    order = make_order(size, batch_size, shuffle=True, remainder=remainder)
    rng, rows = np.random.default_rng(size), np.arange(batch_size, dtype=np.uint32)
    seeds = rng.integers(0, 2**32, (500, 2), np.uint32)
    numbers = rng.integers(0, 1000, (500, 1), np.uint32) + np.arange(steps, dtype=np.uint32)
    locate = jax.vmap(lambda *arrays: order.locate(*arrays, rows, walk_in_jax).indices)
    expected = [order.locate(*pair, rows).indices for pair in zip(seeds, numbers, strict=True)]
    np.testing.assert_array_equal(jax.jit(locate)(seeds, numbers), expected)


def test_the_walk_is_exact_when_it_passes_every_stray():
    size = 2**13 + 1
    grid = grid_size(size)
    values = np.arange(size, dtype=np.uint32)[None]
    found = walk_in_jax(lambda _, x: (x + 1) % grid, [jnp.uint32([[0]])], jnp.asarray(values), size)
    assert grid - size == 127
    np.testing.assert_array_equal(found, (values + 1) % size)


def primitives(jaxpr):
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from primitives(inner)


@pytest.mark.parametrize(
    "options",
    [{"shuffle": True}, {"shuffle": True, "remainder": "wrap"}, {"weights": np.arange(SIZE)}],
    ids=["shuffle", "wrap", "weights"],
)
def test_no_program_has_a_branch_or_a_loop_whose_end_depends_on_data(options):
    loader = hl.Loader(jnp.arange(SIZE), BATCH, cache_size=4, **options)

    def program(key):
        state = loader.init_state(key)
        state, first = jax.lax.scan(lambda s, _: loader.next(s)[::-2], state, length=3)
        return first, [loader.scan(views.emit, None, state, steps=steps) for steps in (2, 11)]

    for keys, fn in (jax.random.key(0), program), (jnp.uint32([[0, 1]] * 2), jax.vmap(program)):
        found = set(primitives(jax.make_jaxpr(fn)(keys).jaxpr))
        assert {"scan", "gather"} <= found
        assert not found & {"cond", "while", "io_callback", "pure_callback"}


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
