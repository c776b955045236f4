import collections
import tracemalloc

import grain
import h5py
import jax
import numpy as np
import pytest
import scipy.sparse
from PIL import Image

import hybrid_loader as hl
from tests import reference, views
from tests.helpers import Numbers, columns, records
from tests.views import assert_same

Pair = collections.namedtuple("Pair", "x y")
GRID = np.arange(60).reshape(10, 6)


def epoch(loader):
    return jax.tree.map(lambda *batches: np.concatenate(batches), *loader)


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.asfortranarray(GRID), np.int32),
        (GRID[::-2, ::3], np.int32),
        (np.broadcast_to(GRID[0], (10, 6)), np.int32),
        (np.frombuffer(GRID.tobytes(), int), np.int32),
        (GRID.astype(">i2"), np.int16),
        (GRID.astype(">f8"), np.float32),
        (GRID.astype(np.uint64), np.uint32),
        (GRID % 2 == 0, bool),
        (GRID.astype(np.float16), np.float16),
        (GRID.astype(jax.dtypes.bfloat16), jax.dtypes.bfloat16),
        (GRID * 1j, np.complex64),
        (GRID[:1], np.int32),
        (GRID[:, :0], np.int32),
    ],
)
def test_ordinary_arrays_just_work_as_columns_and_as_records(array, dtype):
    expected = reference.batches(array.astype(dtype), 4, 3, shuffle=True)
    for source in array, list(array):
        loader = hl.Loader(source, 4, shuffle=True)
        assert_same(views.iterator(loader, 3), expected)
    assert_same(views.scan(loader, 3), expected)


@pytest.mark.slow
def test_odd_arrays_survive_the_trip_to_a_worker_and_back():
    big = np.arange(40_000).reshape(100, 400) % 100
    data = {
        "fortran": np.asfortranarray(big.astype(np.int32)),
        "strided": big.astype(np.int32)[::-1, ::2],
        "broadcast": np.broadcast_to(big[0].astype(np.int32), (100, 400)),
        "big-endian": big.astype(">f4"),
        "bfloat16": big.astype(jax.dtypes.bfloat16),
        "text": np.array([f"é{i}" for i in range(100)]),
    }
    with hl.Loader(data, 7, num_workers=1) as loader:
        for name, found in epoch(loader).items():
            np.testing.assert_array_equal(found, data[name])


def test_records_keep_their_pytree():
    def record(i):
        picture = Image.fromarray(np.full((2, 3), i, np.uint8))
        inner = collections.UserDict(flag=i > 0, tokens=[i, i + 1], grid=[[0.5 * i], [1.0]])
        return {"pair": Pair(i, (picture,)), "inner": inner, "list": [np.ones(1, "i1"), 2.0]}

    batch, _ = views.scan(hl.Loader([record(0), record(1)], 2), 1)
    expected = {
        "pair": Pair(np.int32([[0, 1]]), (np.uint8([[[[0] * 3] * 2, [[1] * 3] * 2]]),)),
        "inner": {
            "flag": np.array([[False, True]]),
            "tokens": np.int32([[[0, 1], [1, 2]]]),
            "grid": np.float32([[[[0], [1]], [[0.5], [1]]]]),
        },
        "list": [np.ones((1, 2, 1), "i1"), np.float32([[2, 2]])],
    }
    assert_same(batch, expected)


def test_columns_may_be_tuples_lists_or_files_of_arrays(tmp_path):
    data = columns(7)
    np.savez(tmp_path / "data.npz", **data)
    assert_same(epoch(hl.Loader(np.load(tmp_path / "data.npz"), 3)), data)
    assert_same(epoch(hl.Loader({name: list(x) for name, x in data.items()}, 3)), data)
    assert_same(epoch(hl.Loader(tuple(records(data)), 3)), data)
    pair = Pair(data["x"], data["id"])
    assert_same(epoch(hl.Loader(Pair(data["x"], data["id"].tolist()), 3)), pair)


def test_a_data_frame_is_read_by_position():
    frame = pytest.importorskip("pandas").DataFrame({"a": [5, 6, 7], "s": list("xyz")}, [9, 2, 4])
    found = epoch(hl.Loader(frame, 2))
    assert (found["a"].tolist(), found["s"].tolist()) == ([5, 6, 7], ["x", "y", "z"])


def test_strings_and_bytes_pass_through_the_iterator_whole():
    source = [{"b": b"a\0\0", "s": "é\0", "l": ["x", "y"]}, {"b": b"", "s": "two", "l": ["z", ""]}]
    (batch,) = hl.Loader(source, 3)
    assert batch["b"].dtype == object
    assert {name: x.tolist() for name, x in batch.items()} == {
        name: [record[name] for record in source] for name in "bsl"
    }


