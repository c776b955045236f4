import gc
import threading
import time
import tracemalloc
import weakref

import grain
import jax
import numpy as np
import pytest

import hybrid_loader as hl
from tests import views
from tests.helpers import Numbers, eventually


def test_the_next_blocks_are_read_unasked_and_no_more():
    source = Numbers(10_000)
    loader = hl.Loader(source, 4, cache_size=5)
    views.scan(loader, 1)
    eventually(lambda: loader.stats().records_read == 60)
    time.sleep(0.1)
    assert source.reads[1:] == list(range(60))


def test_with_no_threads_the_caller_reads_and_nothing_is_read_ahead():
    threads = set()
    source = Numbers(100, lambda _: threads.add(threading.current_thread()))
    next(iter(hl.Loader(source, 4, cache_size=2, num_threads=0)))
    assert (threads, source.reads[1:]) == ({threading.current_thread()}, list(range(4)))


def test_one_thread_never_overlaps_two_reads():
    lock = threading.Lock()

    def hook(_):
        assert lock.acquire(blocking=False)
        time.sleep(0.0002)
        lock.release()

    loader = hl.Loader(Numbers(1000, hook), 4, cache_size=2)
    chains = [loader.iterate(loader.init_state(step=50 * i), steps=20) for i in range(4)]
    assert len(list(zip(*chains, strict=True))) == 20


def test_many_threads_read_one_batch_at_once():
    barrier, source = threading.Barrier(8, timeout=30), Numbers(8)
    with hl.Loader(source, 8, num_threads=8) as loader:
        source.hook = lambda _: barrier.wait()
        assert next(iter(loader)).tolist() == list(range(8))
    barrier.abort()


def test_epochs_that_end_inside_a_block_read_nothing_twice():
    source = Numbers(28)
    loader = hl.Loader(source, 4, cache_size=3, num_threads=0)
    assert sum(len(list(loader)) for _ in range(3)) == 21
    assert source.reads[1:] == 3 * list(range(28))


@pytest.mark.parametrize("count", [3, 12])
def test_states_used_in_turn_do_not_thrash(count):
    source = Numbers(10**6)
    loader = hl.Loader(source, 2, cache_size=1)
    states = [loader.init_state(step=1000 * number) for number in range(count)]
    for _ in range(30):
        states = [loader.next(state)[2] for state in states]
    wanted = {2 * (1000 * number + step) for number in range(count) for step in range(32)}
    eventually(lambda: wanted <= set(source.reads))
    assert len(source.reads) <= 2 * count * (32 + 4) + 1


def test_64_chains_are_all_read_ahead_and_nothing_twice():
    source = Numbers(10**9)
    loader = hl.Loader(source, 2, shuffle=True, cache_size=2)
    keys = jax.random.split(jax.random.key(0), 64)
    jax.vmap(lambda key: loader.scan(views.emit, None, loader.init_state(key), steps=10))(keys)
    eventually(lambda: loader.stats().records_read >= 64 * 2 * 12)
    time.sleep(0.1)
    assert len(source.reads) == len(set(source.reads)) == 1 + 64 * 2 * 12


