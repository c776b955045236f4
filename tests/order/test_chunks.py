"""The order of a ChunkShuffle."""

import jax.numpy as jnp
import numpy as np
import pytest

import hybrid_loader as hl
from hybrid_loader._order.chunks import ChunkOrder
from hybrid_loader._order.words import split_seed
from tests import reference, views
from tests.helpers import Numbers


def locate(edges, window, batch_size, steps, remainder="pad", seed=0):
    edges = np.array(edges, np.int64)
    order = ChunkOrder(int(edges[-1]), batch_size, True, remainder, edges=edges, window=window)
    steps, rows = np.array(steps, np.uint32), np.arange(batch_size, dtype=np.uint32)
    located = order.locate(split_seed(seed), steps, rows)
    return np.where(located.mask, located.indices, -1)


@pytest.mark.parametrize("remainder", ["pad", "drop", "wrap"])
def test_each_record_comes_once_an_epoch_as_in_plain_python(remainder):
    rng = np.random.default_rng(0)
    for seed in range(60):
        edges = np.cumsum([0, *rng.integers(1, 30, rng.integers(1, 12))]).tolist()
        window, batch_size = rng.integers(1, 13, 2).tolist()
        size, expected = edges[-1], []
        if remainder == "drop" and size < batch_size:
            continue
        for epoch in range(3):
            first_row = len(expected) % batch_size
            records = reference.by_chunks(seed, epoch, edges, window, batch_size, first_row)
            assert sorted(records) == list(range(size))
            if remainder == "pad":
                records += [-1] * (-size % batch_size)
            expected += records[: size - size % batch_size] if remainder == "drop" else records
        steps = len(expected) // batch_size
        found = locate(edges, window, batch_size, range(steps), remainder, seed)
        assert found.ravel().tolist() == expected[: found.size]


def test_a_batch_draws_on_a_window_of_chunks_and_each_host_on_its_own():
    chunks = locate(np.arange(65) * 100, 8, 32, range(200)) // 100
    assert {len(set(batch)) for batch in chunks.tolist()} == {8}
    by_host = [set(rows.ravel()) for rows in np.split(chunks, 4, axis=1)]
    assert sorted(chunk for own in by_host for chunk in own) == list(range(64))


def test_a_late_step_of_a_huge_source_is_found_without_reading():
    source = Numbers(10**13)
    loader = hl.Loader(source, 4, shuffle=hl.ChunkShuffle(2, size=10**10), num_threads=0)
    batches = loader.iterate(loader.init_state(step=2 * 10**9), steps=1)
    next(batches)
    assert len(source.reads) < 2000
    first = np.array(source.reads[1:5])
    assert len(set(first)) == 4 and len(set(first // 10**10)) == 2


def test_a_checkpoint_of_other_chunks_is_refused_by_name():
    def make(shuffle):
        return hl.Loader(np.arange(40), 4, shuffle=shuffle)

    saved = make(hl.ChunkShuffle(2, size=5)).iterate().get_state()
    others = {"window": hl.ChunkShuffle(3, size=5), "chunks": hl.ChunkShuffle(2, size=4)}
    for name, shuffle in {**others, "shuffle": True}.items():
        with pytest.raises(ValueError, match=f"another order: {name} was"):
            make(shuffle).load_state(saved)


def test_resident_data_has_the_same_order():
    loader = hl.Loader(jnp.arange(12), 4, shuffle=hl.ChunkShuffle(2, size=3))
    expected = reference.by_chunks(0, 0, [0, 3, 6, 9, 12], 2, 4)
    assert views.scan(loader, 3)[0].ravel().tolist() == expected


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (9, {"shuffle": hl.ChunkShuffle()}, "needs a size"),
        (9, {"shuffle": hl.ChunkShuffle}, "is a class"),
        (9, {"shuffle": hl.ChunkShuffle(0, size=2)}, "window must be from 1"),
        (9, {"shuffle": hl.ChunkShuffle(size=2.5)}, "size must be an integer"),
        (9, {"shuffle": hl.ChunkShuffle(size=2), "replace": True}, "refuses replace"),
        (9, {"chunk_memory": -1}, "chunk_memory must be from 0"),
        (10**12, {"shuffle": hl.ChunkShuffle(size=2)}, "size of at least 59605"),
    ],
)
def test_bad_options_are_refused(size, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hl.Loader(Numbers(size), 4, **options)
