"""Both views give the batches of plain NumPy indexing."""

import concurrent.futures
import dataclasses

import grain
import jax
import numpy as np
import pytest

import hybrid_loader as hl
from hybrid_loader._engine import reading
from tests import reference, views
from tests.helpers import BATCH, SIZE, Numbers, columns, records
from tests.views import assert_same


def random_case(number):
    rng = np.random.default_rng(number)
    size, remainder = int(rng.integers(1, 60)), ["pad", "drop", "wrap"][number % 3]
    batch_size = int(rng.integers(1, size + 1 if remainder == "drop" else 20))
    order = {"shuffle": number % 4 > 0, "seed": int(rng.integers(2**32)), "remainder": remainder}
    return size, batch_size, order | {"replace": number % 7 == 6}, int(rng.integers(1, 9))


@pytest.mark.parametrize("number", range(15))
def test_batches_depend_on_neither_view_nor_cache_nor_threads(number):
    size, batch_size, order, cache_size = random_case(number)
    data = columns(size)
    source = [data, records(data), jax.device_put(data), data, data][number % 5]
    loader = hl.Loader(source, batch_size, cache_size=cache_size, num_threads=number % 4, **order)
    steps = 2 * len(loader) + 1
    expected = reference.batches(data, batch_size, steps, **order)
    for view in views.ALL:
        assert_same(view(loader, steps), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("num_workers", "num_threads"), [(1, 0), (2, 2)])
def test_batches_do_not_depend_on_workers(num_workers, num_threads):
    data = columns(500)
    options = {"num_workers": num_workers, "num_threads": num_threads, "cache_size": 3}
    with hl.Loader(data, 64, shuffle=True, **options) as loader:
        for view in views.ALL:
            assert_same(view(loader, 20), reference.batches(data, 64, 20, shuffle=True))


@pytest.mark.parametrize("number", range(60))
def test_a_for_loop_gives_each_record_once_an_epoch(number):
    size, batch_size, order, cache_size = random_case(number)
    order["replace"] = False
    loader = hl.Loader(np.arange(size), batch_size, cache_size=cache_size, **order)
    epochs = [np.concatenate(list(loader)) for _ in range(3)]
    expected = reference.indices(size, batch_size, 3 * len(loader), **order)
    np.testing.assert_array_equal(np.concatenate(epochs), expected[expected >= 0])
    if order["remainder"] == "wrap":
        epochs = np.concatenate(epochs)[: 3 * size].reshape(3, size)
    kept = size - size % batch_size if order["remainder"] == "drop" else size
    assert [(len(epoch), len(set(epoch))) for epoch in epochs] == [(kept, kept)] * 3


def test_the_epoch_counts_up_and_can_be_set():
    loader = hl.Loader(np.arange(20), 20, shuffle=True)
    (first,), (second,) = loader, loader
    assert loader.epoch == 2
    assert not np.array_equal(first, second)
    loader.epoch = 1
    np.testing.assert_array_equal(next(iter(loader)), second)


@pytest.mark.parametrize("resident", [False, True])
def test_pad_value_fills_masked_rows_by_key(view, resident):
    data = {"image": np.ones((3, 2), np.uint8), "y": {"a": np.ones(3), "b": np.ones(3, np.int32)}}
    source = jax.device_put(data) if resident else data
    batch, _ = view(hl.Loader(source, 4, pad_value={"y": {"a": np.nan, "b": -1}}), 1)
    assert batch["image"][0, 3].tolist() == [0, 0]
    assert np.isnan(batch["y"]["a"][0, 3])
    assert batch["y"]["b"].tolist() == [[1, 1, 1, -1]]


def test_an_old_state_replays_the_same_batches(view):
    data = columns(23)
    loader = hl.Loader(data, 4, shuffle=True, cache_size=3)
    _, _, state = loader.scan(views.emit, None, loader.init_state(), steps=4)
    expected = reference.batches(data, 4, range(4, 15), shuffle=True)
    assert_same(view(loader, 11, state), expected)
    assert_same(view(loader, 11, state), expected)