def test_memory_stays_within_a_few_blocks_through_steps_and_seeks():
    block = 2**20
    loader = hl.Loader(np.broadcast_to(np.uint8(1), (10**6, block // 8)), 4, cache_size=2)
    saved, batches = loader.iterate().get_state(), loader.iterate()
    tracemalloc.start()
    for _ in range(200):
        next(batches)
    forward = tracemalloc.get_traced_memory()[1]
    for step in range(1000, 100_000, 1000):
        batches.set_state(saved | {"step": step})
        next(batches)
    seeking = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert forward < 7 * block
    assert seeking < 18 * block


class Gate:
    """A hook that holds the read of one record until it is opened."""

    def __init__(self, index):
        self.index, self.reached, self.opened = index, threading.Event(), threading.Event()

    def __call__(self, index):
        if index == self.index:
            self.reached.set()
            assert self.opened.wait(60)


@pytest.mark.parametrize("kind", ["records", "transform", "stream"])
def test_a_batch_goes_out_as_soon_as_its_own_records_are_read(kind):
    gate = Gate(12)
    source, options = Numbers(1000, gate), {}
    if kind == "transform":
        source, options = np.arange(1000), {"transforms": [lambda i: gate(i) or i]}
    elif kind == "stream":
        source = grain.MapDataset.source(source).to_iter_dataset(grain.ReadOptions(0, 0))
    with hl.Loader(source, 4, timeout=30, **options) as loader:
        batches = iter(loader)
        assert np.concatenate([next(batches) for _ in range(3)]).tolist() == list(range(12))
        gate.opened.set()


def seek(loader, batches):
    batches.set_state(batches.get_state() | {"step": 10**5})


@pytest.mark.parametrize(
    "leave",
    [lambda loader, _: loader.close(), lambda _, batches: batches.close(), seek],
    ids=["close", "iterator's close", "set_state"],
)
def test_reading_stops_at_the_next_record_once_nobody_wants_it(leave):
    gate = Gate(6)
    source = Numbers(10**6, gate)
    loader = hl.Loader(source, 4)
    next(batches := loader.iterate())
    assert gate.reached.wait(30)
    leave(loader, batches)
    gate.opened.set()
    time.sleep(0.1)
    assert source.reads[1:] == list(range(7))


def test_read_ahead_stops_when_the_only_reader_turns_up_elsewhere():
    source = Numbers(10**6, lambda index: index < 10**5 and time.sleep(0.004))
    loader = hl.Loader(source, 4)
    elsewhere = loader.iterate(loader.init_state(step=10**5))
    next(loader.iterate())
    next(elsewhere)
    old = sum(index < 10**5 for index in source.reads)
    eventually(lambda: source.reads[-1] == 4 * 10**5 + 3 * 1024 - 1)
    time.sleep(0.1)
    loader.close()
    assert sum(index < 10**5 for index in source.reads) == old < 1024


def test_a_seek_within_what_was_planned_reads_nothing_before_its_step():
    source = Numbers(1000, lambda _: time.sleep(0.002))
    batches = hl.Loader(source, 4, num_threads=0).iterate()
    next(batches)
    batches.set_state(batches.get_state() | {"step": 200})
    assert next(batches)[0].tolist() == source.reads[5:] == [800, 801, 802, 803]


@pytest.mark.parametrize("small", [0, 4000], ids=["from the start", "after small ones"])
def test_reads_of_bytes_are_sized_by_their_real_length(small):
    class Blobs(Numbers):
        def __getitem__(self, index):
            return bytes(1 if super().__getitem__(index) < small else 2**23)

    source = Blobs(10**6)
    with hl.Loader(source, 2) as loader:
        batches = loader.iterate(steps=small // 2 + 3)
        assert [len(batch[1]) for batch, _ in batches][-3:] == [2**23] * 3
        time.sleep(0.2)
    assert sum(index >= small for index in source.reads) < 30


def test_short_loops_from_the_start_leave_nothing_behind():
    loader = hl.Loader(Numbers(10**6, None), 4, transforms=[np.zeros(1000).__add__], num_threads=0)
    tracemalloc.start()
    for _ in range(30):
        assert len(list(loader.iterate(steps=3))) == 3
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * 2**22


def test_an_interrupt_while_a_thread_starts_never_leaves_two_reading(monkeypatch):
    start, threads = threading.Thread.start, set()

    def interrupted(thread):
        start(thread)
        raise KeyboardInterrupt

    source = Numbers(64, lambda _: time.sleep(0.002) or threads.add(threading.current_thread()))
    loader = hl.Loader(source, 4, cache_size=2)
    threads.clear()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", interrupted)
        next(loader.iterate())
    assert np.concatenate(list(loader)).tolist() == list(range(64)) and len(threads) == 1


@pytest.mark.parametrize("by_scan", [False, True])
def test_no_more_than_the_next_epoch_is_read_ahead(by_scan):
    data = np.zeros(1000, np.int32)
    loader, state = hl.Loader(data, 10, shuffle=True), None
    totals = []
    for _ in range(3):
        if by_scan:
            _, (batches, _), state = loader.scan(views.emit, None, state or loader.init_state())
        totals.append(np.sum(batches if by_scan else list(loader)))
        data[:] = 1
    assert (totals[0], totals[2]) == (0, 1000)


class Columns(hl.Source):
    def __init__(self, bad=None):
        self.sizes, self.bad = [], bad

    def __len__(self):
        return 400

    def read(self, indices):
        self.sizes.append(len(indices))
        indices += 1000
        if self.bad in indices:
            raise ValueError("bad record")
        return indices - 1000


@pytest.mark.parametrize(("timeout", "is_one_batch"), [(None, False), (60, True)])
def test_columns_are_read_in_bulk_unless_a_batch_has_a_timeout(timeout, is_one_batch):
    assert len(list(hl.Loader(source := Columns(), 4, timeout=timeout))) == 100
    assert (max(source.sizes) == 4) == is_one_batch


@pytest.mark.filterwarnings("ignore:on_error")
def test_a_read_may_change_its_indices_and_then_raise():
    found = np.concatenate(list(hl.Loader(Columns(bad=1005), 4, on_error="skip")))
    assert found.tolist() == [x for x in range(400) if x != 5]


def test_a_read_that_the_caller_has_begun_does_not_keep_the_source():
    loader = hl.Loader(source := Numbers(1000), 4, num_threads=0)
    assert len(list(loader.iterate(steps=2))) == 2
    reference = weakref.ref(source)
    gc.disable()
    try:
        del source, loader
        assert reference() is None
    finally:
        gc.enable()