def test_getitems_is_used_where_it_exists():
    class Bulk(Numbers):
        def __getitems__(self, indices):
            return [np.int32(index) for index in indices]

    source = Bulk(30)
    assert epoch(hl.Loader(source, 4)).tolist() == list(range(30))
    assert source.reads == []


@pytest.mark.parametrize("collated", [np.int32, lambda x: (np.int32(x),), lambda x: {"i": x}])
def test_a_getitems_that_collates_is_passed_over(collated):
    class Collating(Numbers):
        def __getitems__(self, indices):
            return collated(indices)

    assert epoch(hl.Loader(Collating(9), 2)).tolist() == list(range(9))


def test_getitems_gets_one_batch_or_one_index_through_the_wrappers():
    calls = []

    class Bulk(Numbers):
        def __getitems__(self, indices):
            calls.append(indices)
            return list(map(np.int32, indices))

    source = hl.mapped(hl.subset(Bulk(20), slice(8, None)), np.negative)
    assert epoch(hl.Loader(source, 4, num_threads=0)).tolist() == list(range(-8, -20, -1))
    batches = np.arange(8, 20).reshape(3, 4).tolist()
    assert calls[:4] == [[8], *batches]


def test_a_dataset_that_fills_one_buffer_gives_right_batches():
    class Reusing(Numbers):
        buffer = np.zeros(1, np.int32)

        def __getitem__(self, index):
            self.buffer[0] = index
            return self.buffer

    assert epoch(hl.Loader(Reusing(9), 4)).ravel().tolist() == list(range(9))


