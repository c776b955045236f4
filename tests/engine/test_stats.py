"""`stats()` on sources that really wait and really compute."""

import time

import numpy as np

import hybrid_loader as hl
from tests.helpers import Numbers, eventually


def stats_of(hook, **options):
    with hl.Loader(Numbers(60, hook), 4, **options) as loader:
        list(loader)
        return loader.stats()


def compute(_):
    end = time.thread_time() + 0.005
    while time.thread_time() < end:
        pass


def test_reads_that_wait_call_for_threads():
    stats = stats_of(lambda _: time.sleep(0.005), cache_size=1)
    assert stats.records_read >= 60 and stats.read_seconds >= 0.3 and stats.wait_seconds > 0
    assert "input is the bottleneck: reads mostly wait, so raise num_threads" in str(stats)


def test_reads_that_compute_call_for_workers():
    # On a busy machine the reader may get too small a share of a core to show it.
    eventually(lambda: "raise num_workers" in stats_of(compute).advice, seconds=200)


def test_one_block_does_not_clear_a_slow_source():
    assert "not the bottleneck" not in str(stats_of(lambda _: time.sleep(0.005)))


def test_a_small_dataset_in_memory_is_cleared_though_one_block_holds_many_epochs():
    stats = hl.Stats(records_read=181_926, blocks=1, wait_seconds=0.012, wait_share=1.0)
    assert str(stats) == "waited 0.01 s for batches; input is not the bottleneck"


def test_input_that_is_ready_in_time_is_not_the_bottleneck():
    loader = hl.Loader(np.arange(40), 4, cache_size=2)
    for _ in loader:
        time.sleep(0.05)
    assert "input is not the bottleneck" in str(loader.stats())
