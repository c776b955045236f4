"""Host memory is used again only after its transfer, and a batch on the device never changes."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import NamedSharding, P

import hybrid_loader as hl
from hybrid_loader._core.buffers import Buffers
from hybrid_loader._device.placement import place
from hybrid_loader._device.transfer import send, send_tree
from tests.devices import other_device, several_devices
from tests.helpers import Numbers, failing

SHAPE = 4, 2**15


def rows():
    return NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), P("data"))


@pytest.fixture(params=["default", "device", "mesh"])
def sharding(request):
    device = jax.sharding.make_single_device_sharding(other_device())
    return {"default": None, "device": device, "mesh": rows()}[request.param]


@pytest.mark.parametrize("writeable", [True, False])
@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "unaligned"])
def test_a_batch_that_is_kept_survives_the_reuse_of_host_memory(sharding, start, writeable):
    placement, buffers, kept = place(sharding, 4), Buffers(), []
    for number in range(12):
        array = buffers.empty((SHAPE[0] * SHAPE[1] + 1,), np.dtype(np.int32))
        array[:] = number
        array = array[start:][: SHAPE[0] * SHAPE[1]].reshape(SHAPE)
        array.flags.writeable = writeable
        kept.append(send(placement, [array])[0] if number % 2 else send_tree(placement, array))
    assert [np.unique(batch).tolist() for batch in kept] == [[number] for number in range(12)]


def test_batches_kept_from_a_loader_outlive_later_reads_and_changes_to_the_source(sharding):
    data = np.arange(64, dtype=np.int32)[:, None].repeat(SHAPE[1], 1)
    with hl.Loader(data, 4, sharding=sharding or jax.devices()[0], cache_size=1) as loader:
        kept = [batch for batch, _ in loader.iterate(steps=16)]
        stacks = [batches for batches, _ in loader.stacks(1, steps=16)]
    expected = data.reshape(16, *SHAPE).copy()
    jax.block_until_ready((kept, stacks))
    data[:] = -1
    np.testing.assert_array_equal(np.stack(kept), expected)
    np.testing.assert_array_equal(np.concatenate(stacks), expected)


def test_a_batch_that_is_dropped_or_donated_frees_both_memories(sharding):
    arrays = [np.ones(SHAPE, np.float32) for _ in range(2)]
    dropped, donated = send(place(sharding, 4), arrays)
    references = [weakref.ref(x) for x in (*arrays, dropped)]
    assert jax.jit(jnp.negative, donate_argnums=0)(donated).max() == -1
    del arrays, dropped, donated
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_batch_of_any_form_has_its_numbers_sent_and_the_rest_kept():
    words, times = np.array(["a", "b"], object), np.array([1, 2], "m8[s]")
    batch = {
        "tokens": np.arange(24, dtype=np.int32).reshape(8, 3),
        "pair": (np.ones(4, bool), np.ones(12, jnp.bfloat16)),
        "total": np.float32(2),
        "rest": [None, "text", 7, words, times],
    }
    with jax.transfer_guard("disallow"):
        sent = send_tree(place(rows(), 4), batch)
    assert all(x is y for x, y in zip(sent.pop("rest"), batch.pop("rest"), strict=True))
    for found, given in zip(jax.tree.leaves(sent), jax.tree.leaves(batch), strict=True):
        assert found.sharding.spec == (P("data") if given.ndim else P())
        np.testing.assert_array_equal(found, given, strict=True)


def test_a_leaf_that_cannot_be_split_is_named():
    several_devices()
    with pytest.raises(ValueError, match=r"leaf \['edges'\] from collate has shape \(6, 2\).*4 eq"):
        send_tree(place(rows(), 4), {"edges": np.zeros((6, 2), np.int32)})


@pytest.fixture
def not_a_cpu(monkeypatch):
    """Blocks for the default device then go the way that they go to an accelerator."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@pytest.fixture
def events(monkeypatch):
    """Notes the first record of each block that is sent, and "run" for each dispatch."""
    events, device_put, jit = [], jax.device_put, jax.jit

    def noting_put(arrays, *args, **options):
        if isinstance(arrays, list) and arrays and np.ndim(arrays[0]) > 1:
            events.append(int(arrays[0].flat[0]))
        return device_put(arrays, *args, **options)

    def noting_jit(fn, **options):
        program = jit(fn, **options)
        if options.get("donate_argnames") != "carry":
            return program
        return lambda *args: events.append("run") or program(*args)

    monkeypatch.setattr(jax, "device_put", noting_put)
    monkeypatch.setattr(jax, "jit", noting_jit)
    return events


LOOPS = {
    "scan": lambda x: x.scan(lambda c, batch, mask: (c, None), None, x.init_state()),
    "map": lambda x: x.map(lambda batch: batch),
    "reduce": lambda x: x.reduce(lambda c, batch, mask: c + batch.sum(), 0),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_the_next_block_is_sent_before_this_one_is_dispatched(events, not_a_cpu, sharding, loop):
    with jax.transfer_guard_host_to_device("disallow"):
        LOOPS[loop](hl.Loader(np.arange(28), 4, cache_size=2, sharding=sharding))
    assert events == [0, 8, "run", 16, "run", 24, "run", "run"]


def test_a_loop_reads_nothing_past_its_end():
    source = Numbers(100)
    loader = hl.Loader(source, 2, cache_size=2, num_threads=0)
    loader.scan(lambda c, batch, mask: (c, None), None, loader.init_state(), steps=5)
    assert max(source.reads) == 9


@pytest.mark.parametrize("bad", [1, 3, 4, 7, 8, 19])
def test_the_steps_before_a_bad_record_run_though_its_block_is_read_ahead(bad):
    loader, seen = hl.Loader(Numbers(20, failing(bad)), 2, cache_size=2), []

    def step(carry, batch, mask):
        return carry, jax.debug.callback(lambda x: seen.append(int(x)), batch[0])

    with pytest.raises(hl.RecordError):
        loader.scan(step, None, loader.init_state())
    assert sorted(seen) == list(range(0, bad - 1, 2))


def test_no_more_than_three_blocks_are_on_the_device(not_a_cpu, monkeypatch):
    counts, device_put = [], jax.device_put

    def counting_put(*args, **options):
        result = device_put(*args, **options)
        counts.append(sum(x.shape == (3, 2, 1031) for x in jax.live_arrays()))
        return result

    def slow_step(carry, batch, mask):
        return jax.lax.fori_loop(0, 100, lambda _, x: jnp.sin(x + batch), carry), None

    loader = hl.Loader(np.ones((120, 1031), np.float32), 2, cache_size=3)
    carry, state = jnp.zeros((2, 1031)), loader.init_state()
    before = sum(x.shape == (3, 2, 1031) for x in jax.live_arrays())
    monkeypatch.setattr(jax, "device_put", counting_put)
    loader.scan(slow_step, carry, state)
    assert 2 <= max(counts) - before <= 3
