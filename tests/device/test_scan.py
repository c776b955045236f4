"""`loader.scan`: the results of `loader.next`, from programs that suit an accelerator."""

import contextlib
import functools
import itertools
import logging
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P

import hybrid_loader as hl
from tests import reference, views
from tests.devices import make_mesh, other_device
from tests.forks import run_forked
from tests.helpers import Numbers, columns, failing, run_script

DATA = columns(23)
LONG, FIRST = columns(535), 128
"""More records, whose shuffle compiles faster, and the step from which six of an epoch are left."""


def make(kind="host", data=DATA, **options):
    source = jax.device_put(data) if kind == "resident" else data
    return hl.Loader(source, 4, **{"shuffle": True, "cache_size": 4} | options)


@pytest.fixture(params=["host", "resident"])
def kind(request):
    return request.param


@pytest.fixture(params=["outside", "inside"])
def scan(request):
    def inside(loader, fn, carry, state, steps, **options):
        return jax.jit(lambda *args: loader.scan(fn, *args, steps=steps, **options))(carry, state)

    def outside(loader, fn, carry, state, steps, **options):
        return loader.scan(fn, carry, state, steps=steps, **options)

    return inside if request.param == "inside" else outside


def polynomial(carry, batch, mask):
    """Depends on every step, and on their order."""
    return 3 * carry + (batch["id"] * mask).sum() + 1, batch["id"]


def expected_of_polynomial(steps):
    """Its carry from 1, and the ids of these steps and of the next."""
    batches, masks = reference.batches(LONG, 4, range(steps.start, steps.stop + 1), shuffle=True)
    sums = (batches["id"] * masks).sum(1)[:-1].tolist()
    return functools.reduce(lambda total, x: 3 * total + x + 1, sums, 1), batches["id"]


@contextlib.contextmanager
def compilations():
    names = []

    class Handler(logging.Handler):
        def emit(self, record):
            names.extend(re.findall(r"^Compiling (\S+)", record.getMessage()))

    handler = Handler()
    logging.getLogger("jax").addHandler(handler)
    try:
        with jax.log_compiles():
            yield names
    finally:
        logging.getLogger("jax").removeHandler(handler)


@pytest.mark.parametrize(
    ("kind", "start", "steps"),
    [
        *(("host", *case) for case in [(0, 0), (5, 1), (2, 3), (3, 8), (1, 15)]),
        *(("resident", *case) for case in [(0, 0), (2, 3), (3, 8)]),
    ],
)
def test_any_stretch_gives_what_next_gives_and_runs_no_other_step(kind, scan, start, steps):
    loader, seen, start = make(kind, LONG), [], FIRST + start

    def fn(carry, batch, mask):
        jax.debug.callback(lambda ids: seen.append(ids.tolist()), batch["id"])
        return polynomial(carry, batch, mask)

    before, first = loader.init_state(step=start), jnp.int32(1)
    carry, ys, state = scan(loader, fn, first, before, steps)
    expected, rows = expected_of_polynomial(range(start, start + steps))
    jax.effects_barrier()
    assert carry == expected % 2**32 - 2**32 * (expected % 2**32 >= 2**31)
    assert ys.tolist() == rows[:-1].tolist() and sorted(seen) == sorted(ys.tolist())
    assert state.step == start + steps
    assert loader.next(state)[0]["id"].tolist() == rows[-1].tolist()
    assert first == 1 and loader.next(before)[0]["id"].tolist() == rows[0].tolist()


@pytest.mark.parametrize(
    ("kind", "start", "steps", "unroll"),
    [
        *(("host", *case) for case in [(0, 0, 2), (5, 1, 4), (2, 3, 2), (1, 15, 3), (3, 9, True)]),
        *(("resident", *case) for case in [(5, 1, True), (1, 15, 3)]),
    ],
)
def test_unrolling_and_donating_change_no_result(kind, scan, start, steps, unroll):
    loader, start = make(kind, LONG), FIRST + start
    state = loader.init_state(step=start)
    carry, ys, state = scan(loader, polynomial, 1, state, steps, unroll=unroll, donate=True)
    expected, rows = expected_of_polynomial(range(start, start + steps))
    assert (int(carry) - expected) % 2**32 == 0 and carry.dtype == np.int32
    assert ys.tolist() == rows[:-1].tolist() and ys.shape == (steps, 4)
    assert state.step == start + steps


