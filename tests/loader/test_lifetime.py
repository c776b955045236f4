"""Nothing hangs, and nothing is left behind."""

import gc
import itertools
import secrets
import signal
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest

import hybrid_loader as hl
from hybrid_loader._engine.workers import messages
from tests import helpers, views
from tests.forks import run_forked
from tests.helpers import Numbers, eventually, finish, run_script, start_python, write_script

pytestmark = pytest.mark.slow


def test_nothing_remains_of_a_loader_that_is_closed_or_dropped(tmp_path):
    run_script(
        tmp_path,
        f"""
        import gc, threading, psutil
        from tests import views
        from tests.helpers import eventually, write_array_record

        path = write_array_record("{tmp_path}/a", [bytes(9000)] * 100)
        source, me = hl.array_records(path), psutil.Process()

        gc.freeze()  # So that each collection below is quick.

        def usage():
            gc.collect()
            threads = {{t for t in threading.enumerate() if not t.name.startswith("Dummy")}}
            maps = [m.path for m in me.memory_maps() if "psm_" in m.path]
            return len(threads), me.num_fds(), len(me.children()), maps

        def use(workers):
            parse = lambda record: np.frombuffer(record, np.uint8)
            loader = hl.Loader(source, 4, transforms=[parse], num_workers=workers, cache_size=2)
            for _ in loader:
                break
            for view in views.ALL:
                view(loader, 3)
            keys = jax.random.split(jax.random.key(0))
            jax.vmap(lambda key: loader.next(loader.init_state(key)))(keys)
            loader.reduce(lambda total, batch, mask: total + batch.sum(), np.uint32(0))
            return loader

        use(1).close()  # Python and Grain start helpers that serve the whole process.
        time.sleep(1.5)
        before = usage()
        for workers in 0, 2:
            loader = use(workers)
            assert usage() != before
            loader.close()
            eventually(lambda: usage() == before)
            loader = use(workers // 2)
            del loader
            eventually(lambda: usage() == before)
        """,
    )


def test_reading_threads_end_after_a_loop_is_left_early():
    others, loader = helpers.reader_threads(), hl.Loader(Numbers(10**6), 4, num_threads=4)
    next(iter(loader))
    assert helpers.reader_threads() - others
    eventually(lambda: not helpers.reader_threads() - others)
    assert next(loader.iterate(loader.init_state(step=10**5)))[0][0] == 4 * 10**5


def test_a_compiled_function_keeps_its_loader_working(workers):
    loader = hl.Loader(np.arange(100), 4, cache_size=1, num_workers=workers)
    state = loader.init_state(step=5)
    compiled = jax.jit(loader.next).lower(state).compile()
    del loader
    gc.collect()
    assert compiled(state)[0].tolist() == [20, 21, 22, 23]


def test_use_after_close_is_a_clear_error():
    loader = hl.Loader(np.arange(100), 4)
    batches, state, take = loader.iterate(), loader.init_state(), jax.jit(loader.next)
    next(batches), take(state)
    loader.close()
    loader.close()
    for call in (
        lambda: next(batches),
        lambda: iter(loader),
        lambda: loader.next(state),
        lambda: loader.map(abs),
        lambda: jax.block_until_ready(take(state)),
    ):
        with pytest.raises(Exception, match="the loader is closed"):
            call()


def stuck_until(path, index):
    def hook(i):
        while i == index and not path.exists():
            time.sleep(0.01)

    return hook


SOME_WAITS = pytest.mark.parametrize(
    ("view", "workers"), [(views.iterator, 0), (views.jit, 0), (views.scan, 0), (views.scan, 1)]
)


