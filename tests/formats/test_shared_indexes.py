"""`index_dir=`, what an index depends on, and indexing that a caller shares out."""

import collections
import gzip
import itertools
import json
import os
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import hybrid_loader as hl
from hybrid_loader._formats import file_index
from hybrid_loader._storage import claims, index_cache
from hybrid_loader._storage.folders import folder_at
from tests.forked_hosts import Log, forked, kill, run_in_script, succeeds
from tests.formats.test_tar_shards import tar
from tests.http_server import Server
from tests.s3_server import requests_to_s3

ROWS = [{"n": n, "text": "x" * (n % 90)} for n in range(200)]
SAMPLES = [{"__key__": f"{n}", "a": b"1", "b": b"%d" % n * n, "c": b"3"} for n in range(20)]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def shard(samples):
    return tar([(f"{x['__key__']}.{field}", x[field]) for x in samples for field in "abc"])


FORMATS = {"json": (hl.json_lines, lines, ROWS), "tar": (hl.tar_shards, shard, SAMPLES)}
each_format = pytest.mark.parametrize(("make", "encode", "records"), FORMATS.values(), ids=FORMATS)


@pytest.fixture(autouse=True)
def new_host(tmp_path, monkeypatch):
    """Each call gives the process an empty cache."""
    monkeypatch.setattr(file_index, "CHUNK_BYTES", 8192)
    numbers = itertools.count()

    def move():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"cache{next(numbers)}"))

    move()
    return move


@pytest.fixture
def scans(monkeypatch):
    """The names of the files that have been scanned for an index."""
    names, open_contents = [], file_index.open_contents

    def counted(file):
        names.append(os.path.basename(file.path))
        return open_contents(file)

    monkeypatch.setattr(file_index, "open_contents", counted)
    return names


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


def everything(source):
    return source.__getitems__(range(len(source)))


@each_format
def test_a_new_host_opens_a_bucket_with_one_request_for_each_index(
    bucket, tmp_path, new_host, make, encode, records
):
    root = f"{bucket.url}/{tmp_path.name}"
    bucket.put(f"{tmp_path.name}/data/0", encode(records))
    bucket.put(f"{tmp_path.name}/data/1", gzip.compress(encode(records)))
    first = make(f"{root}/data/*", storage_options=bucket.options, index_dir=f"{root}/indexes")
    assert len(first) == 2 * len(records)
    new_host()
    options = bucket.options | {"key": "another", "secret": "another"}
    source = make(f"{root}/data/{{0,1}}", storage_options=options, index_dir=f"{root}/indexes/")
    with requests_to_s3() as requests:
        assert source.fingerprint() == first.fingerprint()
        assert [(method, "/indexes/" in path) for method, path in requests] == [("GET", True)] * 2
        assert everything(pickle.loads(pickle.dumps(source))) == 2 * records
    assert {method for method, _ in requests} <= {"GET", "HEAD"}
    assert not list(tmp_path.glob("cache*"))


def test_a_loader_fetches_the_tables_of_a_windows_chunks_side_by_side(bucket, monkeypatch):
    bucket.put("tables/a.jsonl", lines(2 * ROWS))
    options = {"storage_options": bucket.options, "index_dir": f"{bucket.url}/tables/indexes"}
    source = hl.json_lines(f"{bucket.url}/tables/a.jsonl", **options)
    assert len(source.chunk_edges()) == 5
    starts, load, two_wait = set(), index_cache.CacheEntry.table, threading.Event()

    def table(entry, start, *rest):
        if start:  # The first table is loaded alone, for the loader's first record.
            starts.add(start)
            if len(starts) > 1:
                two_wait.set()
            assert two_wait.wait(60)
        return load(entry, start, *rest)

    monkeypatch.setattr(index_cache.CacheEntry, "table", table)
    with hl.Loader(source, 400, shuffle=hl.ChunkShuffle(4), num_threads=0) as loader:
        assert sorted(next(iter(loader))["n"].tolist()) == sorted([*range(200)] * 2)
    assert len(starts) == 3


