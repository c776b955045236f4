"""Large batches from memory are gathered on several cores."""

import multiprocessing
import os
import threading

import numpy as np
import pytest

import hybrid_loader as hl
from hybrid_loader._sources import gather
from tests import reference, views

IMAGES = np.random.default_rng(0).integers(0, 256, (90, 224, 224, 3), np.uint8)


@pytest.fixture
def started(monkeypatch):
    """The threads that gathers start, on a machine of four cores."""
    threads, start = [], threading.Thread.start

    def logged(thread):
        if "gather" in thread.name:
            threads.append(thread)
        start(thread)

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3}, raising=False)
    monkeypatch.setattr(threading.Thread, "start", logged)
    return threads


@pytest.mark.parametrize("images", [IMAGES, IMAGES.transpose(0, 3, 1, 2)], ids=["plain", "strided"])
def test_a_large_batch_is_right_and_its_threads_end_with_the_read(images, started):
    with hl.Loader(images, 85, shuffle=True, num_threads=0) as loader:
        views.assert_same(views.iterator(loader, 1), reference.batches(images, 85, 1, shuffle=True))
        assert started and not any(thread.is_alive() for thread in started)


def test_there_are_no_more_threads_than_cores_and_none_for_small_reads_or_in_a_worker(
    started, monkeypatch
):
    indices = np.arange(256) % 90
    gather.gather(IMAGES, indices[:32])
    assert not started
    np.testing.assert_array_equal(gather.gather(IMAGES, indices), IMAGES[indices])
    assert len(started) == 3
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    gather.gather(IMAGES, indices)
    assert len(started) == 3


@pytest.mark.slow
def test_a_real_worker_counts_one_core():
    transforms = [lambda _: gather.available_cores()]
    with hl.Loader(range(2), 2, transforms=transforms, num_workers=1) as loader:
        assert next(iter(loader)).tolist() == [1, 1]
