import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import h5py
import jax
import numpy as np
import psutil
import pytest

import hybrid_loader as hl
from tests import helpers, views
from tests.forks import run_forked
from tests.helpers import Numbers, eventually, run_script

pytestmark = pytest.mark.slow


def test_workers_start_once_serve_every_epoch_seek_and_chain_and_draw_their_own_numbers(
    tmp_path, monkeypatch
):
    module = "import os, numpy as np\nnp.random.seed(0)\n"  # Each worker imports it anew.
    module += "def draw(_): return os.getpid(), np.random.randint(2**31, size=3)"
    (tmp_path / "seeded.py").write_text(module)
    monkeypatch.syspath_prepend(tmp_path)
    import seeded

    seen, drawn = set(), []

    def both_have_read():
        for pids, numbers in loader:
            seen.update(pids)
            drawn.extend(map(tuple, numbers))
        return len(seen) >= 2

    with hl.Loader(range(64), 4, transforms=[seeded.draw], num_workers=2, cache_size=1) as loader:
        eventually(both_have_read, seconds=200)
        keys = jax.random.split(jax.random.key(0), 3)
        chains = jax.vmap(lambda key: loader.next(loader.init_state(key, step=10**6))[0])(keys)
        seen.update(np.ravel(chains[0]).tolist())
        both_have_read()
    assert len(set(drawn)) == len(drawn)
    assert len(seen) == 2 and os.getpid() not in seen
    assert not any(map(psutil.pid_exists, map(int, seen)))


@pytest.mark.spawns
def test_a_worker_stays_off_the_accelerator_and_gives_pytorch_one_thread(monkeypatch):
    torch = pytest.importorskip("torch")

    def settings(_):
        device = jax.numpy.ones(1).devices().pop()
        return str(os.environ.get("JAX_PLATFORMS")), device.platform, torch.get_num_threads()

    monkeypatch.setenv("JAX_PLATFORM_NAME", "gpu")
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    with hl.Loader([0], 1, transforms=[settings], num_workers=1) as loader:
        assert [leaf.item() for leaf in next(iter(loader))] == ["cpu", "cpu", 1]


DEATHS = {
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGSEGV": lambda: ctypes.string_at(0),
    "exited with code 0": lambda: os._exit(0),
}


@pytest.mark.spawns
def test_a_dead_worker_is_an_error_and_asking_again_works(tmp_path):
    deaths, order = DEATHS, tmp_path / "die"

    def hook(index):
        if index == 21 and order.exists():
            deaths[order.read_text()]()

    others = helpers.reader_threads()
    with hl.Loader(Numbers(10**6, hook), 4, cache_size=1, num_workers=1) as loader:
        for how, view in zip(DEATHS, [views.iterator, views.scan, views.iterator], strict=True):
            order.write_text(how)
            with pytest.raises(RuntimeError, match=f"worker process .*{how}"):
                view(loader, 10)
        order.unlink()
        assert views.scan(loader, 10)[0].ravel().tolist() == list(range(40))
    eventually(lambda: not helpers.reader_threads() - others)


def test_a_killed_worker_is_reported_once_and_no_batch_is_lost():
    transforms = [lambda i: (i, os.getpid())]
    with hl.Loader(range(4000), 4, transforms=transforms, num_workers=2, cache_size=1) as loader:
        batches, errors = loader.iterate(steps=5000), []
        taken = [next(batches)[0]]
        os.kill(pid := int(taken[0][1][0]), signal.SIGKILL)
        eventually(lambda: not psutil.pid_exists(pid))
        while len(taken) < 5000:
            try:
                taken.append(next(batches)[0])
            except RuntimeError as error:
                errors.append(str(error))
    assert len(errors) == 1 and "SIGKILL" in errors[0]
    assert np.concatenate([ids for ids, _ in taken]).tolist() == 5 * list(range(4000))


