import threading
import time
import tracemalloc

import jax
import numpy as np
import pytest

import hybrid_loader as hl
from tests import views
from tests.helpers import Numbers, eventually


def test_the_next_blocks_are_read_unasked_and_no_more(view):
    source = Numbers(10_000)
    loader = hl.Loader(source, 4, cache_size=5)
    view(loader, 1)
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


def test_stats_say_when_input_is_the_bottleneck_and_what_to_raise():
    waiting = hl.Loader(Numbers(100, lambda _: time.sleep(0.005)), 4, cache_size=1)
    list(waiting)
    stats = waiting.stats()
    assert stats.records_read >= 100 and stats.read_seconds >= 0.5 and stats.wait_seconds > 0
    assert "input is the bottleneck: reads mostly wait, so raise num_threads" in str(stats)
    assert "input is not the bottleneck" in str(hl.Loader(Numbers(100), 4).stats())


def test_stats_do_not_clear_a_slow_source_after_one_block():
    loader = hl.Loader(Numbers(100, lambda _: time.sleep(0.005)), 4)
    list(loader)
    assert "one block cannot show" in str(loader.stats())
    assert "raise num_threads" in str(loader.stats())


def test_columns_that_are_read_by_record_get_the_advice_for_records():
    columns = {"x": np.arange(100)}
    assert "smaller dtype" in hl.Loader(columns, 4).stats().advice
    by_record = hl.Loader(columns | {"ids": [[1], [1, 2]] * 50}, 1)
    assert by_record.stats().advice.startswith("reads")
