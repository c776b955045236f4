"""`loader.next` composes with JAX. `docs/in-jit.md` has the table that these tests back."""

import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import hybrid_loader as hl
from hybrid_loader._device import refill
from tests import reference, views
from tests.devices import several_devices
from tests.forks import run_forked
from tests.helpers import BATCH, SIZE, Numbers, columns
from tests.views import assert_same

DATA = {**columns(SIZE), "too large to bake in": np.ones((SIZE, 128), np.uint8)}
STEPS, SEEDS = 7, [3, 8]


def make(kind, **options):
    source = jax.device_put(DATA) if "resident" in kind else DATA
    callback = "pure" if "pure" in kind else "io"
    return hl.Loader(source, BATCH, shuffle=True, cache_size=2, callback=callback, **options)


@pytest.fixture(params=["io", "pure", "resident"])
def kind(request):
    return request.param


def expected(seed=0, steps=STEPS):
    return reference.batches(DATA, BATCH, steps, shuffle=True, seed=seed)[0]["x"]


def chains(loader, seeds=SEEDS):
    return jax.vmap(loader.init_state)(jax.vmap(jax.random.key)(jnp.array(seeds)))


def take_into(loader):
    def body(carry):
        number, rows, state = carry
        batch, _, state = loader.next(state)
        return number + 1, rows.at[number].set(batch["x"]), state

    return body


def start(state):
    return 0, jnp.zeros((STEPS, BATCH, 4), jnp.float32), state


def by_scan(loader, state):
    return loader.scan(lambda carry, batch, mask: (carry, batch["x"]), None, state, steps=STEPS)[1]


def by_lax_scan(loader, state):
    return lax.scan(lambda c, _: (take_into(loader)(c), None), start(state), length=STEPS)[0][1]


def by_fori_loop(loader, state):
    return lax.fori_loop(0, STEPS, lambda _, carry: take_into(loader)(carry), start(state))[1]


def by_while_loop(loader, state):
    return lax.while_loop(lambda carry: carry[0] < STEPS, take_into(loader), start(state))[1]


def by_cond(loader, state):
    def body(number, carry):
        return lax.cond(number % 2 == 0, take_into(loader), lambda carry: carry, carry)

    return lax.fori_loop(0, 2 * STEPS, body, start(state))[1]


def by_grad(loader, state):
    return jax.grad(lambda w: (w * by_scan(loader, state)).sum())(start(state)[1])


def by_grad_of_a_step(loader, state):
    def loss(w, state):
        batch, _, state = loader.next(state)
        return (w * batch["x"]).sum(), state

    def body(state, _):
        return jax.grad(loss, has_aux=True)(jnp.ones((BATCH, 4), jnp.float32), state)[::-1]

    return lax.scan(body, state, length=STEPS)[1]


def by_grad_of_a_scan(loader, state):
    def loss(w):
        def step(carry, batch, mask):
            return (carry[0] + 1, carry[1] + (w[carry[0]] * batch["x"]).sum()), None

        return loader.scan(step, (0, jnp.float32(0)), state, steps=STEPS)[0][1]

    return jax.grad(loss)(start(state)[1])


def by_checkpoint(loader, state):
    return jax.grad(jax.checkpoint(lambda w: (w * by_scan(loader, state)).sum()))(start(state)[1])


def by_batched_while_loop(loader, state):
    return lax.while_loop(lambda carry: carry[2].step < STEPS, take_into(loader), start(state))[1]


def by_batched_cond(loader, state):
    return lax.cond(state.step == 0, lambda: by_scan(loader, state), lambda: start(state)[1])


WAYS = [by_lax_scan, by_while_loop, by_grad_of_a_step, by_grad_of_a_scan]


@pytest.mark.parametrize(
    ("kind", "way"),
    [
        *itertools.product(["io", "pure", "resident"], WAYS),
        *itertools.product(["io", "pure"], [by_scan, by_fori_loop]),
        ("io", by_grad),
    ],
)
def test_control_flow_and_gradients_give_the_batches_alone_and_under_vmap(kind, way):
    loader = make(kind)
    assert_same(jax.device_get(jax.jit(lambda: way(loader, loader.init_state()))()), expected())
    found = jax.jit(jax.vmap(lambda state: way(loader, state)))(chains(loader))
    assert_same(jax.device_get(found), np.stack([expected(seed) for seed in SEEDS]))


def test_a_cond_outside_vmap_gives_the_batches(kind):
    loader = make(kind)
    assert_same(np.asarray(by_cond(loader, loader.init_state())), expected())