def test_a_worker_sends_whole_batches_past_a_slow_read_and_stops_when_told(tmp_path):
    def hook(index):
        with open(tmp_path / "reads", "a") as file:
            print(index, file=file)
        while index == 41 and not (tmp_path / "go").exists():
            time.sleep(0.01)

    with hl.Loader(Numbers(10**6, hook), 4, num_workers=1, timeout=30) as loader:
        batches = loader.iterate()
        assert [next(batches)[0][0] for _ in range(10)] == list(range(0, 40, 4))
        eventually(lambda: "41" in (tmp_path / "reads").read_text().split())
        batches.set_state(batches.get_state() | {"step": 10**5})
        time.sleep(0.5)
        (tmp_path / "go").touch()
        assert next(batches)[0][0] == 4 * 10**5
    assert max(x for x in map(int, (tmp_path / "reads").read_text().split()) if x < 10**5) == 41


def test_a_users_own_grain_workers_are_left_alone_while_a_loader_starts_its(tmp_path):
    run_script(
        tmp_path,
        """
        import threading, grain
        if __name__ == "__main__":
            numbers = grain.MapDataset.range(50).to_iter_dataset(grain.ReadOptions(0, 0))
            own, taken = iter(numbers.mp_prefetch(grain.MultiprocessingOptions(1))), []
            thread = threading.Thread(target=lambda: taken.extend(own))
            thread.start()
            while thread.is_alive():
                hl.Loader(range(4), 2, num_workers=1).close()
                time.sleep(0.05)
            assert taken == list(range(50))
        """,
    )


def test_a_script_needs_no_guard_and_may_define_anything(tmp_path):
    out, err = run_script(
        tmp_path,
        """
        import collections
        print("top")
        np.random.seed(0)
        Row = collections.namedtuple("Row", "id noise")

        class Oops(Exception):
            pass

        class Data:
            def __len__(self):
                return 4000
            def __getitem__(self, index):
                if index == 3999:
                    raise Oops("mine")
                return Row(index, np.random.bytes(12))

        offset = 5
        shift = lambda row: row._replace(id=row.id + offset)
        rows = []
        try:
            for batch in hl.Loader(Data(), 10, transforms=[shift], num_workers=2, cache_size=2):
                assert type(batch) is Row
                rows += zip(*batch)
        except hl.RecordError as error:
            print(error.index, type(error.__cause__) is Oops)
        print(rows[0][0], len({noise for _, noise in rows}))
        """,
    )
    assert out.splitlines() == ["top", "3999 True", "5 3990"]
    # Grain 0.2.18 logs a line about its profiler in each process that imports it.
    assert [line for line in err.splitlines() if "worker profiling requires" not in line] == []


def test_what_cannot_be_pickled_is_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot be pickled.*num_workers=0"):
        hl.Loader(range(4), 2, transforms=[lambda i: lock and i], num_workers=1)


class Unloadable(Numbers):
    def __setstate__(self, state):
        raise ImportError("not in this process")


def test_what_a_worker_cannot_load_is_reported():
    with pytest.raises(RuntimeError, match=r"(?s)could not load.*not in this process"):
        list(hl.Loader(Unloadable(4), 2, num_workers=1))


class OpensLazily(Numbers):
    file = None

    def __getitem__(self, index):
        self.file = self.file or open(os.devnull)  # noqa: SIM115
        return index


def test_a_dataset_that_opens_its_file_on_first_use_works():
    source = OpensLazily(4)
    with hl.Loader(source, 4, num_workers=1) as loader:
        assert next(iter(loader)).tolist() == [0, 1, 2, 3]
    source.file.close()


def test_h5py_files_keep_their_options_and_may_be_open_for_writing(tmp_path):
    def look(record):
        with h5py.File(tmp_path / "read.h5") as again:  # It shares the worker's open file.
            return record | {"cache": again.id.get_access_plist().get_cache()[2]}

    with h5py.File(tmp_path / "read.h5", "w") as file:
        file["x"] = np.arange(4)
    with (
        h5py.File(tmp_path / "read.h5", rdcc_nbytes=12345) as read,
        h5py.File(tmp_path / "written.h5", "w") as written,
    ):
        written["y"] = np.arange(4, 8)
        source = {"x": read["x"], "y": written["y"]}
        with hl.Loader(source, 4, transforms=[look], num_workers=1) as loader:
            found = jax.tree.map(np.ndarray.tolist, next(iter(loader)))
    assert found == {"x": [0, 1, 2, 3], "y": [4, 5, 6, 7], "cache": [12345] * 4}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_share_one_copy_of_a_large_array():
    def anonymous_bytes(size):
        data = np.ones((size, 2**20), np.uint8)
        transform = hl.BatchMap(lambda rows: np.full(len(rows), os.getpid() * rows.min().item()))
        with hl.Loader(data, 2, transforms=[transform], num_workers=1) as loader:
            (pid,) = set(np.concatenate(list(loader)))
            return sum(area.anonymous for area in psutil.Process(pid).memory_maps())

    assert anonymous_bytes(256) - anonymous_bytes(8) < 2**26


