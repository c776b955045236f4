"""What JSON lines and tar shards share: the index cache, and which bytes they fetch."""

import gzip
import json
import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hybrid_loader as hl
from hybrid_loader._formats import file_index
from hybrid_loader._storage import forward_reads, urls
from tests.formats.test_tar_shards import tar
from tests.http_server import Server

ROWS = [{"n": n, "text": "x" * (n % 90)} for n in range(600)]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_index, "CHUNK_BYTES", 4096)
    monkeypatch.setattr(urls, "FIRST_PAUSE", 0)
    return tmp_path / "cache" / "hybrid-loader"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").mkdir()
    return write(tmp_path / "data" / "a.jsonl", ROWS)


@pytest.fixture
def server(path):
    with Server(path.parent) as server:
        yield server


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def numbers(source, **options):
    with hl.Loader(source, 50, **options) as loader:
        return [n for batch in loader for n in batch["n"].tolist()]


def test_an_index_is_built_once_and_not_beside_the_data(path, cache):
    len(hl.json_lines(path))
    (entry,) = cache.iterdir()
    built = entry.stat().st_ino, entry.stat().st_mtime_ns
    assert list(pickle.loads(pickle.dumps(hl.json_lines(path)))) == ROWS
    assert (entry.stat().st_ino, entry.stat().st_mtime_ns) == built
    assert list(path.parent.iterdir()) == [path]


def test_a_pickle_holds_no_offsets(path, monkeypatch):
    monkeypatch.setattr(file_index, "CHUNK_BYTES", 2**22)
    source = hl.json_lines(write(path, 10 * ROWS))
    assert source[5] == ROWS[5] and len(pickle.dumps(source)) < 1500
    assert repr(source) == f"json_lines({[str(path)]!r})"


def test_a_stale_index_is_not_used_even_with_the_same_size_and_time(path):
    before = path.stat()
    len(hl.json_lines(path))
    os.utime(write(path, ROWS[::-1]), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(hl.json_lines(path)) == ROWS[::-1]


def test_a_damaged_index_is_built_again(path, cache):
    len(source := hl.json_lines(path))
    early = pickle.dumps(source)
    (entry,) = cache.iterdir()
    good = entry.read_bytes()
    flips = [0, 5000, len(good) - 100, len(good) - 35, len(good) - 1]
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in flips]
    for damaged in b"", good[:5000], *flipped:
        for make in (lambda: pickle.loads(early)), (lambda: hl.json_lines(path)):
            entry.write_bytes(damaged)
            assert make().__getitems__(range(600)) == ROWS
        assert entry.read_bytes() == good


def test_a_cache_that_cannot_be_written_is_done_without(path, cache, workers, monkeypatch):
    monkeypatch.setattr(file_index, "CHUNK_BYTES", 2**22)  # As a worker has it.
    cache.parent.touch()
    assert numbers(hl.json_lines(path), num_workers=workers) == list(range(600))


def test_many_may_write_one_index_at_once(path, cache):
    with ThreadPoolExecutor(8) as pool:
        read = pool.map(lambda _: hl.json_lines(path).__getitems__(range(600)), range(8))
    assert list(read) == [ROWS] * 8 and len(list(cache.iterdir())) == 1


def test_a_file_that_changes_under_its_source_is_an_error(path):
    len(source := hl.json_lines(path))
    len(hl.json_lines(write(path, ROWS[::-1])))
    with pytest.raises(OSError, match=r"a\.jsonl has changed"):
        source[3]


def test_plain_and_compressed_files_are_shuffled_together(path):
    packed = path.with_name("b.jsonl.gz")
    packed.write_bytes(gzip.compress(path.read_bytes()))
    source = hl.json_lines([path, packed, path])
    rows = [row["n"] for row in 3 * ROWS]
    assert numbers(source, shuffle=True) == numbers({"n": rows}, shuffle=True)


def test_large_records_are_read_a_few_at_a_time(path, server):
    write(path, [str(n) * 3 * 2**20 for n in range(5)])
    len(source := hl.json_lines(server.url + "/a.jsonl"))
    server.reset()
    records = iter(source.read(np.array([4, 0, 3, 1, 1])))
    assert next(records)[0] == "4" and server.bytes < 2**23
    assert [record[0] for record in records] == ["0", "3", "1", "1"]


@pytest.mark.parametrize("stamps", [True, False])
def test_the_index_of_a_url_is_cached_if_a_change_would_show(path, server, stamps):
    server.stamps = stamps
    len(hl.json_lines(server.url + "/a.jsonl"))
    server.reset()
    len(hl.json_lines(server.url + "/a.jsonl"))
    assert server.bytes == (0 if stamps else path.stat().st_size)
    write(path, ROWS[::-1])
    assert hl.json_lines(server.url + "/a.jsonl")[1] == ROWS[-2]