def test_the_in_jit_view_goes_on_from_an_iterator_without_reading_again(monkeypatch):
    monkeypatch.setattr(reading, "_CALLER_SECONDS", 0)  # Or the clock decides how much is read.
    source = Numbers(1000)
    loader = hl.Loader(source, 4, cache_size=5, num_threads=0)
    batches = loader.iterate()
    for _ in range(7):
        next(batches)
    assert int(batches.state.step) == 7
    np.testing.assert_array_equal(views.scan(loader, 20, batches.state)[0].ravel(), range(28, 108))
    assert source.reads[1:] == list(range(len(source.reads) - 1)) and len(source.reads) <= 121


@pytest.mark.parametrize("kind", ["host", "resident", "transformed"])
def test_stacks_are_the_same_steps_stacked(kind):
    data = columns(SIZE)
    noise = hl.DeviceMap(lambda b, mask, key: {**b, "n": jax.random.bits(key, mask.shape)})
    source = jax.device_put(data) if kind == "resident" else data
    transforms = [noise] * (kind == "transformed")
    loader = hl.Loader(source, BATCH, shuffle=True, cache_size=3, transforms=transforms)
    stacks = loader.stacks(5, loader.init_state(step=2), steps=13)
    taken = list(stacks)
    assert [len(masks) for _, masks in taken] == [5, 5, 3]
    assert int(stacks.state.step) == 15
    joined = jax.tree.map(lambda *parts: np.concatenate(parts), *taken)
    assert_same(joined, views.scan(loader, 13, loader.init_state(step=2)))


@pytest.mark.parametrize("cache_size", [1, 4])
def test_writing_to_a_batch_changes_nothing_else(cache_size):
    data = np.arange(8 * 2**15, dtype=np.int32).reshape(8, -1)
    original, loader = data.copy(), hl.Loader(data, 2, cache_size=cache_size)
    kept = []
    for _ in range(3):
        for batch, mask in loader.iterate(steps=12):
            kept.append(batch.copy())
            batch[:], mask[:] = -1, False
    np.testing.assert_array_equal(np.concatenate(kept), np.tile(original, (9, 1)))
    np.testing.assert_array_equal(data, original)


@pytest.mark.parametrize("cache_size", [1, 2])
def test_a_kept_batch_outlives_the_reuse_of_block_memory(cache_size):
    data = np.arange(40 * 2**15, dtype=np.int32).reshape(40, -1)
    with hl.Loader(data, 2, cache_size=cache_size) as loader:
        views_of_batches = [batch[1:] for batch in loader]
    np.testing.assert_array_equal(np.concatenate(views_of_batches), data[1::2])


def test_the_spec_and_zeros_describe_a_batch_after_all_transforms():
    scale = hl.DeviceMap(lambda batch, mask, key: {"pixels": batch["image"] / 255})
    loader = hl.Loader(columns(9), 4, transforms=[scale])
    assert loader.element_spec == {"pixels": jax.ShapeDtypeStruct((4, 3, 2), np.float32)}
    assert_same(jax.device_get(loader.zeros()), {"pixels": np.zeros((4, 3, 2), np.float32)})
    assert (loader.num_records, loader.batch_size, loader.steps_per_epoch) == (9, 4, 3)


def test_iterators_are_grain_iterators_of_numpy_arrays():
    loader = hl.Loader(columns(9), 4)
    for batches in iter(loader), loader.iterate(), loader.stacks(2):
        assert isinstance(batches, grain.DatasetIterator)
        assert {type(leaf) for leaf in jax.tree.leaves(next(batches))} == {np.ndarray}
        batches.close()
        with pytest.raises(ValueError, match="iterator is closed"):
            next(batches)


