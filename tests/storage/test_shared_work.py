"""Threads and processes that want the same files in one folder."""

import collections
import contextlib
import os
import random
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from hybrid_loader._storage import claims
from hybrid_loader._storage.folders import LocalFolder, folder_at
from hybrid_loader._storage.shared_work import share_work
from tests.forked_hosts import Log, forked, kill, run_in_script, succeeds
from tests.helpers import eventually
from tests.s3_server import requests_to_s3

UNITS = [f"{n:03}.part" for n in range(12)]


@pytest.fixture(autouse=True)
def _no_one_is_taken_for_dead(monkeypatch):
    monkeypatch.setattr(claims, "PATIENCE", 600)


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
    assert log == UNITS[:3] + UNITS[4:] and counts == list(range(1, 13))
    assert sorted(os.listdir(tmp_path)) == UNITS


def test_one_by_one_leaves_the_next_unit_to_others_until_it_starts(tmp_path):
    folder, held = folder_at(tmp_path, what="test"), []

    def work(unit):
        held.append(sum(".beat" not in name for name in (folder / claims.CLAIMS).names()))
        folder.write(unit, b"", durable=False)

    share_work(folder, UNITS, work, in_flight=2, one_by_one=True)
    assert held == [1] * 12


def test_callers_at_once_do_each_unit_once_and_all_wait_for_the_end(place):
    folder, log = folder_at(*place, what="test"), []

    def call(_):
        share_work(folder, UNITS, writer(folder, log))
        return [folder.read(unit) for unit in log[-3:]], len(log)

    with ThreadPoolExecutor(4) as pool:
        assert all(all(last) and count == 12 for last, count in pool.map(call, range(4)))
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


@pytest.mark.parametrize("callers", [1, 3])
def test_the_names_that_are_listed_grow_in_proportion_to_the_units(tmp_path, monkeypatch, callers):
    listed, list_names = [], LocalFolder.names
    monkeypatch.setattr(LocalFolder, "names", lambda x: listed.extend(y := list_names(x)) or y)
    folder, log, units = folder_at(tmp_path, what="test"), [], [f"{n}.x" for n in range(600)]
    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(lambda _: share_work(folder, units, writer(folder, log)), range(callers)))
    assert sorted(log) == sorted(units)
    # A listing of all results for each unit would give 180,000 names.
    assert sum(name.endswith(".x") for name in listed) <= (callers - 1) * 42 * 600


def test_requests_to_s3_are_a_few_for_each_unit_and_one_once_all_are_done(bucket, monkeypatch):
    monkeypatch.setattr(claims, "HEARTBEAT", 600)
    folder = folder_at(f"{bucket.url}/work-counted", bucket.options, what="test")
    with requests_to_s3() as requests:
        share_work(folder, UNITS, writer(folder, []))
        assert len(UNITS) < len(requests) <= 6 * len(UNITS) + 2
        requests.clear()
        share_work(folder, UNITS, pytest.fail)
        assert len(requests) == 1


def test_a_claim_lasts_as_long_as_its_heartbeat_by_the_watchers_own_clock(tmp_path, monkeypatch):
    folder, clock = folder_at(tmp_path, what="test"), types.SimpleNamespace(now=0)
    monkeypatch.setattr(claims, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(claims, "HEARTBEAT", 0.01)
    files = folder / claims.CLAIMS
    with contextlib.closing(claims.Claims(folder)) as watcher:
        with contextlib.closing(claims.Claims(folder)) as holder:
            assert holder.take(["a"]) == ["a"]
            (claim,) = [name for name in files.names() if "beat" not in name]
            owner = claim.partition(".")[0]

            def beats():
                return [int(x.partition("beat")[2]) for x in files.names() if f"{owner}.beat" in x]

            for clock.now in range(0, 3000, 1000):
                watcher.look()
                assert watcher.is_taken("a")
                eventually(beats)
                last = max(beats(), default=0)
                eventually(lambda last=last: min(beats(), default=0) > last + 1)
        files.write(claim, b"")  # As if its process had been stopped.
        for step, is_taken in (0, True), (claims.PATIENCE, True), (1, False):
            clock.now += step
            watcher.look()
            assert watcher.is_taken("a") == is_taken
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_processes_that_are_killed_cost_only_their_unfinished_units(tmp_path, bucket):
    places = [(str(tmp_path / "work"), None), (f"{bucket.url}/work-killed", bucket.options)]
    run_in_script(kill_some, places, str(tmp_path / "log"))


def kill_some(places, log_path):
    import s3fs  # noqa: F401  Once, and not in each process.

    claims.PATIENCE = 600
    for path, options in places:
        kill_one(f"{path}/near", options, Log(log_path), host=None)
        kill_one(f"{path}/far", options, Log(log_path), host="elsewhere")
    kill_all(places[0][0] + "/all", Log(log_path))


def content(unit):
    return unit.encode() * 2**13


def call(path, options, log, units, hang_at=None, patience=600):
    claims.PATIENCE = patience
    folder = folder_at(path, options, what="test")

    def work(unit):
        (log.add_and_hang if unit == hang_at else log.add)(unit)
        folder.write(unit, content(unit))

    share_work(folder, units, work)
    assert all(folder.read(unit) == content(unit) for unit in units)


def kill_one(path, options, log, host):
    """On its own host nobody waits for the dead one. Elsewhere, one waits for its heartbeat."""
    units = UNITS[:6]
    with forked(call, path, options, log, units, units[2], host=host) as victim:
        log.wait_for(3)
        if host:
            kill(victim)
        with forked(call, path, options, log, units, None, 0.5 if host else 600) as survivor:
            log.wait_for(6)
            kill(victim)
            assert succeeds(survivor)
    assert log.counts() == collections.Counter([*units, units[2]])


def kill_all(path, log):
    """Three processes at once, killed at random moments until the work is done."""
    units, moments = [f"{n}.part" for n in range(80)], random.Random(0)
    folder, done = folder_at(path, what="test"), set()
    for _ in range(8):
        begun = len(log.names())
        with contextlib.ExitStack() as stack:
            for _ in range(3):
                stack.enter_context(forked(call, path, None, log, units))
            log.wait_for(begun + (len(done) < len(units)))
            time.sleep(moments.uniform(0, 0.01))
        assert not done.intersection(log.names()[begun:])
        done = set(folder.names()) - {claims.CLAIMS}
        assert all(folder.read(unit) == content(unit) for unit in done)
    call(path, None, log, units)
    assert len(log.names()) <= len(units) + 8 * 3