@pytest.mark.parametrize("way", [by_checkpoint, by_batched_while_loop, by_cond, by_batched_cond])
def test_pure_works_where_jax_refuses_io_callback(way):
    def run(kind):
        loader = make(kind)
        return jax.device_get(jax.jit(jax.vmap(lambda state: way(loader, state)))(chains(loader)))

    for kind in "pure", "resident pure":
        assert_same(run(kind), np.stack([expected(seed) for seed in SEEDS]))
    with pytest.raises(Exception, match=r"(?i)effect"):
        run("io")


def test_pmap_and_shard_map_run_chains_on_devices(kind):
    devices, loader, seeds = several_devices(), make(kind), [1, 2, 3, 4]
    wanted = np.stack([expected(seed) for seed in seeds])
    keys = jax.vmap(jax.random.PRNGKey)(jnp.array(seeds))
    states = jax.pmap(loader.init_state)(keys)
    assert_same(np.asarray(jax.pmap(lambda state: by_scan(loader, state))(states)), wanted)
    assert loader.save_state(states)["seed"] == seeds

    mesh, spec = jax.sharding.Mesh(devices[:2], "chains"), jax.P("chains")
    run = jax.vmap(lambda key: by_scan(loader, loader.init_state(key)))
    sharded = jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec)
    assert_same(np.asarray(jax.jit(sharded)(keys)), wanted)


@pytest.mark.parametrize("kind", ["io", "pure", "resident", "resident with a HostCallback"])
def test_a_gradient_through_shard_map_sums_over_the_chains(kind):
    loader = make(kind, transforms=[hl.HostCallback(lambda b, m: b)] * ("HostCallback" in kind))

    def loss(w, seeds):
        batch, _, _ = loader.next(loader.init_state(jax.random.key(seeds[0])))
        return lax.psum((w * batch["x"]).sum(), "chains")

    mesh, specs = jax.sharding.Mesh(several_devices(), "chains"), (jax.P(), jax.P("chains"))
    sharded = jax.shard_map(loss, mesh=mesh, in_specs=specs, out_specs=jax.P())
    wanted = sum(expected(seed, 1).sum() for seed in range(4))
    np.testing.assert_allclose(jax.jit(jax.grad(sharded))(1.0, np.arange(4)), wanted, rtol=1e-5)


def test_it_runs_under_the_strictest_settings(kind):
    loader = make(kind)

    def scaled(w):
        return loader.scan(lambda c, b, m: (c, w * b["x"]), None, loader.init_state(), steps=STEPS)[
            1
        ]

    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.checking_leaks(),
    ):
        assert_same(np.asarray(jax.jit(scaled)(1.0)), expected())


def test_a_loader_without_a_sharding_serves_a_model_on_a_mesh(kind):
    loader = make(kind)
    with jax.set_mesh(jax.sharding.Mesh(jax.devices(), "model")):
        weights = jax.device_put(np.ones(4, np.float32), jax.P("model"))
        found = jax.jit(lambda w: w * by_scan(loader, loader.init_state()))(weights)
    assert_same(np.asarray(found), expected())


def test_nested_chains_may_have_their_own_keys_and_steps(kind):
    loader, steps = make(kind), [0, 1, 10]

    def run(seed, step):
        return by_scan(loader, loader.init_state(jax.random.key(seed), step=step))

    found = jax.vmap(jax.vmap(run, (None, 0)), (0, None))(jnp.array(SEEDS), jnp.array(steps))
    wanted = [[expected(seed, range(step, step + STEPS)) for step in steps] for seed in SEEDS]
    assert_same(np.asarray(found), np.array(wanted))


def test_chains_with_large_blocks_get_their_batches_one_callback_each(monkeypatch):
    monkeypatch.setattr(refill, "_JOINT_BLOCK_BYTES", 0)
    loader = make("io")

    def run(state):
        _, (first, _), state = loader.scan(views.emit, None, state, steps=STEPS)
        return jnp.concatenate([first["x"], by_lax_scan(loader, state)])

    found = jax.jit(jax.vmap(run))(chains(loader))
    assert_same(np.asarray(found), np.stack([expected(seed, 2 * STEPS) for seed in SEEDS]))