@SOME_WAITS
def test_a_stuck_read_times_out_and_can_be_asked_for_again(view, workers, tmp_path):
    source = Numbers(40, stuck_until(tmp_path / "go", 9))
    with hl.Loader(source, 4, cache_size=1, timeout=1.5, num_workers=workers) as loader:
        assert view(loader, 2)[0].ravel().tolist() == list(range(8))
        with pytest.raises(Exception, match=r"within timeout=1\.5 s") as raised:
            view(loader, 3)
        assert raised.type is TimeoutError or view is views.jit
        (tmp_path / "go").touch()
        assert view(loader, 4)[0].ravel().tolist() == list(range(16))


def test_the_constructor_times_out_too(tmp_path):
    with pytest.raises(TimeoutError, match="the first record"):
        hl.Loader(Numbers(40, stuck_until(tmp_path / "go", 0)), 4, timeout=0.1)
    (tmp_path / "go").touch()


@SOME_WAITS
def test_close_ends_a_wait_for_a_stuck_read(view, workers, tmp_path):
    loader = hl.Loader(
        Numbers(40, stuck_until(tmp_path / "go", 9)), 4, cache_size=1, num_workers=workers
    )
    view(loader, 2)
    closer = threading.Timer(1, loader.close)
    closer.start()
    with pytest.raises(Exception, match="the loader is closed"):
        view(loader, 3)
    closer.join()
    (tmp_path / "go").touch()


def step_with_a_close(batches, line):
    """Closes the iterator at the step's n-th line, as another thread may. False if it has none."""
    lines = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(lines) == line:
            batches.close()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        assert jax.tree.leaves(next(batches))[0].tolist() == [0, 1, 2, 3]
    except ValueError as error:
        assert "the iterator is closed" in str(error)
    finally:
        sys.settrace(previous)
    return next(lines) > line


@pytest.mark.parametrize("make", [iter, hl.Loader.iterate])
def test_a_close_at_any_point_of_a_step_ends_the_iterator(make):
    for line in itertools.count():
        with hl.Loader(np.arange(40), 4, cache_size=4) as loader:
            batches = make(loader)
            if not step_with_a_close(batches, line):
                break
            with pytest.raises(ValueError, match="the iterator is closed"):
                next(batches)
    assert line > 10


STUCK = """
import signal
from tests.helpers import Numbers

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.

def hook(index):
    if index == 40:
        print("stuck", os.getpid(), flush=True)
        {stall}

loader = hl.Loader(Numbers(100, hook), 4, cache_size=1, num_workers={workers})
step = lambda w, batch, mask: (jax.numpy.tanh(w @ w + batch[0]), None)
{run}
"""
SCAN = "jax.jit(lambda s: loader.scan(step, np.eye(300, dtype='f4'), s))(loader.init_state())"


def start_stuck(folder, workers, run, stall="time.sleep(1000)"):
    process = start_python(
        write_script(folder, STUCK.format(workers=workers, run=run, stall=stall))
    )
    word, reader = process.stdout.readline().split()
    assert word == "stuck"
    return process, int(reader)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("run", "workers"),
    [("list(loader)", 1), (f"jax.block_until_ready({SCAN})", 0)],
    ids=["for", "scan"],
)
def test_ctrl_c_ends_a_wait_for_a_stuck_read(tmp_path, workers, run):
    process, reader = start_stuck(tmp_path, workers, run)
    time.sleep(1)
    process.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in finish(process, None, seconds=20)[1]
    assert is_gone(reader)


def test_a_ctrl_c_that_was_handled_does_not_strike_again(tmp_path):
    script = write_script(
        tmp_path,
        """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        loader = hl.Loader(np.arange(100), 4, cache_size=1)
        state = loader.init_state()
        step = lambda w, batch, mask: (jax.numpy.tanh(w @ w + batch[0]), None)
        run = jax.jit(lambda w, state: loader.scan(step, w, state))
        for handler in 10 * [signal.default_int_handler, lambda *_: None]:
            jax.block_until_ready(run(np.eye(300, dtype="f4"), state))
            previous = signal.signal(signal.SIGINT, handler)
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                pass
            signal.signal(signal.SIGINT, previous)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        """,
    )
    assert "ResourceWarning" not in finish(start_python("-X", "dev", script))[1]


