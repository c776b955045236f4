"""The chunk cache, seen through what zarr reads from its store."""

import collections
import os
import warnings
import weakref
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr

import hybrid_loader as hl
from tests import reference, views
from tests.helpers import failing

ROWS, CHUNKS = 50, 40
DATA = np.arange(ROWS * CHUNKS * 100, dtype=np.int32).reshape(-1, 100)
CHUNK_BYTES = DATA[:ROWS].nbytes


class Logged:
    """An array that logs each read, in a file for each process, and knows what is still held."""

    def __init__(self, array, folder, hook=None):
        self.array, self.folder, self.hook = array, folder, hook
        self.shape, self.dtype, self.chunks = array.shape, array.dtype, array.chunks
        self.attrs = array.attrs  # So that the cache holds the very rows that it gives.
        self.held, self.most_held = [], 0

    def __getitem__(self, which):
        for chunk in np.unique(np.arange(self.shape[0])[which] // self.chunks[0]).tolist():
            with open(Path(self.folder, f"{os.getpid()}.log"), "a") as log:
                print(chunk, file=log)
            if self.hook:
                self.hook(chunk)
        rows = np.array(self.array[which])
        self.held = [x for x in self.held if x() is not None] + [weakref.ref(rows)]
        self.most_held = max(self.most_held, len(self.held))
        return rows

    def __reduce__(self):
        return Logged, (self.array, self.folder, self.hook)

    def decodes(self):
        logs = Path(self.folder).glob("*.log")
        return collections.Counter(int(x) for log in logs for x in log.read_text().split())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return zarr.create_array(tmp_path_factory.mktemp("zarr"), data=DATA, chunks=(ROWS, 100))


@pytest.fixture
def logged(stored, tmp_path):
    return Logged(stored, tmp_path)


def one_epoch(source, **options):
    """Read by the caller, so that nothing of the next epoch is decoded."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with hl.Loader(source, 20, **{"num_threads": 0, "cache_size": 2} | options) as loader:
            rows = np.concatenate(list(loader))
    return rows, [str(warning.message) for warning in caught]


def test_a_shuffle_that_fits_decodes_each_chunk_once_for_all_epochs_and_passes(logged):
    with hl.Loader(logged, 20, shuffle=True, num_threads=4) as loader:
        views.assert_same(
            views.iterator(loader, 150), reference.batches(DATA, 20, 150, shuffle=True)
        )
        np.testing.assert_array_equal(loader.map(lambda batch: batch[:, 0]), DATA[:, 0])
        list(loader)
    assert logged.decodes() == dict.fromkeys(range(CHUNKS), 1)
    assert not any(chunk() is not None for chunk in logged.held)


def test_a_shuffle_that_does_not_fit_stays_right_and_warns_once(stored, tmp_path):
    logged = Logged(zarr.create_array({}, data=DATA[:400], chunks=(ROWS, 100)), tmp_path)
    rows, messages = one_epoch(logged, shuffle=True, chunk_memory=4.0 * CHUNK_BYTES)
    np.testing.assert_array_equal(rows, DATA[reference.indices(400, 20, 20, shuffle=True).ravel()])
    assert len(messages) == 1 and "hl.ChunkShuffle" in messages[0]
    assert logged.most_held <= 5


@pytest.mark.parametrize("transforms", [(), [np.copy]], ids=["in bulk", "by record"])
def test_data_in_order_holds_a_few_chunks(logged, transforms):
    rows, messages = one_epoch(logged, transforms=transforms)
    np.testing.assert_array_equal(rows, DATA)
    assert logged.decodes() == dict.fromkeys(range(CHUNKS), 1)
    assert logged.most_held <= 5 and not messages


@pytest.mark.parametrize(("memory", "most"), [(1000, 10), (5, 7), (1, 7)])
def test_a_chunk_shuffle_decodes_once_and_holds_its_window(logged, memory, most):
    options = {"shuffle": hl.ChunkShuffle(4), "chunk_memory": memory * CHUNK_BYTES}
    rows, messages = one_epoch(logged, **options)
    order = reference.by_chunks(0, 0, range(0, len(DATA) + 1, ROWS), 4, 20)
    np.testing.assert_array_equal(rows, DATA[order])
    assert logged.decodes().total() <= CHUNKS + 1  # And one for the first record.
    assert logged.most_held <= most
    assert ["window of chunks takes 0.1 MiB" in x for x in messages] == [True] * (memory < 4)


@pytest.mark.parametrize("transforms", [(), [np.copy]], ids=["in bulk", "by record"])
def test_a_chunk_across_two_lanes_is_decoded_once_within_two_windows(logged, transforms):
    rows, messages = one_epoch(logged, shuffle=hl.ChunkShuffle(6), transforms=transforms)
    order = reference.by_chunks(0, 0, range(0, len(DATA) + 1, ROWS), 6, 20)
    np.testing.assert_array_equal(rows, DATA[order])
    assert logged.decodes() == dict.fromkeys(range(CHUNKS), 1)
    assert logged.most_held <= 2 * 6 + 1 and not messages  # And one for the first record.


def test_chunks_that_are_never_read_to_their_end_do_not_pile_up(logged):
    with hl.Loader(
        hl.subset(logged, slice(None, None, 2)),
        10,
        shuffle=hl.ChunkShuffle(3),
        num_threads=0,
        cache_size=1,
    ) as loader:
        views.iterator(loader, 2 * len(loader))
    assert logged.most_held <= 3 * 3 + 1


@pytest.mark.slow
@pytest.mark.parametrize("shuffle", [False, True, hl.ChunkShuffle(4)], ids=str)
def test_workers_share_the_decoding(logged, shuffle):
    rows, _ = one_epoch(logged, shuffle=shuffle, num_workers=2)
    assert logged.decodes().total() <= CHUNKS + 1
    assert len(list(Path(logged.folder).glob("*.log"))) == 3
    np.testing.assert_array_equal(rows, one_epoch(logged, shuffle=shuffle)[0])


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_damaged_chunk_fails_at_its_first_step_or_is_skipped(stored, tmp_path, workers):
    logged = Logged(stored, tmp_path, failing(7))
    order = np.array(reference.by_chunks(0, 0, range(0, len(DATA) + 1, ROWS), 4, 20))
    first = int(np.argmax(order // ROWS == 7))
    options, taken = {"shuffle": hl.ChunkShuffle(4), "num_workers": workers}, []
    with hl.Loader(logged, 20, **options) as loader, pytest.raises(hl.RecordError) as caught:
        taken.extend(loader)
    assert (caught.value.index, len(taken)) == (order[first], first // 20)
    rows, (message,) = one_epoch(logged, on_error="skip", **options)
    np.testing.assert_array_equal(rows, DATA[order[order // ROWS != 7]])
    assert "bad disk" in message and logged.decodes()[7] < ROWS


@pytest.mark.parametrize(("length", "stride"), [(7, 1), (50, 50), (130, 33), (3, 120)])
@pytest.mark.parametrize("shuffle", [True, hl.ChunkShuffle(2)], ids=str)
def test_windows_are_cut_from_cached_chunks(logged, length, stride, shuffle):
    rows, _ = one_epoch(hl.windows(logged, length, stride), shuffle=shuffle)
    expected = [DATA[x : x + length] for x in range(0, len(DATA) - length + 1, stride)]
    np.testing.assert_array_equal(rows[rows[:, 0, 0].argsort()], expected)
    assert logged.decodes().total() <= (CHUNKS if shuffle is True else 1.3 * CHUNKS)


def test_columns_whose_chunks_differ_are_shuffled_by_those_of_the_widest(stored):
    labels = zarr.create_array({}, data=np.arange(len(DATA), dtype=np.int32), chunks=(700,))
    loader = hl.Loader({"x": stored, "y": labels}, 20, shuffle=hl.ChunkShuffle(4))
    batches, _ = views.iterator(loader, len(loader))
    order = reference.by_chunks(0, 0, range(0, len(DATA) + 1, ROWS), 4, 20)
    assert batches["y"].ravel().tolist() == order == (batches["x"][..., 0].ravel() // 100).tolist()


def test_a_zarr_group_is_a_dict_of_columns():
    group = zarr.create_group({})
    group["x"], group["inner/y"] = DATA[:4], DATA[:4, 0]
    views.assert_same(next(iter(hl.Loader(group, 4))), {"x": DATA[:4], "inner": {"y": DATA[:4, 0]}})


def test_hdf5_that_is_open_for_writing_gives_what_was_written_since(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        array = file.create_dataset("x", data=np.zeros(8, np.int32), chunks=4, compression="gzip")
        loader = hl.Loader(array, 8, shuffle=True, num_threads=0)
        assert not next(iter(loader)).any()
        array[:] = 1
        assert next(iter(loader)).all()


def test_a_transform_cannot_change_a_cached_chunk(tmp_path):
    def spoil(record):
        record += 1
        return record

    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=DATA[:8], chunks=(4, 100), compression="gzip")
    with h5py.File(tmp_path / "a.h5") as file:
        loader = hl.Loader(file["x"], 8, shuffle=True, transforms=[spoil])
        for _ in range(2):
            np.testing.assert_array_equal(np.sort(next(iter(loader)), 0), DATA[:8] + 1)