@pytest.mark.parametrize("transforms", [[], [hl.HostCallback(lambda batch, mask: batch)]])
@pytest.mark.parametrize(("unroll", "copies"), [(1, 1), (False, 1), (2, 2), (True, 4), (9, 4)])
def test_a_traced_loop_is_unrolled(transforms, unroll, copies):
    loader = make(transforms=transforms)
    epoch = jax.jit(lambda state: loader.scan(marked, 0.0, state, steps=4, unroll=unroll))
    jaxpr = epoch.trace(loader.init_state()).jaxpr.jaxpr
    assert list(unrolls_around(jaxpr, "atan")) == [copies]


def unrolls_around(jaxpr, primitive, unroll=None):
    """For each use of the primitive, the `unroll` of the innermost scan that it is in."""
    for equation in jaxpr.eqns:
        if equation.primitive.name == primitive:
            yield unroll
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from unrolls_around(inner, primitive, equation.params.get("unroll", unroll))


def test_outside_a_trace_each_block_is_unrolled(monkeypatch):
    loader, unrolls, lax_scan = make(), [], jax.lax.scan

    def spy(*args, unroll):
        unrolls.append(unroll)
        return lax_scan(*args, unroll=unroll)

    monkeypatch.setattr(jax.lax, "scan", spy)
    for unroll in 1, True, 3:
        loader.scan(marked, 0.0, loader.init_state(), steps=8, unroll=unroll)
    assert unrolls == [1, 4, 3]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"unroll": 0}, ValueError),
        ({"unroll": 2.0}, TypeError),
        ({"unroll": None}, TypeError),
        ({"donate": 0}, TypeError),
        ({"donate": "no"}, TypeError),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options, error):
    loader = make()
    with pytest.raises(error, match=f"^{next(iter(options))} must be"):
        loader.scan(marked, 0.0, loader.init_state(), **options)


def test_a_gradient_is_that_of_the_same_batches_in_an_array(kind):
    loader = make(kind, LONG)

    def fn(weights, batch, mask):
        return jnp.tanh(weights * batch["x"].sum(0)), None

    found = jax.grad(lambda w: loader.scan(fn, w, loader.init_state(), steps=6)[0].sum())
    batches = reference.batches(LONG, 4, 6, shuffle=True)[0]
    expected = jax.grad(lambda w: jax.lax.scan(lambda w, x: fn(w, x, None), w, batches)[0].sum())
    np.testing.assert_allclose(found(jnp.full(4, 0.1)), expected(jnp.full(4, 0.1)), rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "devices", "donate"),
    [
        *itertools.product(["host"], [1, 4], [False, True]),
        ("resident", 1, False),
        ("resident", 4, True),
    ],
)
def test_new_lengths_and_starts_stop_compiling(kind, devices, donate):
    rows = NamedSharding(make_mesh((4,), ("data",)), P("data"))
    loader, traces = make(kind, LONG, sharding=rows if devices == 4 else None), []

    def fn(carry, batch, mask):
        traces.append(None)
        return carry + batch["x"].sum(), batch["x"].sum()

    carry, state = 0.0, loader.init_state(step=FIRST)
    for steps in 6, 9, 6:
        carry, _, state = loader.scan(fn, carry, state, steps=steps, donate=donate)
    assert len(traces) <= 2  # The first carry is a Python scalar, and so of another type.
    with compilations() as names:
        for steps in 1, 2, 3, 5, 11, 30:
            carry, ys, state = loader.scan(fn, carry, state, steps=steps, donate=donate)
            assert ys.shape == (steps,)
        assert not names
        jax.jit(lambda: 0)()
        assert names


def loops_around(jaxpr, primitive, around=()):
    """For each use of the primitive, the loops that it is in, from the outermost."""
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name == primitive:
            yield around
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            is_loop = name in ("scan", "while")
            yield from loops_around(inner, primitive, (*around, inner) if is_loop else around)


def marked(carry, batch, mask):
    return carry + jnp.arctan(batch["x"]).sum(), None


