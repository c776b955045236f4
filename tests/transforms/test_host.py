import grain
import jax
import numpy as np
import pytest

import hybrid_loader as hl
from tests import views
from tests.helpers import columns
from tests.views import assert_same


class Double(grain.transforms.Map):
    def map(self, element):
        return 2 * element


class AddIndex(grain.transforms.MapWithIndex):
    def map_with_index(self, index, element):
        return element + 1000 * index


class NotSix(grain.transforms.Filter):
    def filter(self, element):
        return element != 6


class Noise(grain.transforms.RandomMap):
    def random_map(self, element, rng):
        return {"id": element, "noise": rng.random()}


def test_transforms_run_in_the_order_given():
    transforms = [Double(), NotSix(), AddIndex(), lambda x: x + 1, hl.BatchMap(np.negative)]
    batches, masks = views.iterator(hl.Loader(np.arange(1, 6), 3, transforms=transforms), 2)
    assert batches.tolist() == [[-3, -1005, 0], [-3009, -4011, 0]]
    np.testing.assert_array_equal(masks, batches != 0)


def noise_by_record(loader):
    (batch,) = loader
    return batch["noise"][np.argsort(batch["id"])]


@pytest.mark.slow
def test_random_map_is_keyed_on_seed_epoch_and_record():
    loader = hl.Loader(range(20), 20, transforms=[Noise()])
    first, second = noise_by_record(loader), noise_by_record(loader)
    other_seed = noise_by_record(hl.Loader(range(20), 20, seed=1, transforms=[Noise()]))
    assert len({*first, *second, *other_seed}) == 60
    with hl.Loader(range(20), 20, shuffle=True, transforms=[Noise()], num_workers=2) as shuffled:
        assert_same([noise_by_record(shuffled), noise_by_record(shuffled)], [first, second])
    wrapped = hl.Loader(range(20), 8, remainder="wrap", transforms=[Noise()])
    assert_same(views.iterator(wrapped, 5)[0]["noise"].ravel(), np.concatenate([first, second]))
    assert_same(np.asarray(wrapped.map(lambda batch: batch["noise"])), first)


def test_random_map_is_keyed_on_the_draw_with_replace():
    batches, _ = views.iterator(hl.Loader(range(1), 8, replace=True, transforms=[Noise()]), 5)
    assert len(set(batches["noise"].ravel())) == 40


def test_collate_gets_the_real_records_of_one_batch():
    seen = []

    def collate(records):
        seen.append(records)
        return {"padded": [[*record, *[0] * (3 - len(record))] for record in records]}

    source = [[1], [2, 2], [3, 3, 3], [4], [5, 5]]
    loader = hl.Loader(source, 2, collate=collate, cache_size=3, num_threads=0)
    assert views.iterator(loader, 3)[0]["padded"].sum(axis=2).tolist() == [[1, 4], [9, 4], [10, 0]]
    assert seen[-3:] == [source[:2], source[2:4], source[4:]]


def test_batch_map_sees_real_rows_in_their_own_dtype():
    def shrink(batch):
        assert batch.dtype == np.int64 and batch.all()
        return batch >> 40

    loader = hl.Loader(np.arange(1, 6) << 40, 4, transforms=[hl.BatchMap(shrink)])
    assert_same(views.iterator(loader, 2)[0], np.int32([[1, 2, 3, 4], [5, 0, 0, 0]]))


def test_transforms_that_write_in_place_leave_the_columns_alone():
    def clear(item):
        item["x"] *= 0
        return item

    data = columns(9)
    for transform in clear, hl.BatchMap(clear):
        assert not any(batch["x"].any() for batch in hl.Loader(data, 4, transforms=[transform]))
    assert_same(data, columns(9))


def test_jax_columns_with_a_host_transform_are_copied_to_the_host():
    (batch,) = hl.Loader(jax.numpy.arange(3), 3, transforms=[Double()])
    assert (type(batch), batch.tolist()) == (np.ndarray, [0, 2, 4])


def test_code_that_assigns_into_records_leaves_the_source_alone():
    def double(record):
        record["x"] *= 2
        record["n"] = record.pop("n") * 2
        return record

    def collate(batch):
        return jax.tree.map(lambda *leaves: np.stack(leaves), *map(double, batch))

    source = [{"x": np.ones(1), "n": 1} for _ in range(4)]
    for options in {"transforms": [double]}, {"collate": collate}:
        batches, _ = views.iterator(hl.Loader(source, 4, **options), 3)
        assert {*batches["x"].ravel(), *batches["n"].ravel()} == {2}
    pipeline = grain.MapDataset.source([{"x": 1, "n": 1}])
    assert views.iterator(hl.Loader(pipeline, 1, transforms=[double]), 3)[0]["n"].max() == 2


@pytest.mark.filterwarnings("ignore:on_error")
def test_collate_gets_fresh_records_when_it_is_tried_again():
    def collate(records):
        for record in records:
            record *= 2
            assert record.all()
        return np.concatenate(records)

    source = grain.MapDataset.source([1, 1, 0, 1]).map(lambda i: np.array([i]))
    assert next(iter(hl.Loader(source, 4, collate=collate, on_error="skip"))).tolist() == [2, 2, 2]