def test_a_scan_of_chains_holds_no_blocks_beside_the_caches():
    loader = hl.Loader(np.zeros((64, 2**17), np.uint8), 8, cache_size=5)

    def epoch(state):
        return loader.scan(lambda carry, batch, mask: (carry, batch[0, 0]), None, state)[1:]

    program = jax.jit(jax.vmap(epoch), donate_argnums=0).lower(chains(loader, [0, 1, 2, 3]))
    memory = program.compile({"xla_backend_optimization_level": 2}).memory_analysis()
    assert memory.temp_size_in_bytes < memory.argument_size_in_bytes / 2


def test_a_donated_state_keeps_its_form(kind):
    loader = make(kind)
    step = jnp.int32(0)
    take, state, rows = jax.jit(loader.next, donate_argnums=0), loader.init_state(step=step), []
    form = jax.tree.map(jax.typeof, state)
    for _ in range(STEPS):
        batch, _, state = take(state)
        rows.append(batch["x"])
    assert jax.tree.map(jax.typeof, state) == form
    assert (int(step), int(state.step)) == (0, STEPS)
    assert_same(np.stack(rows), expected())


def test_without_jit(kind):
    loader = make(kind)
    with jax.disable_jit():
        assert_same(np.asarray(by_scan(loader, loader.init_state())), expected())
        found = jax.vmap(loader.next)(chains(loader))[0]["x"]
        assert loader.map(lambda batch: batch["id"]).tolist() == list(range(SIZE))
    assert_same(np.asarray(found), np.stack([expected(seed)[0] for seed in SEEDS]))


@pytest.mark.slow
def test_with_x64_the_order_stays_and_nothing_narrows(tmp_path):
    run_forked(
        tmp_path,
        """
        jax.config.update("jax_enable_x64", True)
        from tests import reference, views
        from tests.helpers import BATCH, SIZE
        data = {"i": np.arange(SIZE) << 40, "f": np.arange(SIZE) / 3}
        same = lambda record: jax.tree.map(jax.numpy.asarray, record)
        wrap, draw = {"shuffle": True, "remainder": "wrap"}, {"replace": True}
        for source, order, options in [
            (data, wrap, {}),
            (jax.device_put(data), wrap, {}),
            (jax.device_put(data), draw, {}),
            (data, draw, {"num_workers": 1, "transforms": [same]}),
        ]:
            with hl.Loader(source, BATCH, cache_size=2, **order, **options) as loader:
                wanted = reference.batches(data, BATCH, 7, **order)
                for view in views.ALL:
                    views.assert_same(view(loader, 7), wanted)
                take = lambda step: loader.next(loader.init_state(step=step))[0]
                found = jax.device_get(jax.vmap(take)(np.arange(7)))
                views.assert_same(found, wanted[0])
                assert loader.reduce(lambda c, b, m: c + b["i"].sum(), 0) == data["i"].sum()
        """,
    )


def test_x64_for_this_thread_alone_reaches_the_callback():
    data = np.arange(40) << 40
    with jax.enable_x64(True):
        loader = hl.Loader(data, 4, cache_size=1, transforms=[hl.HostCallback(lambda b, m: b)])

        def step(weights, batch, mask):  # Heavy enough for XLA to change threads.
            return jnp.tanh(weights @ weights + batch[0]), batch

        found = loader.scan(step, jnp.eye(300), loader.init_state())[1]
        assert_same(np.asarray(found).ravel(), data)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        loader.init_state()


@pytest.mark.parametrize("seed", [0, 5, 2**31 - 1])
def test_a_key_gives_the_batches_of_its_seed(seed):
    loader = make("io", seed=77)
    for key in jax.random.key(seed), jax.random.PRNGKey(seed), jax.random.key(seed, impl="rbg"):
        assert_same(views.scan(loader, 3, loader.init_state(key))[0]["x"], expected(seed, 3))
    high = jax.random.wrap_key_data(np.uint32([9, seed]))
    assert_same(views.scan(loader, 3, loader.init_state(high))[0]["x"], expected(9 << 32 | seed, 3))


def test_there_is_one_callback_a_block_and_one_trace():
    loader, traces = hl.Loader(np.arange(100), 4, cache_size=5), []

    def step(total, batch, mask):
        traces.append(1)
        return total + batch.sum(), None

    state = loader.init_state()
    for epoch in 1, 2, 3:
        total, _, state = loader.scan(step, np.int32(0), state)
        assert (int(total), loader.stats().blocks, len(traces)) == (4950, 5 * epoch, 1)


