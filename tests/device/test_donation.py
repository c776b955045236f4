"""`scan(donate=True)` holds one copy of the carry, and an error does not lose it."""

import contextlib
import os
import signal
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P

import hybrid_loader as hl
from tests.devices import other_device
from tests.helpers import Numbers, failing

SIZE = 4 * 12_289
UNCHANGED = hl.HostCallback(lambda batch, mask: batch)

pytestmark = pytest.mark.filterwarnings("error:Some donated buffers")


def add(carry, batch, mask):
    return jax.tree.map(lambda x: x + batch.sum(), carry), batch[0]


def addresses(array):
    return [shard.data.unsafe_buffer_pointer() for shard in array.addressable_shards]


def rows():
    return NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), P("data"))


LOADERS = {
    "host": lambda: hl.Loader(np.arange(44), 4, cache_size=3),
    "resident": lambda: hl.Loader(jnp.arange(44), 4, cache_size=3),
    "device": lambda: hl.Loader(np.arange(44), 4, cache_size=3, sharding=jax.devices()[0]),
    "mesh": lambda: hl.Loader(np.arange(44), 4, cache_size=3, sharding=rows()),
    "callback": lambda: hl.Loader(np.arange(44), 4, cache_size=3, transforms=[UNCHANGED]),
}


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize(("steps", "unroll"), [(0, 1), (1, 1), (11, 2)])
def test_the_carry_stays_in_its_own_memory_through_all_blocks(kind, steps, unroll):
    loader, device = LOADERS[kind](), rows() if kind == "mesh" else None
    carry = [jnp.zeros(SIZE, jnp.int32, device=device) + n for n in range(2)]
    before, state = list(map(addresses, carry)), loader.init_state()
    after, ys, _ = loader.scan(add, carry, state, steps=steps, donate=True, unroll=unroll)
    assert list(map(addresses, after)) == before
    assert [int(x[-1]) for x in after] == [sum(range(4 * steps)) + n for n in range(2)]
    assert ys.tolist() == list(range(0, 4 * steps, 4))
    assert all(x.is_deleted() for x in carry) and loader.next(state)[0].tolist() == [0, 1, 2, 3]


def test_between_blocks_one_array_of_the_carry_is_alive():
    def count(_):
        alive = {x.unsafe_buffer_pointer() for x in jax.live_arrays() if x.shape == (SIZE + 1,)}
        counts.append(len(alive))

    counts, most = [], {}
    loader = hl.Loader(Numbers(40, count), 4, cache_size=2, num_threads=0)
    for donate in True, False:
        carry = jnp.zeros(SIZE + 1, jnp.int32)
        loader.scan(add, carry, loader.init_state(), donate=donate)
        most[donate] = max(counts)
    assert most == {True: 1, False: 2}


@pytest.mark.parametrize("kind", ["host", "resident", "callback"])
def test_inside_a_jit_that_donates_the_program_needs_no_second_copy(kind):
    loader, carry = LOADERS[kind](), jnp.zeros(SIZE, jnp.int32)

    def epoch(carry, state):
        return loader.scan(add, carry, state, donate=True, unroll=2)[0]

    lowered = jax.jit(epoch, donate_argnums=0).lower(carry, loader.init_state())
    memory = lowered.compile().memory_analysis()
    assert memory.alias_size_in_bytes == carry.nbytes > 10 * memory.temp_size_in_bytes


def test_under_a_transformation_nothing_is_deleted():
    loader, ones = LOADERS["host"](), jnp.ones(3)

    def total(weights):
        return sum(loader.scan(add, [weights, ones], loader.init_state(), donate=True)[0]).sum()

    assert jax.grad(total)(ones).tolist() == [1] * 3
    assert jax.jit(total)(ones) == jax.vmap(total)(ones[None])[0] == 6 * (1 + sum(range(44)))
    assert not ones.is_deleted()


@pytest.mark.parametrize("kind", ["host", "resident", "mesh"])
def test_leaves_of_every_kind_give_what_they_give_without_donation(kind):
    data = jnp.arange(44)
    loader = hl.Loader(data, 4, cache_size=3) if kind == "resident" else LOADERS[kind]()
    state, host = loader.init_state(), np.zeros(SIZE, np.float32)

    def step(carry, batch, mask):
        numbers, key, name = carry
        return (add(numbers, batch, mask)[0], jax.random.fold_in(key, batch[0]), name), None

    def first_carry():
        twice, weak = jnp.ones(5), jnp.full(5, 2)
        numbers = [twice, twice, jax.device_put(twice), weak, weak, jnp.full(3, 1.0)]
        numbers += [host, np.float32(1), 2, jnp.zeros(0), jnp.zeros(0), state.step]
        return [*numbers, data if kind == "resident" else None], jax.random.key(0), "adam"

    expected = loader.scan(step, first_carry(), state)[0]
    found = loader.scan(step, first_carry(), state, donate=True)[0]
    assert eqx.tree_equal(found, expected, typematch=True)
    assert list(map(jax.typeof, found[0][:-1])) == list(map(jax.typeof, expected[0][:-1]))
    assert not host.any() and state.step == 0 and loader.next(state)[0].tolist() == [0, 1, 2, 3]


def test_a_weakly_typed_leaf_keeps_its_memory():
    loader, weak = LOADERS["host"](), jnp.full(SIZE, 0)
    assert weak.weak_type
    before = addresses(weak)
    assert addresses(loader.scan(add, weak, loader.init_state(), donate=True)[0]) == before


