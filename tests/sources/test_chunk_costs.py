"""An order whose chunks cannot be held is refused when the loader is made."""

import gzip
import json
import tracemalloc

import numpy as np
import pytest
import zarr

import hybrid_loader as hl
from tests.forks import run_forked

MEMORY = 2**22


class Blocks(hl.ChunkedSource):
    """It only claims that its chunks are large."""

    def __init__(self, count=20, records=100, nbytes=2**21):
        self.chunk_sizes, self.nbytes = [records] * count, nbytes

    def read_chunk(self, number):
        return np.arange(self.chunk_sizes[0]) + number * self.chunk_sizes[0]

    def chunk_bytes(self):
        return np.full(len(self.chunk_sizes), self.nbytes)


def scattered(rng, epoch):
    return rng.permutation(2000).reshape(-1, 10)


def chunk_by_chunk(rng, epoch):
    edges = Blocks().chunk_edges()
    for number in rng.permutation(len(edges) - 1):
        yield from rng.permutation(np.arange(*edges[number : number + 2])).reshape(-1, 10)


SHUFFLED = np.random.default_rng(0).permutation(2000)


@pytest.mark.parametrize(
    ("source", "options", "remedy"),
    [
        (Blocks(), {"shuffle": True}, "Use shuffle"),
        (Blocks(), {"replace": True}, "Instead of weights"),
        (Blocks(), {"weights": np.ones(2000)}, "Instead of weights"),
        (Blocks(), {"sampler": scattered}, "Have the sampler"),
        (hl.subset(Blocks(), SHUFFLED), {}, "Sort the indices"),
        (hl.mix([Blocks(), np.arange(9)], [1, 1]), {"shuffle": True}, "Use shuffle"),
        (hl.pack(hl.mapped(Blocks(), np.atleast_1d), 2), {"shuffle": True}, "Use shuffle"),
    ],
)
def test_an_order_that_decodes_a_large_chunk_for_each_record_is_refused(source, options, remedy):
    with pytest.raises(ValueError, match=f"for each record.*{remedy}.*ChunkShuffle"):
        hl.Loader(source, 10, chunk_memory=MEMORY, **options)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (Blocks(), {}),
        (Blocks(), {"shuffle": hl.ChunkShuffle(2)}),
        (Blocks(), {"sampler": chunk_by_chunk}),
        (Blocks(), {"weights": np.arange(2000) < 200}),
        (Blocks(nbytes=2**19), {"shuffle": True}),
        (Blocks(records=4), {"shuffle": True}),
        (Blocks(count=2), {"shuffle": True}),
        (hl.subset(Blocks(), slice(200)), {"shuffle": True}),
        (hl.subset(Blocks(), SHUFFLED[:30]), {"shuffle": True}),
        (hl.subset(Blocks(), slice(None, None, -1)), {}),
    ],
)
def test_orders_that_can_be_served_are_not_refused(source, options):
    with hl.Loader(source, 10, chunk_memory=MEMORY, **options) as loader:
        assert next(iter(loader)).shape == (10,)


def test_compressed_files_and_arrays_are_refused_but_plain_files_are_read(tmp_path):
    text = (json.dumps("x" * 3000) + "\n").encode() * 1000
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_bytes(text)
        (tmp_path / f"{name}.gz").write_bytes(gzip.compress(text, 1))
    array = zarr.create_array({}, shape=(2**25,), chunks=(2**21,), dtype="u1")
    for source in hl.json_lines(tmp_path / "*.gz"), hl.windows(array, 8, 8), {"x": array}:
        with pytest.raises(ValueError, match="ChunkShuffle"):
            hl.Loader(source, 10, shuffle=True, chunk_memory=MEMORY)
    plain = hl.json_lines(tmp_path / "*.jsonl")
    assert len(next(iter(hl.Loader(plain, 10, shuffle=True, chunk_memory=MEMORY)))) == 10


def test_a_sampler_on_small_chunks_past_memory_is_warned_with_advice_for_a_sampler():
    with pytest.warns(UserWarning, match="Have the sampler"):
        list(hl.Loader(Blocks(nbytes=800), 10, sampler=scattered, chunk_memory=4000))


def test_a_window_past_the_machines_memory_is_refused():
    for source in Blocks(nbytes=2**45), hl.mix([Blocks(nbytes=2**45), [1]], [1, 1]):
        with pytest.raises(ValueError, match=r"would hold \d+ chunks .* Lower its window"):
            hl.Loader(source, 16, shuffle=hl.ChunkShuffle())


@pytest.mark.slow
def test_a_window_past_a_cap_on_the_process_is_refused(tmp_path):
    body = """
import resource, zarr
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, resource.RLIM_INFINITY))
array = zarr.create_array({}, shape=(2**22, 2**11), chunks=(2**17, 2**11), dtype="u1")
hl.Loader(array, 16, shuffle=hl.ChunkShuffle(2)).close()
try:
    hl.Loader(array, 16, shuffle=hl.ChunkShuffle())
except ValueError as error:
    assert "16 chunks at once, which take about 4,096.0 MiB" in str(error)
else:
    raise AssertionError
"""
    run_forked(tmp_path, body)


def test_a_huge_concat_makes_no_table_of_its_chunks():
    whole = hl.concat([np.broadcast_to(np.int64(7), 10**12), Blocks(count=1)])
    backwards = hl.subset(whole, slice(None, None, -1))
    tracemalloc.start()
    try:
        for source in whole, backwards:
            with pytest.raises(ValueError, match=r"limit of 2\^24"):
                hl.Loader(source, 2, shuffle=hl.ChunkShuffle())
        with hl.Loader(backwards, 2, cache_size=1) as loader:
            assert next(iter(loader)).tolist() == [99, 98]
        assert tracemalloc.get_traced_memory()[1] < 2**26
    finally:
        tracemalloc.stop()


def test_a_reversed_range_has_the_chunks_of_the_same_indices_in_an_array():
    source = Blocks(count=6, records=7)
    for which in range(41, -1, -1), range(30, 3, -4), range(40, 0, -9), range(3, 3, -1):
        expected = np.flatnonzero(np.diff([x // 7 for x in which], prepend=-1)).tolist()
        assert hl.subset(source, which).chunk_edges().tolist() == [*expected, len(which)]
