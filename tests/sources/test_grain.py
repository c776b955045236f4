"""Our sources and `loader.dataset()` inside Grain's own pipelines."""

import pickle
import threading
import time

import grain
import h5py
import jax
import numpy as np
import pytest

import hybrid_loader as hl
from tests import reference, views
from tests.helpers import Numbers, columns, failing, write_array_record
from tests.views import assert_same

NO_THREADS = grain.ReadOptions(0, 0)


@pytest.mark.slow
def test_sources_and_datasets_run_in_grains_workers(tmp_path):
    items, tokens = [b"%d" % i for i in range(6)], np.arange(10**6, dtype=np.int32)
    np.save(tmp_path / "tokens", tokens)
    mapped = np.load(tmp_path / "tokens.npy", mmap_mode="r")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.update(data := columns(22))
    with h5py.File(tmp_path / "a.h5") as file:
        sources = [
            hl.array_records(write_array_record(tmp_path / "a", items)),
            hl.windows(mapped, 3, 2),
            hl.windows(file["id"], 2),
        ]
        dataset = hl.Loader(file, 4, shuffle=True, seed=3).dataset()
        assert all(len(pickle.dumps(x)) < 5000 for x in [*sources, dataset])
        parents = [*(grain.MapDataset.source(source)[:6] for source in sources), dataset]
        pipeline = grain.experimental.ZipMapDataset(parents).to_iter_dataset(NO_THREADS)
        found = list(pipeline.mp_prefetch(grain.MultiprocessingOptions(2)))
    records, windows, pairs, batches = zip(*found, strict=True)
    assert list(records) == items
    assert_same(np.stack(windows), np.stack([tokens[2 * i : 2 * i + 3] for i in range(6)]))
    assert np.stack(pairs).tolist() == [[i, i + 1] for i in range(6)]
    assert_same(views.stack(batches), reference.batches(data, 4, 6, shuffle=True, seed=3))


@pytest.mark.parametrize("resident", [False, True])
def test_a_dataset_is_one_epoch_of_iterate_and_repeats_into_later_ones(resident):
    data = columns(10)
    dataset = hl.Loader(jax.device_put(data) if resident else data, 4, shuffle=True).dataset()
    assert isinstance(dataset, grain.MapDataset) and len(dataset) == 3
    assert_same(views.stack(list(dataset)), reference.batches(data, 4, 3, shuffle=True))
    assert_same(views.stack(list(dataset.repeat(3))), reference.batches(data, 4, 9, shuffle=True))
    assert_same([dataset[-1], dataset[1:][1]], [dataset[2]] * 2)


def test_grains_threads_overlap_no_more_reads_than_num_threads_allows():
    lock = threading.Lock()

    def hook(_):
        assert lock.acquire(blocking=False)
        time.sleep(0.001)
        lock.release()

    dataset = hl.Loader(Numbers(40, hook), 2).dataset()
    assert len(list(dataset.to_iter_dataset(grain.ReadOptions(8)))) == 20


def test_a_dataset_raises_or_skips_a_bad_record_as_the_loader_does():
    with pytest.raises(hl.RecordError, match="record 5 raised OSError"):
        hl.Loader(Numbers(8, failing(5)), 4).dataset()[1]
    with pytest.warns(UserWarning, match="record 5"):
        _, mask = hl.Loader(Numbers(8, failing(5)), 4, on_error="skip").dataset()[1]
    assert mask.tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"source": grain.MapDataset.range(4).to_iter_dataset(NO_THREADS)}, "a stream"),
        ({"source": grain.MapDataset.range(4).repeat()}, "an endless dataset"),
        ({"sharding": jax.devices()[0]}, "cannot be used with a sharding"),
        ({"transforms": [hl.DeviceMap(lambda batch, mask, key: batch)]}, "a DeviceMap"),
    ],
)
def test_what_cannot_be_a_dataset_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        hl.Loader(**{"source": np.arange(4), "batch_size": 2} | options).dataset()
