import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading

import h5py
import jax
import numpy as np
import psutil
import pytest

import hybrid_loader as hl
from tests import helpers, views
from tests.helpers import Numbers, eventually, run_script


def pids(_):
    return os.getpid()


def test_workers_start_once_and_serve_every_epoch_seek_and_chain():
    with hl.Loader(range(64), 4, transforms=[pids], num_workers=2, cache_size=1) as loader:
        seen = set()
        eventually(lambda: seen.update(np.concatenate(list(loader))) or len(seen) == 2)
        keys = jax.random.split(jax.random.key(0), 3)
        chains = jax.vmap(lambda key: loader.next(loader.init_state(key, step=10**6))[0])(keys)
        seen.update(np.concatenate([*loader, *chains]))
    assert len(seen) == 2 and os.getpid() not in seen
    assert not any(map(psutil.pid_exists, map(int, seen)))


def test_workers_stay_off_the_accelerator():
    def platforms(_):
        return str(os.environ.get("JAX_PLATFORMS")), str(jax.config.jax_platforms)

    with hl.Loader([0], 1, transforms=[platforms], num_workers=1) as loader:
        assert [leaf.item() for leaf in next(iter(loader))] == ["cpu", "cpu"]


@pytest.mark.parametrize(
    ("die", "how"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        (lambda: ctypes.string_at(0), "SIGSEGV"),
        (lambda: os._exit(0), "exited with code 0"),
        (lambda: os._exit(3), "exited with code 3"),
    ],
    ids=["kill", "segfault", "exit 0", "exit 3"],
)
@pytest.mark.parametrize("take", [views.iterator, views.scan])
def test_a_dead_worker_is_an_error_and_asking_again_works(tmp_path, die, how, take):
    def hook(index):
        if index == 21 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            die()

    others = helpers.reader_threads()
    with hl.Loader(Numbers(40, hook), 4, cache_size=1, num_workers=2) as loader:
        with pytest.raises(RuntimeError, match=f"worker process .*{how}"):
            take(loader, 10)
        assert take(loader, 10)[0].ravel().tolist() == list(range(40))
    eventually(lambda: not helpers.reader_threads() - others)


def test_a_worker_killed_while_idle_is_reported_and_no_batch_is_lost():
    with hl.Loader(
        range(400), 4, transforms=[lambda i: (i, os.getpid())], num_workers=1, cache_size=1
    ) as loader:
        batches, errors = iter(loader), []
        taken = [next(batches)]
        eventually(lambda: loader.stats().records_read == 12)
        os.kill(taken[0][1][0], signal.SIGKILL)
        while len(taken) < 100:
            try:
                taken.append(next(batches))
            except RuntimeError as error:
                errors.append(str(error))
    assert len(errors) == 1 and "SIGKILL" in errors[0]
    assert np.concatenate([ids for ids, _ in taken]).tolist() == list(range(400))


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
    assert (out.splitlines(), err) == (["top", "3999 True", "5 3990"], "")


def test_a_module_that_seeds_on_import_does_not_make_workers_repeat(tmp_path, monkeypatch):
    module = "import os, numpy as np\nnp.random.seed(0)\n"
    module += "def draw(_): return os.getpid(), np.random.bytes(12)"
    (tmp_path / "seeded.py").write_text(module)
    monkeypatch.syspath_prepend(tmp_path)
    import seeded

    rows = []
    with hl.Loader(range(40), 4, transforms=[seeded.draw], num_workers=2, cache_size=1) as loader:
        while len({pid for pid, _ in rows}) < 2:
            rows += [row for batch in loader for row in zip(*batch, strict=True)]
    assert len({noise for _, noise in rows}) == len(rows)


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


def test_an_h5py_file_that_is_still_open_for_writing_works(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(4)
        with hl.Loader(file["x"], 4, num_workers=1) as loader:
            assert next(iter(loader)).tolist() == [0, 1, 2, 3]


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


def test_a_memmap_whose_file_is_replaced_never_gives_the_new_data(tmp_path):
    np.save(tmp_path / "old.npy", np.arange(4))
    np.save(tmp_path / "new.npy", 100 + np.arange(4))
    with hl.Loader(np.load(tmp_path / "old.npy", mmap_mode="r"), 4, num_workers=1) as loader:
        os.replace(tmp_path / "new.npy", tmp_path / "old.npy")  # Before the worker is up.
        with pytest.raises(RuntimeError, match=r"old\.npy was replaced"):
            list(loader)