@pytest.mark.parametrize("library", ["torch", "array_record"])
def test_exit_is_clean_while_a_read_is_in_native_code(tmp_path, library):
    pytest.importorskip(library)
    setup = {
        "torch": "import torch; x = torch.ones(900, 900); work = lambda: x @ x",
        "array_record": f"x = hl.array_records('{tmp_path}/a'); work = lambda: list(x)",
    }
    helpers.write_array_record(tmp_path / "a", [b"x"] * 500)
    _, err = run_script(
        tmp_path,
        f"""
        from tests.helpers import Numbers
        {setup[library]}
        def hook(index):
            while work() is not None and index > 4:
                pass
        next(iter(hl.Loader(Numbers(10**6, hook), 2, num_threads=2)))
        time.sleep(0.2)
        """,
    )
    assert err == ""


def test_a_killed_worker_leaves_nothing_in_shared_memory(tmp_path):
    _, err = run_script(
        tmp_path,
        """
        import gc, multiprocessing, signal
        from multiprocessing import resource_tracker

        gc.disable()
        names, register = [], resource_tracker.register
        resource_tracker.register = lambda name, kind: (names.append(name), register(name, kind))
        loader = hl.Loader(np.ones((10**4, 10**4), np.uint8), 8, num_workers=1, cache_size=1)
        next(iter(loader))
        os.kill(multiprocessing.active_children()[0].pid, signal.SIGKILL)
        loader.close()
        prefix = next(name for name in names if "psm" in name)[1:].rpartition("_")[0]
        semaphores = {"sem." + name[1:] for name in names if "psm" not in name}
        left = [x for x in os.listdir("/dev/shm") if x in semaphores or x.startswith(prefix)]
        assert semaphores and not left, left
        """,
    )
    assert err == ""


@pytest.mark.skipif(sys.platform != "linux", reason="writes to /dev/shm")
def test_a_segment_that_a_killed_worker_had_not_yet_sized_is_removed():
    prefix = f"psm_hl{secrets.token_hex(5)}_"
    (segment := Path("/dev/shm", f"{prefix}1")).touch()
    messages.remove_segments(prefix, 0)
    assert not segment.exists()


def test_exit_does_not_wait_for_a_stuck_read(tmp_path, workers):
    process, reader = start_stuck(
        tmp_path, workers, "list(loader.iterate(steps=10)); time.sleep(1)"
    )
    assert finish(process, seconds=20)[1] == ""
    assert is_gone(reader)


def test_workers_end_when_the_parent_is_killed_even_if_a_read_holds_the_gil(tmp_path):
    process, worker = start_stuck(tmp_path, 1, "list(loader)", "sum(range(10**15))")
    process.kill()
    eventually(lambda: is_gone(worker), seconds=10)
    finish(process, -signal.SIGKILL)


def test_a_forked_child_is_told_to_make_its_own_loader(tmp_path):
    out, _ = run_forked(
        tmp_path,
        """
        import multiprocessing
        loader = hl.Loader(np.arange(8), 2)

        def child():
            try:
                next(iter(loader))
            except RuntimeError as error:
                print(error)

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        print(len(list(loader)))
        """,
    )
    assert out == "the loader was made before a fork. Make one in each process.\n4\n"


def test_a_fork_may_close_its_copy_and_exit_and_the_parents_loader_stays_whole(tmp_path, workers):
    run_script(
        tmp_path,
        f"""
        from tests.helpers import Numbers
        loader = hl.Loader(Numbers(10**6), 8, num_threads=3, num_workers={workers}, cache_size=2)
        batches = iter(loader)
        for step in range(1000):
            assert next(batches)[0] == 8 * step
            if step % 100 == 0:
                if not (pid := os.fork()):
                    batches.close(), loader.close()
                    (os._exit if step else sys.exit)(0)
                assert os.waitpid(pid, 0)[1] == 0
        """,
    )