def test_scan_traces_a_method_once_and_another_object_anew():
    class Model:
        def __init__(self, factor):
            self.factor, self.traces = factor, 0

        def step(self, carry, batch, mask):
            self.traces += 1
            return carry, self.factor * batch[0]

    loader = hl.Loader(np.arange(1, 5), 4)
    for factor in range(4):
        model = Model(factor)
        for _ in range(2):
            assert loader.scan(model.step, None, loader.init_state())[1].tolist() == [factor]
        assert model.traces == 1


def test_under_vmap_only_the_chains_that_need_a_block_read_one():
    source = Numbers(1000)
    loader = hl.Loader(source, 1, cache_size=4, num_threads=0)
    first = loader.init_state()
    for _ in range(3):
        first = loader.next(first)[2]
    second = loader.next(loader.init_state(step=500))[2]
    states = jax.tree.map(lambda *leaves: jnp.stack(leaves), first, second)
    reads = []
    for _ in range(5):
        source.reads.clear()
        states = jax.block_until_ready(jax.vmap(loader.next)(states))[2]
        reads.append(source.reads.copy())
    assert reads == [[], [4, 5, 6, 7], [], [504, 505, 506, 507], []]
    assert loader.stats().blocks == 4


def test_a_scan_over_stacks_can_be_exported():
    batches, _ = next(make("io").stacks(STEPS))
    total = jax.jit(lambda xs: lax.scan(lambda c, x: (c + x.sum(), None), 0.0, xs)[0])
    exported = jax.export.export(total)(batches["x"])
    np.testing.assert_allclose(exported.call(batches["x"]), expected().sum(), rtol=1e-5)


@pytest.mark.parametrize("kind", ["io", "resident"])
def test_the_progress_bar_moves_and_changes_nothing(kind, capfd):
    loader = make(kind)
    for _ in range(2):
        _, (batches, _), _ = loader.scan(
            views.emit, None, loader.init_state(), steps=40, progress=True
        )
        assert_same(np.asarray(batches["x"]), expected(steps=40))
        jax.effects_barrier()
        assert "40/40" in capfd.readouterr().err


def test_the_progress_bar_moves_before_a_slow_epoch_ends(capfd):
    loader = hl.Loader(Numbers(10, lambda _: time.sleep(0.15)), 1, cache_size=1)
    jax.block_until_ready(loader.scan(views.emit, None, loader.init_state(), progress=True))
    shown = capfd.readouterr().err
    assert any(f" {done}/10" in shown for done in range(2, 10))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_threads": 3},
        pytest.param({"num_workers": 1}, marks=pytest.mark.slow),
        {"transforms": [hl.BatchMap(dict)]},
    ],
    ids=["columns", "threads", "workers", "BatchMap"],
)
def test_chains_in_step_get_their_own_blocks_in_any_arrangement(options):
    data = {"wide": np.arange(50), "narrow": np.arange(50, dtype=np.int32) + 100, **columns(50)}
    with hl.Loader(data, 4, shuffle=True, cache_size=3, **options) as loader:
        data["wide"] = data["wide"].astype(np.int32)
        run = jax.vmap(lambda state: loader.scan(views.emit, None, state, steps=9)[1:])
        states, seeds = chains(loader, [1, 2, 2, 3]), np.array([1, 2, 2, 3])
        for number, kept in enumerate([[0, 1, 3], [2, 1, 0], [0, 1], [0, 1]]):
            found, states = run(states)
            steps = range(9 * number, 9 * number + 9)
            wanted = [reference.batches(data, 4, steps, shuffle=True, seed=int(s)) for s in seeds]
            assert_same(jax.device_get(found), views.stack(wanted))
            states, seeds = jax.tree.map(lambda x, kept=kept: x[np.array(kept)], (states, seeds))


def test_chains_get_their_own_blocks_where_these_straddle_what_was_read_ahead():
    loader = hl.Loader(np.arange(20), 4, shuffle=True, cache_size=2)

    def chain(key):
        def slow_step(carry, batch, mask):
            jax.debug.callback(lambda _: time.sleep(0.005), batch)  # So the reader gets ahead.
            return carry, batch

        return loader.scan(slow_step, None, loader.init_state(key, step=5), steps=3)[1]

    keys = jax.vmap(jax.random.key)(jnp.array(SEEDS))
    for key in keys:
        loader.next(loader.init_state(key))[0].block_until_ready()
        time.sleep(0.05)
    expected = [reference.indices(20, 4, range(5, 8), shuffle=True, seed=x) for x in SEEDS]
    np.testing.assert_array_equal(jax.vmap(chain)(keys), expected)