def test_thousands_of_kept_batches_hold_no_descriptors_and_outlive_close():
    data = np.arange(3000 * 600, dtype=np.int32).reshape(3000, 600)
    before = psutil.Process().num_fds()
    with hl.Loader(data, 1, num_workers=1, cache_size=1) as loader:
        kept = list(loader)
        assert psutil.Process().num_fds() < before + 150
    np.testing.assert_array_equal(np.concatenate(kept), data)


def test_blocks_larger_than_dev_shm_still_arrive(tmp_path):
    shrink = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m shm /dev/shm && exec "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*shrink, "true"], check=False).returncode:
        pytest.skip("needs a private mount namespace")
    script = helpers.write_script(
        tmp_path,
        """
        import shutil
        assert shutil.disk_usage("/dev/shm").total == 2**20
        data = np.arange(2**23, dtype=np.int32).reshape(16, -1)
        with hl.Loader(data, 2, num_workers=2) as loader:
            assert np.array_equal(np.concatenate(list(loader)), data)
        """,
    )
    subprocess.run([*shrink, sys.executable, script], check=True, timeout=200)


@pytest.mark.spawns
def test_a_memmap_whose_file_is_replaced_never_gives_the_new_data(tmp_path):
    np.save(tmp_path / "old.npy", np.arange(4))
    np.save(tmp_path / "new.npy", 100 + np.arange(4))
    with hl.Loader(np.load(tmp_path / "old.npy", mmap_mode="r"), 4, num_workers=1) as loader:
        os.replace(tmp_path / "new.npy", tmp_path / "old.npy")  # Before the worker is up.
        with pytest.raises(RuntimeError, match=r"old\.npy was replaced"):
            list(loader)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_memmap_whose_path_leads_elsewhere_by_now_gives_its_own_data(tmp_path):
    columns = {}
    for name in "replaced", "renamed":
        np.save(tmp_path / name, np.arange(4))
        columns[name] = np.load(tmp_path / f"{name}.npy", mmap_mode="r")
    os.rename(tmp_path / "renamed.npy", tmp_path / "moved.npy")
    os.remove(tmp_path / "replaced.npy")
    for name in columns:
        np.save(tmp_path / name, 100 + np.arange(4))
    with hl.Loader(columns, 4, num_workers=1) as loader:
        assert [x.tolist() for x in next(iter(loader)).values()] == [[0, 1, 2, 3]] * 2


def test_a_full_temporary_folder_is_named_with_the_remedy(tmp_path):
    out, _ = run_forked(
        tmp_path,
        """
        import resource, signal, tempfile
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        try:
            hl.Loader(np.ones(2**20), 4, num_workers=1)
        except OSError as error:
            print(tempfile.gettempdir() in str(error), "TMPDIR" in str(error))
        """,
    )
    assert out.split() == ["True", "True"]


def test_a_small_leaf_keeps_no_large_one_alive_and_a_bad_batch_fails_at_its_step():
    def owner(array):
        while (base := getattr(array, "base", getattr(array, "obj", None))) is not None:
            array = base
        return array

    def collate(records):
        return {"large": np.zeros((len(records), 2**16)), "small": np.array(records)} | (
            {"lock": threading.Lock()} if records == [20, 21] else {}
        )

    with hl.Loader(range(100), 2, collate=collate, num_workers=1) as loader:
        assert owner(next(loader.iterate())[0]["small"]).nbytes < 2**10
        taken = []
        with pytest.raises(TypeError, match="cannot be pickled"):
            taken.extend(loader)
    assert len(taken) == 10
