"""One test for each reliance on what Grain and Python do not promise."""

import concurrent.futures
import contextlib
import functools
import gc
import multiprocessing
import os
import threading
import time
from multiprocessing.shared_memory import SharedMemory

import grain
import numpy as np
import psutil
import pytest

from hybrid_loader._core import internals
from tests.helpers import eventually, run_script


def test_grain_marks_an_endless_dataset_by_its_length():
    endless = grain.MapDataset.range(10).repeat()
    cases = endless, endless.batch(8192), endless[:25], grain.MapDataset.range(2**41)
    assert [internals.is_endless(dataset) for dataset in cases] == [True, True, False, False]


def test_grains_filter_is_known_by_its_class():
    numbers = grain.MapDataset.range(10)
    assert internals.has_filter(numbers.filter(bool).map(abs))
    assert not internals.has_filter(numbers.map(abs))


def test_grain_wraps_a_subclass_iter_and_keeps_the_original():
    class Yields(grain.IterDataset):
        def __iter__(self):
            yield 7

    assert list(internals.generator_of(Yields())(Yields())) == [7]
    assert internals.generator_of(grain.MapDataset.range(1).to_iter_dataset()) is None


def report(number, received):
    if number:
        eventually(received.exists)
        os._exit(0)
    return os.getpid(), os.environ.get("BOOTED"), np.arange(1000)


@pytest.mark.slow
@pytest.mark.spawns
def test_a_worker_is_ours_to_start_to_read_from_and_to_clean_up(tmp_path):
    (tmp_path / "boot.py").write_text("import os; os.environ['BOOTED'] = 'yes'")
    reports = grain.MapDataset.range(2).map(functools.partial(report, received=tmp_path / "got"))
    dataset = reports.to_iter_dataset(grain.ReadOptions(0, 0))
    prepare = multiprocessing.spawn.get_preparation_data
    elements, process = internals.start_worker(dataset, str(tmp_path / "boot.py"))
    assert multiprocessing.spawn.get_preparation_data is prepare

    pid, booted, array = next(elements)
    (tmp_path / "got").touch()
    assert (pid, booted) == (process.pid, "yes")
    assert isinstance(array, grain.multiprocessing.SharedMemoryArray)
    array.shm.unlink()
    with pytest.raises(FileNotFoundError):
        SharedMemory(array.metadata.name)
    assert array.sum() == 499_500

    with pytest.raises(EOFError):  # Though it exits with 0.
        next(elements)
    process.join()
    gc.disable()
    try:
        before = psutil.Process().num_fds()
        internals.release_worker(elements)
        assert psutil.Process().num_fds() <= before - 5
    finally:
        gc.enable()
    elements.close()


def test_a_grain_that_lacks_what_workers_rely_on_is_named_before_a_process_starts():
    class WithoutWorkers(grain.IterDataset):
        def __iter__(self):
            raise AssertionError

        def mp_prefetch(self, options):
            return self

    with pytest.raises(RuntimeError, match=r"Grain's _datasets, which grain 0\..* num_threads"):
        internals.start_worker(WithoutWorkers(), os.devnull)


def test_a_segment_holds_the_pieces_that_were_written():
    pieces = [b"head", b"", os.urandom(2**20), b"tail"]
    whole = b"".join(pieces)
    with contextlib.closing(SharedMemory(create=True, size=len(whole))) as memory:
        memory.unlink()
        internals.write_segment(memory, list(map(memoryview, pieces)))
        assert bytes(memory.buf[: len(whole)]) == whole


@pytest.mark.slow
def test_the_finalizer_runs_before_grains_and_a_fork_disowns_the_workers(tmp_path):
    out, _ = run_script(
        tmp_path,
        """
        import multiprocessing, grain
        from hybrid_loader._core import internals

        dataset = grain.MapDataset.range(2).to_iter_dataset()
        elements, process = internals.start_worker(dataset, os.devnull)
        elements.close = lambda: print("grain")
        internals.finalizer(elements, lambda: print("ours", process.is_alive()))
        if not os.fork():
            print(multiprocessing.active_children())
            sys.exit()
        os.wait()
        """,
    )
    assert [x for x in out.splitlines() if x != "grain"] == ["[]", "ours True"]
    assert out.splitlines()[-1] == "grain"


def test_the_main_thread_empties_the_marker_once_it_runs_python():
    marker, seen = {True}, []
    done = threading.Lock()
    done.acquire()

    def look():
        time.sleep(0.2)
        internals.clear_in_main_thread(marker)
        time.sleep(0.1)
        seen.append(set(marker))
        done.release()

    threading.Thread(target=look).start()
    done.acquire()
    eventually(lambda: not marker)
    assert seen == [{True}]


def test_the_size_of_pythons_own_pools_is_known():
    for kind in concurrent.futures.ThreadPoolExecutor, concurrent.futures.ProcessPoolExecutor:
        with kind(3) as pool:
            assert internals.executor_size(pool) == 3
    assert internals.executor_size(concurrent.futures.Executor()) is None
