"""The work in workers, on a cluster, shared among callers, and after they are killed."""

import concurrent.futures
import json
import re
import resource
import threading

import numpy as np
import pytest

import hybrid_loader as hl
from hybrid_loader._prepare import run, work
from hybrid_loader._prepare.source import Prepared
from hybrid_loader._storage import claims
from tests.forks import run_forked
from tests.helpers import run_script
from tests.prepare.tools import (
    Counting,
    as_gzip,
    assert_same,
    contents,
    documents,
    expected,
    records_of,
    tokenize,
    write_shards,
)
from tests.s3_server import requests_to_s3, serve_bucket

DOCUMENTS = documents(1500)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), DOCUMENTS, 3)


@pytest.fixture(scope="module")
def alone(shards, tmp_path_factory):
    """The files that one process writes."""
    hl.prepare(hl.json_lines(shards), tokenize, folder := tmp_path_factory.mktemp("alone"))
    return contents(folder)


@pytest.fixture(scope="module")
def bucket():
    with serve_bucket() as bucket:
        for number in range(3):
            bucket.put(f"text/{number}.jsonl.gz", as_gzip(DOCUMENTS[500 * number :][:500]))
        yield bucket


def test_callers_share_the_work(shards, alone, tmp_path, monkeypatch):
    monkeypatch.setattr(claims, "PATIENCE", 600)
    both = threading.Barrier(2, timeout=120)

    def call(_):
        def fn(record):
            if record["id"] >= 12 and not own:  # Each waits inside its first unit for the other.
                both.wait()
            own.extend([record["id"]] * (record["id"] >= 12))
            return tokenize(record)

        own = []
        assert len(hl.prepare(hl.json_lines(shards), fn, tmp_path)) == len(expected(DOCUMENTS))
        return own

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        first, second = pool.map(call, range(2))
    assert min(len(first), len(second)) >= 88 and len(first + second) < 1500 + 3 * 30 + 15 * 6
    assert contents(tmp_path) == alone