PROGRAMS = {
    "scan": lambda loader: loader.scan(marked, 0.0, loader.init_state(), steps=14),
    "short scan": lambda loader: loader.scan(marked, 0.0, loader.init_state(), steps=3),
    "map": lambda loader: loader.map(lambda batch: jnp.arctan(batch["x"])),
    "reduce": lambda loader: loader.reduce(lambda *args: marked(*args)[0], 0.0),
    "chains": lambda loader: jax.vmap(
        lambda key: loader.scan(marked, 0.0, loader.init_state(key), steps=14)
    )(jax.random.split(jax.random.key(0), 3)),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_step_stands_at_most_twice_and_its_loop_holds_no_branch(kind, program):
    loader = make(kind, LONG)
    jaxpr = jax.make_jaxpr(lambda: PROGRAMS[program](loader))().jaxpr
    steps = list(loops_around(jaxpr, "atan"))
    assert 1 <= len(steps) <= 2
    for *_, innermost in steps:
        for primitive in "cond", "while", "io_callback", "pure_callback":
            assert not list(loops_around(innermost, primitive))


@pytest.mark.slow
def test_outside_jit_no_program_has_a_callback_or_a_branch_and_a_second_run_compiles_none(tmp_path):
    body = f"""
        jax.config.update("jax_dump_ir_to", {str(tmp_path / "ir")!r})
        jax.config.update("jax_compilation_cache_dir", {str(tmp_path / "cache")!r})
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        events = []
        jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
        loader = hl.Loader(np.arange(50.0), 4, shuffle=True, cache_size=4)
        step = lambda total, batch, mask: (total + jax.numpy.arctan(batch).sum(), batch)
        loader.scan(step, 0.0, loader.init_state())
        loader.reduce(lambda *args: step(*args)[0], 0.0)
        loader.map(jax.numpy.arctan)
        print(sum(name.endswith("cache_misses") for name in events))
    """
    assert int(run_forked(tmp_path, body)[0]) > 0
    texts = [path.read_text() for path in (tmp_path / "ir").iterdir()]
    assert sum("atan" in text for text in texts) >= 3
    assert not any(re.search(r"custom_call @\w*callback|stablehlo\.(case|if)", x) for x in texts)
    assert int(run_script(tmp_path, body)[0]) == 0


@pytest.mark.slow
def test_a_program_lowers_to_the_same_text_in_every_run(tmp_path):
    body = """
        import grain
        stream = grain.MapDataset.range(50).to_iter_dataset()
        for source in np.arange(50), np.arange(50), jax.numpy.arange(50), stream:
            loader = hl.Loader(source, 4, cache_size=4, transforms=[hl.DeviceMap(lambda b, *_: b)])
            epoch = lambda state: loader.scan(lambda c, b, m: (c, b), None, state, steps=9)
            for program in loader.next, epoch:
                print(jax.jit(program).lower(loader.init_state()).as_text())
    """
    first, second = (run(tmp_path, body)[0] for run in (run_forked, run_script))
    assert "callback" in first and first == second


@pytest.mark.parametrize("close", [False, True])
def test_loaders_that_differ_only_past_their_first_record_are_never_confused(scan, close):
    first, second = (hl.Loader(np.arange(20) * n, 2, cache_size=8) for n in (1, 2))
    state = first.next(first.init_state())[2]
    assert scan(first, views.emit, None, state, 2)[1][0].tolist() == [[2, 3], [4, 5]]
    if close:
        first.close()
        second = hl.Loader(np.arange(20) * 2, 2, cache_size=8)
    assert second.next(state)[0].tolist() == [4, 6]
    assert scan(second, views.emit, None, state, 2)[1][0].tolist() == [[4, 6], [8, 10]]


@pytest.fixture
def carrying_on(monkeypatch):
    """A runtime that gives zeros for a callback that raises, and goes on."""

    def lenient(call):
        def call_leniently(callback, result, *args, **options):
            def zeros_on_error(*args):
                try:
                    return callback(*args)
                except Exception:
                    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), result)

            return call(zeros_on_error, result, *args, **options)

        return call_leniently

    monkeypatch.setattr(hl._device.callback, "io_callback", lenient(jax.experimental.io_callback))
    monkeypatch.setattr(jax, "pure_callback", lenient(jax.pure_callback))


@pytest.mark.parametrize("chains", [False, True])
@pytest.mark.parametrize("way", ["scan", "next"])
def test_a_failed_refill_is_reported_where_the_runtime_carries_on(carrying_on, way, chains):
    loader = hl.Loader(Numbers(40, failing(9)), 2, cache_size=2)

    def by_next(state, _):
        _, mask, state = loader.next(state)
        return state, mask

    def run(step):
        state = loader.init_state(step=step)
        if way == "next":
            return jax.lax.scan(by_next, state, length=8)
        return loader.scan(lambda c, batch, mask: (c, mask), None, state, steps=8)[:0:-1]

    state, masks = jax.jit(jax.vmap(run) if chains else run)(jnp.array([0, 0] if chains else 0))
    assert masks.reshape(-1, 8, 2)[0].any(1).tolist() == [True] * 4 + [False] * 4
    with pytest.raises(RuntimeError, match=r"reading a batch failed.*record 9.*bad disk"):
        loader.save_state(state)