def test_the_own_cache_is_found_with_another_key_and_pattern_but_not_for_other_bytes(bucket, scans):
    bucket.put("indexes-own/a.tar", shard(SAMPLES))
    for pattern, key in (
        ("indexes-own/a.tar", "one"),
        ("indexes-own/*.tar", "two"),
        ("indexes-own", "three"),
    ):
        options = bucket.options | {"key": key}
        assert len(hl.tar_shards(f"{bucket.url}/{pattern}", storage_options=options)) == 20
    assert scans == ["a.tar"]
    bucket.put("indexes-own/a.tar", shard(SAMPLES[::-1]))
    assert hl.tar_shards(f"{bucket.url}/indexes-own", storage_options=options)[0] == SAMPLES[-1]


def test_a_url_that_is_signed_again_has_the_same_index_and_another_query_has_its_own(data, scans):
    (data / "a.jsonl").write_bytes(lines(ROWS))
    queries = [
        "X-Amz-Credential=a&X-Amz-Date=1&X-Amz-Signature=b",
        "AWSAccessKeyId=c&Expires=2&Signature=d",
        "X-Goog-Signature=e",
        "sv=1&se=2&sp=r&sr=b&sig=f",
    ]
    with Server(data) as server:
        for query in queries:
            assert len(hl.json_lines(f"{server.url}/a.jsonl?{query}")) == 200
        assert len(hl.json_lines(f"{server.url}/*.jsonl")) == 200 and len(scans) == 1
        assert len(hl.json_lines(f"{server.url}/a.jsonl?part=2")) == 200 and len(scans) == 2


def test_options_reach_index_dir_only_if_they_are_meant_for_its_storage(bucket, data, monkeypatch):
    (data / "a.jsonl").write_bytes(lines(ROWS))
    url = f"{bucket.url}/for-local"
    assert len(hl.json_lines(data, storage_options=bucket.options, index_dir=url)) == 200
    assert len(folder_at(url, bucket.options, what="test").names()) == 1
    given, options = [], {"headers": {"Authorization": "sesame"}}
    monkeypatch.setattr(index_cache, "folder_at", lambda _, options, what: given.append(options))
    with Server(data) as server, Server(data) as other:
        for index_dir in url, other.url, server.url + "/indexes":
            hl.json_lines(server.url + "/a.jsonl", storage_options=options, index_dir=index_dir)
    assert given == [None, None, options]


@each_format
def test_a_copy_of_local_files_uses_indexes_that_lie_among_them(
    data, tmp_path, new_host, scans, make, encode, records
):
    (data / "a").write_bytes(encode(records))
    assert len(make(data, index_dir=data / "indexes")) == len(records)
    shutil.copytree(data.rename(tmp_path / "old"), data)  # With the same times, and other inodes.
    new_host()
    assert everything(make(data, index_dir=data / "indexes")) == records and scans == ["a"]


def test_a_damaged_index_in_a_bucket_is_built_again(bucket, data, scans, monkeypatch):
    monkeypatch.setattr(index_cache, "_FIRST_READ", 100)  # Less than the summary.
    (data / "a.jsonl").write_bytes(lines(ROWS))
    options = {"storage_options": bucket.options, "index_dir": f"{bucket.url}/indexes-damaged"}
    folder = (source := hl.json_lines(data, **options)).index_folder
    assert len(source) == len(hl.json_lines(data, **options)) == 200 and len(scans) == 1
    (name,) = folder.names()
    good = folder.read(name)
    for damaged in b"", good[:500], b"?" + good[1:], good[:-60] + b"?" + good[-59:]:
        bucket.put(f"indexes-damaged/{name}", damaged)
        assert everything(hl.json_lines(data, **options)) == ROWS and folder.read(name) == good
    bucket.put(f"indexes-damaged/{name}", good[:10])
    assert everything(source) == ROWS and folder.read(name) == good


def test_an_index_dir_that_cannot_be_used_is_an_error(data, tmp_path):
    (data / "a.jsonl").write_bytes(lines(ROWS))
    (tmp_path / "file").touch()
    with pytest.raises(hl.StorageError, match=f"{tmp_path}/file"):
        hl.Loader(hl.json_lines(data, index_dir=tmp_path / "file"), 8)
    with pytest.raises(TypeError, match="index_dir must be a folder or a URL, but is True"):
        hl.json_lines(data, index_dir=True)


REPLACEMENTS = {
    "lines in another order": (hl.json_lines, lines(ROWS), ROWS[::-1], lines),
    "one digit": (hl.json_lines, lines(ROWS), [*ROWS[:-1], ROWS[-1] | {"n": 777}], lines),
    "samples in another order": (hl.tar_shards, shard(SAMPLES), SAMPLES[::-1], shard),
    "a longer middle member": (
        hl.tar_shards,
        shard(SAMPLES),
        [*SAMPLES[:-1], SAMPLES[-1] | {"b": SAMPLES[-1]["b"] + b"more"}],
        shard,
    ),
}


