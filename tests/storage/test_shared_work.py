"""Threads and processes that want the same files in one folder."""

import collections
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybrid_loader._storage.folders import folder_at
from hybrid_loader._storage.shared_work import share_work
from tests.s3_server import serve_bucket

UNITS = [f"{n:03}.part" for n in range(24)]


@pytest.fixture(scope="module")
def bucket():
    with serve_bucket() as bucket:
        yield bucket


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """A folder's path or URL, and its options."""
    if request.param == "disk":
        return str(tmp_path / "work"), None
    bucket = request.getfixturevalue("bucket")
    return f"{bucket.url}/{tmp_path.name}", bucket.options


def writer(folder, log):
    def work(unit):
        log.append(unit)
        folder.write(unit, unit.encode(), durable=False)

    return work


def test_one_process_does_the_missing_units_in_order(tmp_path):
    folder, log, counts = folder_at(tmp_path, what="test"), [], []
    folder.write(UNITS[3], b"")
    share_work(folder, UNITS, writer(folder, log), progress=counts.append)
    assert log == UNITS[:3] + UNITS[4:] and counts == list(range(1, 25))
    assert sorted(os.listdir(tmp_path)) == UNITS


def test_callers_at_once_do_each_unit_once_and_all_wait_for_the_end(place):
    folder, log = folder_at(*place, what="test"), []

    def call(_):
        share_work(folder, UNITS, writer(folder, log))
        return [folder.read(unit) for unit in log[-3:]], len(log)

    with ThreadPoolExecutor(4) as pool:
        assert all(all(last) and count == 24 for last, count in pool.map(call, range(4)))
    assert sorted(log) == UNITS == folder.names()


def test_an_executor_has_as_many_units_in_flight_as_asked(tmp_path):
    folder, log, futures = folder_at(tmp_path, what="test"), [], []
    together = threading.Barrier(3, timeout=60)

    def submit(unit):
        assert sum(not future.done() for future in futures) < 3
        futures.append(pool.submit(lambda: (together.wait(), writer(folder, log)(unit))))
        return futures[-1]

    with ThreadPoolExecutor(8) as pool:
        share_work(folder, UNITS, submit, in_flight=3)
    assert sorted(log) == UNITS


@pytest.mark.parametrize("submits", [False, True])
def test_an_error_is_raised_and_leaves_no_claim(tmp_path, submits):
    folder, log = folder_at(tmp_path, what="test"), []

    def work(unit):
        if unit == UNITS[5]:
            raise KeyError(unit)
        writer(folder, log)(unit)

    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyError, match="005"):
        share_work(folder, UNITS, (lambda unit: pool.submit(work, unit)) if submits else work)
    assert sorted(os.listdir(tmp_path)) == UNITS[:5]
    share_work(folder, UNITS, writer(folder, log))
    assert collections.Counter(log) == collections.Counter(UNITS)
