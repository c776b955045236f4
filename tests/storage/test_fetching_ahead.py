"""Remote chunks are fetched side by side and ahead, each once, and within `chunk_memory`."""

import gzip
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import hybrid_loader as hl
from hybrid_loader._sources import fetches
from hybrid_loader._storage import urls
from tests.helpers import eventually
from tests.http_server import Handler, Server

GROUPS, ROWS = 200, 64
IDS = np.arange(GROUPS * ROWS)
SLOWLY = {"cache_size": 1}
"""The loader then reads only three batches ahead, so any later chunk was fetched ahead."""


class Gated(Handler):
    """While the gate is closed, it answers nobody until seven requests are waiting."""

    def answer(self, is_short):
        if self.server.active < 7:
            self.server.gate.wait(30)
        self.server.gate.set()
        super().answer(is_short)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("groups")
    table = pa.table({"id": IDS, "x": IDS.astype(np.float32)})
    for number in range(2):
        half = table.slice(number * len(IDS) // 2, len(IDS) // 2)
        options = {"row_group_size": ROWS, "compression": None, "use_dictionary": False}
        pq.write_table(half, folder / f"{number}.parquet", **options)
    return folder


@pytest.fixture
def server(folder):
    with Server(folder, handler=Gated) as server:
        server.gate = threading.Event()
        server.gate.set()
        yield server
        server.gate.set()


@pytest.fixture
def source(server):
    source = hl.parquet(server.url + "/{0,1}.parquet")
    server.reset()
    return source


def ids(batches):
    return np.concatenate([batch["id"] for batch in batches])


def fetches_are_over():
    return not any(thread.name == "hybrid-loader-fetch" for thread in threading.enumerate())


@pytest.mark.parametrize("shuffle", [False, True, hl.ChunkShuffle(8)], ids=str)
def test_requests_run_side_by_side_but_not_the_users_code(server, source, shuffle):
    threads = set()

    def transform(record):
        threads.add(threading.current_thread().name)
        return record

    with hl.Loader(source, 32, shuffle=shuffle, transforms=[transform]) as loader:
        threads.clear()
        server.gate.clear()
        assert sorted(ids(loader)) == list(IDS)
    assert server.most_at_once >= 7 and threads == {"hybrid-loader-read"}


@pytest.mark.parametrize("shuffle", [False, hl.ChunkShuffle(8)], ids=str)
def test_chunks_come_before_they_are_needed_and_only_once(server, source, shuffle):
    with hl.Loader(source, 32, shuffle=shuffle, **SLOWLY) as loader:
        batches = iter(loader)
        taken = [next(batches)]
        eventually(lambda: server.gets >= fetches.AHEAD // 2)
        eventually(fetches_are_over)
        assert server.gets <= fetches.AHEAD + 8
        taken += [next(batches) for _ in range(300)]
        eventually(fetches_are_over)
        assert len(set(server.log)) == len(server.log)
        expected = np.concatenate([loader.indices(step) for step in range(400)])
        assert (ids([*taken, *batches]) == expected).all() and sorted(expected) == list(IDS)


def test_chunks_are_fetched_ahead_under_a_subset_in_a_mixture(server, source):
    parts = [hl.subset(source, slice(6400, None)), hl.subset(source, np.arange(0, 6400, 2))]
    with hl.Loader(hl.mix(parts, [1, 1]), 16, **SLOWLY) as loader:
        first = next(iter(loader))
        eventually(lambda: server.gets >= fetches.AHEAD // 2)
    assert sorted(first["id"]) == [*range(0, 16, 2), *range(6400, 6408)]


def test_chunks_are_fetched_ahead_under_windows_and_episode_ids_side_by_side(server, source):
    server.gate.clear()
    windows = hl.windows(source, [-1, 0], episodes="id", pad=True)
    assert server.most_at_once >= 7
    server.reset()
    with hl.Loader(windows, 32, **SLOWLY) as loader:
        first, _ = next(iter(loader))
        eventually(lambda: server.gets >= fetches.AHEAD // 2)
    assert first["id"].tolist() == [[row, row] for row in range(32)]


def test_chunks_are_fetched_ahead_to_plan_a_packing_and_to_read_it(tmp_path):
    tokens = pa.array([[number + 1] * 4 for number in range(400)], pa.list_(pa.int32()))
    pq.write_table(pa.table({"tokens": tokens}), tmp_path / "a", row_group_size=4)
    with Server(tmp_path) as server:
        source, waited = hl.parquet(server.url + "/a"), []
        lengths_of = source.lengths_of
        server.reset()

        def lengths_after_a_wait(indices):
            if indices[0] == 160:  # The plan has read 40 chunks.
                waited.append(eventually(lambda: server.gets >= 50))
            return lengths_of(indices)

        source.lengths_of = lengths_after_a_wait
        packed = hl.pack(source, 8)
        assert waited and server.gets <= 102
        server.reset()
        with hl.Loader(packed, 1, **SLOWLY) as loader:
            first = next(iter(loader))
            eventually(lambda: server.gets >= fetches.AHEAD // 2)
    assert first["tokens"].tolist() == [[1] * 4 + [2] * 4]


@pytest.mark.parametrize("shuffle", [False, hl.ChunkShuffle(2)], ids=str)
def test_what_is_fetched_ahead_fits_a_quarter_of_chunk_memory(server, source, shuffle):
    with hl.Loader(source, 32, shuffle=shuffle, chunk_memory=24_000, **SLOWLY) as loader:
        batches = iter(loader)
        taken = [next(batches)]
        eventually(lambda: server.gets >= 4)
        eventually(fetches_are_over)
        assert server.bytes <= 24_000 // 4 + 4 * 1000  # Up to four are decoded already.
        assert sorted(ids([*taken, *batches])) == list(IDS)


def test_with_no_thread_nothing_is_fetched_ahead(server, source):
    with hl.Loader(source, 32, num_threads=0, **SLOWLY) as loader:
        next(iter(loader))
        eventually(fetches_are_over)
    assert server.gets == 1


def test_a_failure_ahead_waits_for_its_step_and_is_tried_again(server, source, monkeypatch):
    monkeypatch.setattr(urls, "FIRST_PAUSE", 0)
    with hl.Loader(source, 16, **SLOWLY) as loader:
        server.refusal = 403, "text/plain", "Come back later"
        batches = iter(loader)
        taken = [next(batches)]
        eventually(lambda: server.requests > 1)
        eventually(fetches_are_over)
        server.refusal = None
        taken += [next(batches) for _ in range(40)]
        server.refusal = 403, "text/plain", "Come back later"
        with pytest.raises(hl.StorageError, match="Come back later") as raised:
            taken.extend(batches)
    assert list(ids(taken)) == list(range(raised.value.index))


@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_the_files_of_json_lines_are_fetched_ahead_and_only_once(tmp_path, encode):
    for number in range(40):
        (tmp_path / f"{number:02}.jsonl").write_bytes(encode(b"%d\n" % number * 16))
    with Server(tmp_path) as server:
        source = hl.json_lines(server.url + "/")
        assert len(source) == 640
        server.reset()
        with hl.Loader(source, 4, **SLOWLY) as loader:
            batches = iter(loader)
            taken = [next(batches)]
            eventually(lambda: server.gets == 40)
            taken += [next(batches) for _ in range(139)]
            assert server.requests == 40
    assert (np.concatenate(taken) == np.arange(35).repeat(16)).all()


@pytest.mark.slow
def test_each_worker_fetches_only_its_own_chunks(tmp_path):
    """The workers read about 50 chunks' records ahead. The rest is only fetched."""
    pq.write_table(pa.table({"id": np.arange(400 * 256)}), tmp_path / "a", row_group_size=256)
    with Server(tmp_path) as server:
        source = hl.parquet(server.url + "/a")
        with hl.Loader(source, 32, shuffle=hl.ChunkShuffle(8), num_workers=2) as loader:
            server.reset()
            batches = iter(loader)
            assert (next(batches)["id"] == loader.indices(0)).all()
            eventually(lambda: server.gets >= 110)
            log = list(server.log)
    assert len(log) - len(set(log)) == 2  # Both read the footer, in two parts.