@pytest.mark.parametrize(
    ("kind", "workers"),
    [("host", 0), ("resident", 1), pytest.param("host", 1, marks=pytest.mark.slow)],
)
def test_several_threads_each_get_the_right_batches(kind, workers):
    data = columns(101)
    source = jax.device_put(data) if kind == "resident" else data
    with hl.Loader(source, 8, shuffle=True, cache_size=2, num_workers=workers) as loader:

        def run(seed):
            view = [views.iterator, views.scan][seed % 2]
            return view(loader, 60, loader.init_state(jax.random.key(seed // 4)))

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            for seed, found in enumerate(pool.map(run, range(8))):
                assert_same(found, reference.batches(data, 8, 60, shuffle=True, seed=seed // 4))


def test_a_state_of_a_twin_loader_never_brings_its_data_along():
    train, test = hl.Loader(np.arange(40), 4), hl.Loader(100 + np.arange(40), 4)
    _, _, state = train.next(train.init_state())
    assert test.next(state)[0].tolist() == [104, 105, 106, 107]


@pytest.mark.parametrize("stops", [(None, None, None), (3, 7, 12)])
def test_whoever_shares_a_block_never_sees_what_an_iterator_wrote(stops):
    data, rng = np.arange(200, dtype=np.int32), np.random.default_rng(0)
    loader = hl.Loader(data, 2, cache_size=5)
    iterators, saved = [loader.iterate(steps=x) for x in stops], loader.iterate().get_state()
    for _ in range(600):
        number = rng.integers(3)
        batches, stop = iterators[number], stops[number]
        if rng.random() < 0.2 or batches.get_state()["step"] == stop:
            batches.set_state(saved | {"step": int(rng.integers(stop or 15))})
        step = batches.get_state()["step"]
        batch = loader.next(batches.state)[0] if rng.random() < 0.2 else next(batches)[0]
        assert batch.tolist() == [2 * step % 200, 2 * step % 200 + 1]
        if isinstance(batch, np.ndarray):
            batch[:] = -1


def test_an_iterator_that_ended_leaves_alone_a_block_that_another_still_reads():
    loader = hl.Loader(np.arange(40), 2, cache_size=20)
    short, long = loader.iterate(steps=2), loader.iterate()
    next(long)
    list(short)
    for batch, _ in loader.iterate(loader.init_state(step=2), steps=3):
        batch[:] = -1
    assert [next(long)[0][0] for _ in range(5)] == [2, 4, 6, 8, 10]


def test_a_new_seed_or_a_close_takes_effect_in_the_middle_of_a_block():
    loader = hl.Loader(np.arange(100), 2, shuffle=True, cache_size=50)
    batches, other = loader.iterate(), iter(hl.Loader(np.arange(100), 2, cache_size=50))
    next(batches), next(other)
    batches.set_state(batches.get_state() | {"seed": 5})
    expected = reference.indices(100, 2, range(1, 4), shuffle=True, seed=5)
    np.testing.assert_array_equal([next(batches)[0] for _ in range(3)], expected)
    loader.close(), other.close()
    for closed, what in (batches, "loader"), (other, "iterator"):
        with pytest.raises(ValueError, match=f"{what} is closed"):
            next(closed)


def test_threads_that_share_an_iterator_get_each_batch_once():
    batches = iter(hl.Loader(np.arange(20_001), 2, cache_size=300))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        taken = [batch for share in pool.map(list, [batches] * 4) for batch in share]
    np.testing.assert_array_equal(np.sort(np.concatenate(taken)), np.arange(20_001))


@pytest.mark.parametrize(
    ("size", "order"),
    [
        *((size, {"remainder": x}) for size in (1001, 100_001) for x in ("pad", "wrap")),
        (1001, {"remainder": "drop"}),
        (100_001, {"replace": True}),
    ],
)
def test_a_long_run_keeps_to_the_order(size, order):
    loader = hl.Loader(
        np.arange(1, size + 1), 100, shuffle=True, cache_size=7, pad_value=0, **order
    )
    found, masks = views.iterator(loader, 2500)
    steps = range(0, 2500, 13)
    expected = reference.indices(size, 100, steps, shuffle=True, **order)
    np.testing.assert_array_equal(found[steps], expected + 1)
    np.testing.assert_array_equal(masks, found > 0)


def test_a_batch_of_the_users_own_class_is_built_at_its_step():
    built = []

    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Batch:
        x: np.ndarray

        def __post_init__(self):
            built.append(self.x)

    batches = iter(hl.Loader({"inner": Batch(np.arange(40))}, 2, num_threads=0))
    next(batches)
    built.clear()
    assert next(batches)["inner"].x.tolist() == [2, 3]
    assert [x.tolist() for x in built if len(x) == 2] == [[2, 3]]