def test_a_pass_gives_nan_where_the_runtime_carries_on(carrying_on):
    loader = hl.Loader(Numbers(40, failing(9)), 2, cache_size=2)
    assert jnp.isnan(jax.jit(lambda: loader.reduce(lambda c, b, m: c + b.sum(), 0.0))())


class Model(eqx.Module):
    attention: eqx.nn.MultiheadAttention
    dropout: eqx.nn.Dropout
    mlp: eqx.nn.MLP

    def __call__(self, x, key):
        return jax.vmap(self.mlp)(self.dropout(self.attention(x, x, x, key=key), key=key)).sum()


def test_an_equinox_model_is_a_carry_as_it_is(scan):
    loader, key = make(), jax.random.key(0)
    attention = eqx.nn.MultiheadAttention(2, 4, dropout_p=0.1, key=key)
    model = Model(attention, eqx.nn.Dropout(0.5), eqx.nn.MLP(4, 1, 3, 1, key=key))

    def train(carry, batch, mask):
        model, count, name = carry
        grads = eqx.filter_grad(lambda model: model(batch["x"], jax.random.key(count)))(model)
        model = eqx.apply_updates(model, jax.tree.map(lambda g: -0.01 * g, grads))
        return (model, count + 1, name), None

    def run(_, state):
        (trained, count, name), _, _ = loader.scan(train, (model, 0, "adam"), state, steps=6)
        assert name == "adam" and trained.dropout.p == 0.5 and trained.mlp.activation is jax.nn.relu
        return eqx.filter(trained, eqx.is_array), count

    found, count = (jax.jit(run) if scan.__name__ == "inside" else run)(None, loader.init_state())
    expected = model
    for step, (batch, mask) in enumerate(loader.iterate(steps=6)):
        expected = eqx.filter_jit(train)((expected, jnp.int32(step), ""), batch, mask)[0][0]
    assert count == 6
    assert eqx.tree_equal(found, eqx.filter(expected, eqx.is_array), rtol=1e-4, atol=1e-5)


def test_a_leaf_that_cannot_be_traced_must_not_change():
    loader = make()
    with pytest.raises(TypeError, match=r"changed carry\['mode'\] from 'a' to 'b'"):
        loader.scan(lambda *_: ({"mode": "b"}, None), {"mode": "a"}, loader.init_state())


def test_by_default_the_carry_is_never_donated_or_aliased():
    rows = NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), P("data"))
    ones, key, host = jnp.ones(3), jax.random.key(0), np.zeros(2**14, np.float32)
    for loader in make(sharding=rows), make():
        first = ones, ones, key, host
        carry, _, _ = loader.scan(lambda c, batch, mask: (c, None), first, loader.init_state())
        host += 1
        np.testing.assert_array_equal(carry[3], host - 1)
        assert not ones.is_deleted() and not key.is_deleted()


def test_without_jit_each_step_runs_once_on_real_values():
    seen, loader = [], make()
    with jax.disable_jit():
        loader.scan(lambda c, b, m: (c, seen.append(int(m.sum()))), 0, loader.init_state())
    assert seen == [4] * 5 + [3]


def test_it_runs_where_its_state_is():
    loader, device = make(), other_device()
    state = jax.device_put(loader.init_state(), device)
    results = loader.scan(lambda c, batch, mask: (c + 1, mask), 0, state)
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(results))


def test_scalars_of_a_module_that_the_step_takes_for_arrays_are_traced():
    class Counter(eqx.Module):
        count: int

    def step(counter, batch, mask):
        return Counter(counter.count.astype(int) + 1), jax.grad(jnp.float32, allow_int=True)(1)

    loader = make()
    counter, ys, _ = loader.scan(step, Counter(0), loader.init_state())
    assert (counter.count, ys.shape) == (6, (6,))
    with pytest.raises(AttributeError, match="no attribute typo"):
        model = eqx.nn.Dropout(0.5, inference=True)
        loader.scan(
            lambda c, b, m: (c if c.inference else None, m.typo), model, loader.init_state()
        )