@pytest.mark.parametrize("shuffle", [False, True, hl.ChunkShuffle(2)], ids=str)
def test_an_epoch_fetches_whole_chunks(path, server, shuffle):
    len(source := hl.json_lines(server.url + "/a.jsonl"))
    server.reset()
    assert numbers(source, shuffle=shuffle) == numbers(hl.json_lines(path), shuffle=shuffle)
    assert server.gets <= 2 * len(source.chunk_edges())  # It may read into the next epoch.


def test_random_reads_past_the_cache_fetch_only_their_records(path, server):
    len(source := hl.json_lines(server.url + "/a.jsonl"))
    server.reset()
    assert source[77] == ROWS[77] and server.bytes == len(json.dumps(ROWS[77]))
    server.latency = 0.05
    with hl.Loader(source, 8, shuffle=True, chunk_memory=10_000, num_threads=0) as loader:
        next(iter(loader))
    assert server.bytes <= 240 * server.gets and server.most_at_once > 1


def test_neighbouring_records_take_one_request_even_with_no_loader(server):
    len(source := hl.json_lines(server.url + "/a.jsonl"))
    server.reset()
    indices = [599, *range(300, 100, -1), 7, 200, 7, 9]
    assert source.__getitems__(indices) == [ROWS[n] for n in indices] and server.gets == 4


def test_a_slow_server_that_fails_now_and_then_gives_the_same_samples(
    path, server, workers, monkeypatch
):
    monkeypatch.setattr(file_index, "CHUNK_BYTES", 2**22)
    for shard in range(3):
        members = [(f"{shard}-{n}.cls", b"%d" % n) for n in range(20)]
        (path.parent / f"s-{shard}.tar").write_bytes(tar(members))
    server.latency, server.fail_every, server.token = 0.002, 2, "sesame"
    options = {"headers": {"Authorization": "sesame"}}
    source = hl.tar_shards(server.url + "/s-{0..2}.tar", storage_options=options)
    with hl.Loader(source, 16, num_workers=workers) as loader:
        samples = [x for batch in loader for x in zip(batch["__key__"], batch["cls"], strict=True)]
    assert samples == [(f"{shard}-{n}", b"%d" % n) for shard in range(3) for n in range(20)]
    assert server.failed >= len(server.failures) and "sesame" not in repr(source)


def test_a_server_that_stays_down_is_an_error_that_names_the_url(server):
    loader = hl.Loader(hl.json_lines(server.url + "/a.jsonl"), 50, num_threads=0)
    server.fail_every, server.failures = 1, [503]
    with pytest.raises(hl.RecordError, match=r"a\.jsonl in 6 attempts"):
        list(loader)


@pytest.fixture
def large(path, monkeypatch):
    """A compressed file of 2,000 rows, which is far larger than the blocks that are kept."""
    monkeypatch.setattr(forward_reads, "BLOCK_BYTES", 2**12)
    write(path, [{"n": n, "text": "x" * (n * 37 % 5000)} for n in range(2000)])
    (large := path.with_name("large.gz")).write_bytes(gzip.compress(path.read_bytes(), 1))
    return large


def test_a_large_compressed_file_that_now_ends_sooner_is_never_skipped(large, tmp_path):
    before = large.stat()
    len(hl.json_lines(large, index_dir=tmp_path / "indexes"))
    start = gzip.compress(gzip.decompress(large.read_bytes())[: 2**13])
    large.write_bytes(start.ljust(before.st_size, b"\0"))
    os.utime(large, ns=(before.st_atime_ns, before.st_mtime_ns))
    source = hl.json_lines(large, index_dir=tmp_path / "indexes")
    with pytest.raises(hl.StorageError, match=r"large\.gz has changed"):
        source[1999]


def test_a_large_compressed_file_in_order_is_neither_held_nor_fetched_often(path, large, server):
    source, plain = hl.json_lines(large), hl.json_lines(path)
    assert source.chunk_edges().tolist() == [0, 2000]
    assert source.__getitems__(range(2000)) == plain.__getitems__(range(2000))
    for made, most in (hl.json_lines(large), 3), (hl.json_lines(server.url + "/large.gz"), None):
        server.reset()
        tracemalloc.start()
        try:
            assert numbers(
                made, transforms=[lambda x: {"n": x["n"]}], num_threads=0, cache_size=1
            ) == list(range(2000))
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert most is None or peak < path.stat().st_size / most
        assert server.bytes <= 3 * large.stat().st_size


@pytest.mark.parametrize("threads", [0, 4])
def test_a_large_compressed_file_gives_the_same_rows_in_any_order(large, server, threads):
    source, every = hl.json_lines(server.url + "/large.gz"), np.arange(2000)
    shuffled = np.random.default_rng(0).permutation(2000)
    for order in every, every[::-1], shuffled:
        source.close()
        server.reset()
        assert numbers(hl.subset(source, order), num_threads=threads) == order.tolist()
        assert server.gets < 20
    source.close()
    assert [source[n]["n"] for n in shuffled[:200]] == shuffled[:200].tolist()
    assert server.gets < 60