@pytest.mark.parametrize("sharding", [other_device, rows], ids=["device", "mesh"])
def test_a_leaf_that_has_to_move_is_not_left_behind(sharding):
    loader, carry = hl.Loader(np.arange(8), 4, sharding=sharding()), jnp.zeros(SIZE, jnp.int32)
    after = loader.scan(add, carry, loader.init_state(), donate=True)[0]
    assert carry.is_deleted() and after[0] == 28 and other_device() in after.devices()


@pytest.mark.parametrize("donate", [False, True])
def test_a_carry_that_was_restored_to_one_device_moves_to_the_mesh(donate):
    loader = LOADERS["mesh"]()
    carry = jax.device_put({"w": np.zeros(3, np.int32), "key": jax.random.key(0)}, other_device())

    def step(carry, batch, mask):
        return carry | {"w": carry["w"] + batch.sum()}, None

    carry, _, _ = loader.scan(step, carry, loader.init_state(), donate=donate)
    assert carry["w"].tolist() == [sum(range(44))] * 3
    assert carry["w"].devices() == carry["key"].devices() == set(jax.devices())


def test_a_step_that_is_traced_again_or_cannot_be_traced_finds_the_carry_whole():
    class Counter(eqx.Module):
        count: int
        total: jax.Array

    def step(counter, batch, mask):
        return Counter(counter.count + 1, counter.total + batch.sum()), None

    seen = []
    log = hl.HostCallback(lambda batch, mask: seen.append(int(batch[0])) or batch)
    loader = hl.Loader(np.arange(8), 4, transforms=[log], sharding=other_device())
    counter = Counter(0, jnp.full(3, 0))
    with pytest.raises(AttributeError, match="typo"):
        loader.scan(
            lambda c, batch, mask: (c, mask.typo), counter, loader.init_state(), donate=True
        )
    counter = loader.scan(step, counter, loader.init_state(), donate=True)[0]
    assert (counter.count, counter.total.tolist(), seen) == (2, [28] * 3, [0, 4])


def test_a_carry_that_was_given_up_is_refused():
    loader, carry = LOADERS["host"](), jnp.zeros(3, jnp.int32)
    loader.scan(add, carry, loader.init_state(), donate=True)
    with pytest.raises(ValueError, match="has been donated or deleted"):
        loader.scan(add, carry, loader.init_state())


def fail_and_resume(loader, kind, mend):
    """The step at which a scan stops, once the rest has been shown to follow on from there."""
    with pytest.raises(kind) as caught:
        loader.scan(add, {"w": jnp.zeros(3, jnp.int32)}, loader.init_state(), donate=True)
    carry, state = caught.value.carry, caught.value.state
    step = int(state.step)
    assert carry["w"].tolist() == [sum(range(2 * step))] * 3
    assert f"scan ran {step} steps" in caught.value.__notes__[-1]
    mend()
    carry, _, _ = loader.scan(add, carry, state, steps=len(loader) - step, donate=True)
    assert carry["w"].tolist() == [sum(range(loader.num_records))] * 3
    return step


@pytest.mark.parametrize("transforms", [[], [UNCHANGED]], ids=["plain", "callback"])
@pytest.mark.parametrize("bad", [1, 6, 15, 39])
def test_the_error_of_a_bad_record_has_the_carry_and_state_before_its_step(bad, transforms):
    source = Numbers(40, failing(bad))
    loader = hl.Loader(source, 2, cache_size=3, transforms=transforms, num_threads=0)
    assert (
        fail_and_resume(loader, hl.RecordError, lambda: setattr(source, "hook", None)) == bad // 2
    )


def test_so_has_the_error_of_a_host_callback():
    def check(batch, mask):
        if batch[0] in bad:
            raise KeyError("no such label")
        return batch

    bad = [14]
    loader = hl.Loader(np.arange(40), 2, transforms=[hl.HostCallback(check)])
    assert fail_and_resume(loader, KeyError, bad.clear) == 7


def test_so_has_a_timeout():
    freed = threading.Event()
    source = Numbers(40, lambda index: index == 24 and freed.wait(60))
    with hl.Loader(source, 2, cache_size=3, timeout=2) as loader:
        assert fail_and_resume(loader, TimeoutError, freed.set) == 12


def test_so_has_ctrl_c_during_a_read():
    source = Numbers(40, failing(25, error=KeyboardInterrupt))
    loader = hl.Loader(source, 2, cache_size=3, num_threads=0)
    assert fail_and_resume(loader, KeyboardInterrupt, lambda: setattr(source, "hook", None)) == 9


@contextlib.contextmanager
def ctrl_c_after(delay):
    """It is pressed again if need be: Python drops an interrupt that lands in a finalizer."""
    done = threading.Event()

    def press(wait):
        while not done.wait(wait):
            os.kill(os.getpid(), signal.SIGINT)
            wait = 10

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs lack it.
    thread = threading.Thread(target=press, args=[delay])
    try:
        yield thread.start
    finally:
        done.set()
        thread.join()
        signal.signal(signal.SIGINT, previous)


def test_ctrl_c_at_any_moment_leaves_a_carry_that_fits_its_state():
    def count(carry, batch, mask):
        return carry + 1, None

    loader = hl.Loader(jnp.arange(8), 2, cache_size=1)
    carry, _, state = loader.scan(count, jnp.zeros(SIZE, int), loader.init_state(), donate=True)
    for delay in np.random.default_rng(0).uniform(0.02, 0.05, 20):
        with ctrl_c_after(delay) as start, pytest.raises(KeyboardInterrupt) as caught:
            start()
            loader.scan(count, carry, state, steps=10**8, donate=True)
        # If it came before the loop began, the error has neither, and the arguments are whole.
        carry, state = getattr(caught.value, "carry", carry), getattr(caught.value, "state", state)
        assert carry[0] == state.step
