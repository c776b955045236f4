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
from hybrid_loader._device.transfer import Transfer

SHAPE = 4, 2**15


def rows():
    return NamedSharding(jax.sharding.Mesh(jax.devices(), "data"), P("data"))


@pytest.fixture(params=["default", "device", "mesh"])
def sharding(request):
    device = jax.sharding.SingleDeviceSharding(jax.devices()[1])
    return {"default": None, "device": device, "mesh": rows()}[request.param]


@pytest.mark.parametrize("writeable", [True, False])
@pytest.mark.parametrize("start", [0, 1], ids=["aligned", "unaligned"])
def test_a_batch_that_is_kept_survives_the_reuse_of_host_memory(sharding, start, writeable):
    transfer, buffers, kept = Transfer(place(sharding, 4)), Buffers(), []
    for number in range(12):
        array = buffers.empty((SHAPE[0] * SHAPE[1] + 1,), np.dtype(np.int32))
        array[:] = number
        array = array[start:][: SHAPE[0] * SHAPE[1]].reshape(SHAPE)
        array.flags.writeable = writeable
        kept.append(transfer.send([array])[0] if number % 2 else transfer.send_tree(array))
        if number == 8:
            transfer.close()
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


class SlowCopy:
    """Stands for the result of a copy to an accelerator, since a CPU's is done at once."""

    ready = False

    def is_ready(self):
        return self.ready

    def is_deleted(self):
        return False


@pytest.mark.parametrize("end", ["ready", "close"])
def test_an_array_is_held_until_its_copy_is_done_and_no_longer(monkeypatch, end):
    monkeypatch.setattr(jax, "device_put", lambda arrays, _: [SlowCopy() for _ in arrays])
    transfer, array = Transfer(place(None, 4)), np.zeros(SHAPE)
    (result,), source = transfer.send([array]), weakref.ref(array)
    del array
    transfer.send([np.zeros(4)])
    assert source() is not None
    if end == "close":
        transfer.close()
    else:
        result.ready = True
        transfer.send([np.zeros(4)])
    assert source() is None


def test_a_batch_that_is_dropped_or_donated_frees_both_memories(sharding):
    transfer, arrays = Transfer(place(sharding, 4)), [np.ones(SHAPE, np.float32) for _ in range(2)]
    dropped, donated = transfer.send(arrays)
    references = [weakref.ref(x) for x in (*arrays, dropped)]
    assert jax.jit(jnp.negative, donate_argnums=0)(donated).max() == -1
    del arrays, dropped
    transfer.release()
    del donated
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
        sent = Transfer(place(rows(), 4)).send_tree(batch)
    assert all(x is y for x, y in zip(sent.pop("rest"), batch.pop("rest"), strict=True))
    for found, given in zip(jax.tree.leaves(sent), jax.tree.leaves(batch), strict=True):
        assert found.sharding.spec == (P("data") if given.ndim else P())
        np.testing.assert_array_equal(found, given, strict=True)


def test_a_leaf_that_cannot_be_split_is_named():
    with pytest.raises(ValueError, match=r"leaf \['edges'\] from collate has shape \(6, 2\).*4 eq"):
        Transfer(place(rows(), 4)).send_tree({"edges": np.zeros((6, 2), np.int32)})