def test_huge_rows_of_a_file_are_not_read_for_a_transform_that_cuts_them(tmp_path):
    with open(tmp_path / "rows", "wb") as file:
        file.truncate(2**32)
    rows = np.memmap(tmp_path / "rows", np.uint8, "r", shape=(32, 2**27))
    tracemalloc.start()
    found = epoch(hl.Loader(rows, 16, transforms=[lambda row: row[:3]]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert found.shape == (32, 3) and peak < 2**25


def test_the_constructor_reads_one_record_and_init_state_none():
    source = Numbers(100)
    hl.Loader(source, 4).init_state()
    assert source.reads == [0]


def test_pytorch_datasets_and_tensors(workers):
    torch = pytest.importorskip("torch")
    x = torch.arange(30_000.0).reshape(10, -1)
    tensors = x, torch.arange(10), torch.ones(10, dtype=torch.bfloat16)
    subset = torch.utils.data.Subset(torch.utils.data.TensorDataset(*tensors), [7, 2, 5])
    expected = x.numpy()[[7, 2, 5]], np.int32([7, 2, 5]), np.ones(3, jax.dtypes.bfloat16)
    with hl.Loader(subset, 2, num_workers=workers) as loader:
        assert_same(epoch(loader), expected)
    assert_same(
        epoch(hl.Loader(subset, 2, collate=torch.utils.data.default_collate)), list(expected)
    )
    named = hl.Loader([(1, "a"), (2, "b")], 2, collate=torch.utils.data.default_collate)
    assert epoch(named)[1].tolist() == ["a", "b"]
    assert_same(epoch(hl.Loader({"x": x.clone().requires_grad_()}, 4)), {"x": x.numpy()})


def test_hugging_face_datasets_in_their_default_format(workers):
    datasets = pytest.importorskip("datasets")
    images = [np.full((4, 4, 3), i, np.uint8) for i in range(5)]
    given = {"image": [*map(Image.fromarray, images)], "ids": [[i, 9] for i in range(5)]}
    dataset = datasets.Dataset.from_dict(given | {"text": list("abcde")})
    with hl.Loader(dataset, 2, num_workers=workers) as loader:
        found = epoch(loader)
    assert_same(epoch(hl.Loader({"ids": dataset["ids"]}, 2))["ids"], np.int32(given["ids"]))
    with pytest.raises(TypeError, match="one split of a dataset"):
        hl.Loader(datasets.DatasetDict(train=dataset), 2)
    assert found.pop("text").tolist() == list("abcde")
    assert_same(found, {"image": np.stack(images), "ids": np.int32(given["ids"])})
    assert_same(
        views.scan(hl.Loader(dataset.select_columns("ids"), 5), 1)[0]["ids"][0], found["ids"]
    )


def test_h5py_with_repeated_and_unsorted_indices(tmp_path, workers):
    data = columns(20)
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update(data)
        file["group/id"] = data["id"]
    data["group"] = {"id": data["id"]}
    with h5py.File(tmp_path / "data.h5") as file:
        with hl.Loader(file, 8, replace=True, num_workers=workers) as loader:
            assert_same(views.scan(loader, 7), reference.batches(data, 8, 7, replace=True))
        assert_same(epoch(hl.Loader(hl.windows(file["id"], 18), 2))[2], data["id"][2:])


@pytest.mark.parametrize(("length", "stride"), [(1, 1), (4, 3), (3, 5), (20, 1)])
def test_windows_are_slices(length, stride):
    series = columns(20)["x"]
    expected = np.stack([series[i : i + length] for i in range(0, 21 - length, stride)])
    assert_same(epoch(hl.Loader(hl.windows(series, length, stride), 3)), expected)
    doubled = hl.Loader(
        {"w": hl.windows(series, length, stride)}, 3, transforms=[lambda r: 2 * r["w"]]
    )
    assert_same(epoch(doubled), 2 * expected)


@pytest.mark.parametrize(("length", "stride"), [(0, 1), (21, 1), (2, 0)])
def test_windows_that_cannot_be_are_refused(length, stride):
    with pytest.raises(ValueError, match=r"(length|stride) must be"):
        hl.windows(np.arange(20), length, stride)


def test_a_token_file_larger_than_memory_is_never_copied(tmp_path, workers):
    size, stride, skipped = 2**37, 2**34, 3  # 256 GiB, nearly all of it a hole.
    with open(tmp_path / "tokens", "wb") as file:
        file.truncate(2 * size)
        for number in range(8):
            file.seek(2 * (skipped + number * stride))
            file.write(np.uint16([number, 7]).tobytes())
    tokens = np.memmap(tmp_path / "tokens", np.uint16, "r")[skipped:]
    tracemalloc.start()
    with hl.Loader(hl.windows(tokens, 3, stride), 4, num_workers=workers) as loader:
        assert epoch(loader).tolist() == [[number, 7, 0] for number in range(8)]
    with hl.Loader(hl.windows(tokens, 3), 4, shuffle=True, cache_size=2) as loader:
        assert next(iter(loader)).shape == (4, 3)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2**25


def test_a_slice_of_a_grain_dataset_never_leaks():
    split = grain.MapDataset.range(100).shuffle(3)[:10]
    loader = hl.Loader(split, 4, shuffle=True, remainder="wrap")
    assert set(views.iterator(loader, 30)[0].ravel()) == {split[i] for i in range(10)}


def test_a_filtered_record_is_a_masked_row():
    loader = hl.Loader(grain.MapDataset.range(7).filter(lambda i: i % 3), 4, pad_value=-1)
    batches, masks = views.iterator(loader, 2)
    assert batches.tolist() == [[-1, 1, 2, -1], [4, 5, -1, -1]]
    np.testing.assert_array_equal(masks, batches >= 0)


def test_an_endless_dataset_is_read_in_order():
    dataset = grain.MapDataset.range(7).shuffle(1).repeat()
    loader = hl.Loader(dataset, 4, cache_size=2)
    for step in 0, 2**30:
        batches, _ = views.iterator(loader, 5, loader.init_state(step=step))
        assert batches.ravel().tolist() == [dataset[4 * step + i] for i in range(20)]


@pytest.mark.parametrize("stream", [False, True])
def test_elements_that_are_batches_already(stream):
    dataset = grain.MapDataset.range(10).map(lambda i: {"i": i}).batch(4)
    source = dataset.to_iter_dataset(grain.ReadOptions(0, 0)) if stream else dataset
    loader = hl.Loader(source, None, pad_value=-1, transforms=[hl.BatchMap(lambda b: 2 * b["i"])])
    batches, masks = views.scan(loader, 3)
    assert batches.ravel().tolist() == [*range(0, 20, 2), -1, -1]
    np.testing.assert_array_equal(masks, batches >= 0)
    assert (loader.batch_size, [len(batch) for batch in loader]) == (4, [4, 4, 2])


def test_a_batch_longer_than_the_first_is_an_error():
    with pytest.raises(hl.RecordError, match="record 1: it has 3 rows, but the first batch has 2"):
        list(hl.Loader([np.ones(2), np.ones(3)], None))


def test_a_dataset_whose_shape_describes_a_record_is_not_an_array():
    source = Numbers(20)
    source.shape, source.dtype = (8,), np.dtype(np.int32)
    assert epoch(hl.Loader(source, 4)).tolist() == list(range(20))


def test_a_sparse_matrix_gives_dense_rows():
    expected = reference.batches(GRID.astype(np.int32), 4, 3, shuffle=True)
    assert_same(
        views.iterator(hl.Loader(scipy.sparse.csr_matrix(GRID), 4, shuffle=True), 3), expected
    )


def test_an_endless_dataset_stays_endless_when_batched_but_not_when_cut():
    endless = grain.MapDataset.range(10).repeat()
    assert hl.Loader(endless.batch(8192), None).num_records is None
    assert hl.Loader(endless[:25], 5).num_records == 25