def test_callers_with_different_functions_never_mix_their_results(tmp_path):
    def first(number):
        if number == 50:  # The other call finds no finished unit, and so makes a plan of its own.
            with pytest.raises(hl.RecordError), pytest.MonkeyPatch.context() as patch:
                patch.setattr(claims, "PATIENCE", -1)
                hl.prepare(range(300), lambda x: -x // (x < 250), tmp_path)
        return number

    with pytest.raises(ValueError, match="the work of a call with another source or function"):
        hl.prepare(range(300), first, tmp_path)


def test_a_caller_refuses_the_units_of_a_function_that_differs_only_on_long_records(tmp_path):
    def whole(number):
        return np.zeros(50 if number % 100 == 77 else 1 + number % 5)

    def first(number):
        if number == 20:  # No unit is done yet. The other call does the last, and cuts a record.
            with pytest.raises(KeyboardInterrupt), pytest.MonkeyPatch.context() as patch:
                patch.setattr(run, "share_work", only_the_last)
                hl.prepare(range(300), lambda x: whole(x)[:10], tmp_path)
        return whole(number)

    def only_the_last(folder, units, start, **options):
        start(units[-1]).result()
        raise KeyboardInterrupt

    for fn in first, whole:
        with pytest.raises(ValueError, match="another result for record 277"):
            hl.prepare(range(300), fn, tmp_path)


def test_ctrl_c_does_not_wait_for_a_write_that_has_stalled(tmp_path, monkeypatch):
    def stall(*_):
        released.wait(20)
        ended.set()

    def fn(number):
        if number == 150:
            raise KeyboardInterrupt
        return number

    released, ended = threading.Event(), threading.Event()
    monkeypatch.setattr(work._Unit, "_write_summary", stall)
    monkeypatch.setattr(run, "_SECONDS_AFTER_CTRL_C", 0)
    with pytest.raises(KeyboardInterrupt):
        hl.prepare(range(300), fn, tmp_path)
    assert not ended.is_set()
    released.set()


def test_a_full_disk_loses_no_finished_unit(tmp_path):
    def fn(number):
        calls.append(number)
        return np.random.default_rng(number).bytes(50_000 if number >= 200 else 10)

    calls, limits = [], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(hl.StorageError, match=r"could not write .* Free some space"):
            hl.prepare(range(300), fn, tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sorted(x.name[:7] for x in tmp_path.iterdir()) == ["0000000", "0000001", "_prepar"]
    calls.clear()
    prepared = hl.prepare(range(300), fn, tmp_path)
    assert len({x for x in calls if x < 200}) < 50
    assert records_of(prepared) == list(map(fn, range(300)))


@pytest.mark.slow
def test_workers_run_a_lambda_from_a_script_with_no_guard(shards, alone, tmp_path):
    out, _ = run_script(
        tmp_path,
        f"""
        import multiprocessing
        from tests.prepare.tools import tokenize
        print("the script runs")
        main = os.getpid()
        os.environ["CUDA_VISIBLE_DEVICES"] = "0"

        def checked(record):
            if os.getpid() == main:
                calls.append(record)
            else:
                assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
                assert jax.config.jax_platforms == "cpu"
            return tokenize(record)

        calls = []
        hl.prepare(hl.json_lines({shards!r}), lambda x: checked(x), "out", num_workers=2)
        assert len(calls) < 70 and not multiprocessing.active_children()
        """,
        cwd=tmp_path,
    )
    assert out == "the script runs\n" and contents(tmp_path / "out") == alone


@pytest.mark.slow
def test_workers_read_the_result_and_their_failures_are_explained(shards, tmp_path):
    out, _ = run_forked(
        tmp_path,
        f"""
        import multiprocessing, signal, threading
        from tests.prepare.tools import tokenize
        tokens, lock = hl.prepare(hl.json_lines({shards!r}), tokenize, "out"), threading.Lock()
        with hl.Loader(hl.pack(tokens, 256), 4, num_workers=1) as loader:
            print(sum(int((batch["segment_ids"] > 0).sum()) for batch in loader))

        def dies(number):
            return os.kill(os.getpid(), signal.SIGKILL) if number == 250 else number

        for fn in dies, lambda x: x if lock else None:
            try:
                hl.prepare(range(300), fn, "other", num_workers=1)
            except Exception as error:
                print(type(error).__name__, error, os.listdir("other/_prepare/units"))
        assert not multiprocessing.active_children()
        """,
        cwd=tmp_path,
    )
    count, died, unpicklable = out.splitlines()
    assert int(count) == sum(len(x["tokens"]) for x in expected(DOCUMENTS))
    assert re.match("RuntimeError a worker process of hl.prepare died.*0000001.json", died)
    assert unpicklable.startswith("TypeError fn cannot be pickled")


@pytest.mark.slow
def test_a_dask_cluster_indexes_and_prepares(shards, alone, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        local_directory=tmp_path / "dask",
    )
    with cluster, distributed.Client(cluster) as client:
        monkeypatch.delattr("hybrid_loader._formats.file_index._build")  # Only in this process.
        fn, executor = Counting(), client.get_executor()
        hl.prepare(hl.json_lines(shards), lambda x: fn(x), tmp_path / "out", executor=executor)
        with pytest.raises(hl.RecordError, match="record 150 raised ZeroDivisionError") as caught:
            hl.prepare(list(range(300)), lambda x: 1 / (x - 150), tmp_path / "b", executor=executor)
    assert len(fn.ids) < 70 and caught.value.index == 150
    assert contents(tmp_path / "out") == alone


def test_a_folder_in_a_bucket_opens_in_three_requests_and_is_fetched_ahead(
    bucket, shards, alone, monkeypatch
):
    for name, data in alone.items():
        bucket.put(f"copied/{name}", data)
    source, url = hl.json_lines(shards), f"{bucket.url}/copied"
    with requests_to_s3() as requests:
        prepared = hl.prepare(source, tokenize, url, storage_options=bucket.options)
    assert len(requests) == 3

    def fetch(self, number):
        if number in (5, 6, 7):  # These meet only if they are fetched side by side.
            together.wait()
        fetched.append(number)
        return original(self, number)

    original, fetched, together = Prepared._hl_fetch, [], threading.Barrier(3, timeout=60)
    monkeypatch.setattr(Prepared, "_hl_fetch", fetch)
    with hl.Loader(hl.mapped(prepared, lambda x: x["id"]), 1, cache_size=8) as loader:
        assert [int(x[0]) for x in loader] == [x["id"] for x in expected(DOCUMENTS)]
    assert hl.pack(prepared, 256).lengths.tolist() == [
        len(x["tokens"]) for x in expected(DOCUMENTS)
    ]
    assert {5, 6, 7} <= set(fetched)


KILLS = """
    import json, random, signal, threading
    from hybrid_loader._storage.folders import folder_at
    from tests.prepare.tools import tokenize
    import pandas, pyarrow.parquet, s3fs  # Once, and not in each child.

    def start(function, *args):
        if pid := os.fork():
            return pid
        code = 1
        try:
            function(*args)
            code = 0
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(code)

    def prepare(text, folder, options, calls, delay):
        log, ids = open(f"{os.getpid()}.log", "w", buffering=1), []

        def fn(record):
            ids.append(print(record["id"], file=log))
            if len(ids) == calls:
                threading.Timer(delay, os.kill, [os.getpid(), signal.SIGKILL]).start()
            if calls and len(ids) > calls + 100:
                time.sleep(600)
            return tokenize(record)

        source = hl.json_lines(text, storage_options=options)
        hl.prepare(source, fn, folder, storage_options=options)
        if calls:
            time.sleep(600)

    def list_done(folder, options):
        units = folder_at(folder, options, what="the test") / "_prepare" / "units"
        print(json.dumps([int(name[:7]) for name in units.names() if name[0] != "."]), flush=True)

    rng = random.Random(0)
    text, folder, options = json.loads(os.environ["ARGUMENTS"])
    # After 250 calls a process is in its third unit, so it has stored one.
    for most_calls in [500, 200], [200, 200], [20, 0, 0]:
        os.waitpid(start(list_done, folder, options), 0)
        moments = [(x and rng.randint(x // 2, x), rng.uniform(0, 0.05)) for x in most_calls]
        pids = [start(prepare, text, folder, options, *moment) for moment in moments]
        codes = dict(os.wait() for _ in pids)
        logs = [list(map(int, open(f"{pid}.log"))) for pid in pids]
        codes = [os.waitstatus_to_exitcode(codes[pid]) for pid in pids]
        print(json.dumps([codes, logs]), flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("storage", ["disk", "s3"])
def test_after_kills_only_unfinished_units_are_done_again(storage, request, tmp_path, monkeypatch):
    if storage == "s3":
        bucket = request.getfixturevalue("bucket")
        text, folder, options = f"{bucket.url}/text/*.gz", f"{bucket.url}/killed", bucket.options
    else:
        text, folder, options = request.getfixturevalue("shards"), str(tmp_path / "out"), None
    monkeypatch.setenv("ARGUMENTS", json.dumps([text, folder, options]))
    lines = list(map(json.loads, run_forked(tmp_path, KILLS, cwd=tmp_path)[0].splitlines()))
    assert [codes for codes, _ in lines[1::2]] == [[-9, -9], [-9, -9], [-9, 0, 0]]
    assert 0 < len(lines[4]) < 15
    for done, (_, logs) in zip(lines[::2], lines[1::2], strict=True):
        # The checks take a few records of a unit, and never all of its hundred.
        again = np.bincount([x // 100 for x in set().union(*logs)], minlength=15)[done]
        assert (again < 50).all()
    source = hl.json_lines(text, storage_options=options)
    prepared = hl.prepare(source, tokenize, folder, storage_options=options)
    assert_same(records_of(prepared), expected(DOCUMENTS))
    assert len(hl.parquet(folder, storage_options=options)) == len(prepared)