@pytest.mark.parametrize("reach", ["plain", "gzip", "chunks", "http"])
@pytest.mark.parametrize(("make", "old", "new", "encode"), REPLACEMENTS.values(), ids=REPLACEMENTS)
def test_a_file_replaced_by_one_of_the_same_size_and_time_is_never_misread(
    data, tmp_path, make, old, new, encode, reach
):
    def write(contents):
        (data / "a.x").write_bytes(gzip.compress(contents, 0) if reach == "gzip" else contents)
        os.utime(data / "a.x", (10**9, 10**9))

    options = {"shuffle": hl.ChunkShuffle()} if reach == "chunks" else {}
    with Server(data) as server:
        path = server.url + "/a.x" if reach == "http" else data
        write(old)
        len(make(path, index_dir=tmp_path / "indexes"))
        write(encode(new))
        source = make(path, index_dir=tmp_path / "indexes")
        with pytest.raises((hl.StorageError, hl.RecordError), match=r"a\.x has changed"):
            list(hl.Loader(source, 20, on_error="skip", **options))
        assert everything(make(path, index_dir=tmp_path / "indexes")) == new


def test_no_data_is_read_until_the_records_are_counted(data, scans):
    for name, contents in {"a": b"1\n", "b": b"", "c": b"0.5\n2\n", "d": b"a,b\n"}.items():
        (data / name).write_bytes(contents)
    source = hl.json_lines(data)
    sent = pickle.loads(pickle.dumps(source))
    assert repr(source) and [x.size for x in source.files] == [2, 0, 6, 4] and not scans
    for call in (lambda: len(sent)), (lambda: hl.Loader(source, 1)):
        with pytest.raises(ValueError, match="d is not a JSON lines file"):
            call()
    with pytest.raises(FileNotFoundError):
        hl.json_lines(data / "e")


def test_an_executor_builds_the_indexes_and_each_file_then_knows_the_floats_of_all(
    data, tmp_path, new_host, scans
):
    for name, contents in {"a": b"1\n", "b": b"", "c": b"0.5\n"}.items():
        (data / name).write_bytes(contents)
    source = hl.json_lines(data).with_index_folder(folder_at(tmp_path / "indexes", what="test"))
    with ThreadPoolExecutor(2, initializer=scans.append, initargs=["-"]) as pool:
        source.build_indexes(pool, in_flight=2)
    new_host()
    parts = pickle.loads(pickle.dumps(source.per_file()))
    assert repr([list(part) for part in parts]) == "[[1.0], [0.5]]"
    assert scans[0] == "-" and sorted(x for x in scans if x != "-") == [*"abc"]


@pytest.mark.slow
def test_processes_share_the_building_and_outlive_one_that_is_killed(bucket, data, tmp_path):
    for number in range(6):
        (data / f"{number}.jsonl").write_bytes(lines(ROWS))
        bucket.put(f"hosts/{number}.jsonl", lines(ROWS))
    places = [
        (str(data), None, str(tmp_path / "indexes")),
        (f"{bucket.url}/hosts", bucket.options, f"{bucket.url}/hosts-indexes"),
    ]
    run_in_script(open_at_once, places, str(tmp_path / "log"))


def open_at_once(places, log_path):
    import s3fs  # noqa: F401  Once, and not in each process.

    claims.PATIENCE = 600

    def read(paths, options, index_dir, note):
        open_contents = file_index.open_contents
        file_index.open_contents = lambda x: note(os.path.basename(x.path)) or open_contents(x)
        source = hl.json_lines(paths, storage_options=options, index_dir=index_dir)
        assert everything(source) == 6 * ROWS

    for folder, *rest in places:
        log = Log(log_path)
        with forked(read, f"{folder}/0.jsonl", *rest, log.add_and_hang) as victim:
            log.wait_for(1)
            with (
                forked(read, folder, *rest, log.add) as one,
                forked(read, f"{folder}/*.jsonl", *rest, log.add) as other,
            ):
                log.wait_for(6)
                kill(victim)
                assert succeeds(one) and succeeds(other)
        assert log.counts() == collections.Counter(f"{n}.jsonl" for n in [0, *range(6)])
