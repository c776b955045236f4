import gc
import json

import grain
import jax
import numpy as np
import pytest

import hybrid_loader as hl
from tests import views
from tests.helpers import Numbers, failing


def stream(source):
    return grain.MapDataset.source(source).to_iter_dataset(grain.ReadOptions(0, 0))


@pytest.mark.parametrize("size", [1, 8, 10, 12])
@pytest.mark.parametrize("remainder", ["pad", "drop"])
def test_at_the_end_iterators_stop_and_next_gives_empty_masks(size, remainder):
    loader = hl.Loader(stream(range(size)), 4, cache_size=2, remainder=remainder, pad_value=-1)
    kept = size - size % 4 if remainder == "drop" else size
    expected = np.full(28, -1)
    expected[:kept] = range(kept)
    for view in views.jit, views.scan:
        batches, masks = view(loader, 7)
        np.testing.assert_array_equal(batches.ravel(), expected)
        np.testing.assert_array_equal(masks, batches >= 0)
    for _ in range(2):
        assert [i for batch in loader for i in batch] == list(range(kept))
    assert len(list(loader.iterate())) == -(-kept // 4)
    assert sum(len(masks) for _, masks in loader.stacks(2)) == -(-kept // 4)


def test_forward_reading_never_reads_a_record_twice_even_across_views():
    source = Numbers(300)
    loader = hl.Loader(stream(source).filter(lambda i: i % 3), 4, cache_size=3)
    batches = loader.iterate()
    head = [next(batches)[0] for _ in range(4)]
    loader.save_state(batches.state)
    tail, _ = views.scan(loader, 46, batches.state)
    assert np.concatenate([head, tail]).ravel().tolist() == [i for i in range(300) if i % 3]
    assert source.reads == list(range(300))


def test_any_step_can_be_replayed_and_chains_may_differ():
    loader = hl.Loader(stream(range(2000)), 2, cache_size=2)
    for step in 700, 3, 650, 0, 999, 698:
        assert loader.next(loader.init_state(step=step))[0].tolist() == [2 * step, 2 * step + 1]
    chains = jax.vmap(lambda step: loader.init_state(step=step))(np.array([40, 1]))
    assert jax.vmap(loader.next)(chains)[0].tolist() == [[80, 81], [2, 3]]


def test_resuming_reads_from_a_little_earlier_only():
    batches = hl.Loader(stream(Numbers(5000)), 4, cache_size=5).iterate()
    for _ in range(503):
        next(batches)
    source = Numbers(5000)
    loader = hl.Loader(stream(source), 4, cache_size=2)
    assert loader.next(loader.load_state(batches.get_state()))[0][0] == 2012
    assert 1960 <= min(source.reads[1:]) <= 2004


class Marker:
    pass


class Counting(grain.IterDataset):
    """Counts up without end. Each of its states holds a `Marker`."""

    def __iter__(self):
        return CountingIterator()


class CountingIterator(grain.DatasetIterator):
    count = 0

    def __next__(self):
        self.count += 1
        return self.count - 1

    def get_state(self):
        return {"count": self.count, "marker": Marker()}

    def set_state(self, state):
        self.count = state["count"]


def test_the_remembered_states_do_not_grow():
    loader = hl.Loader(Counting(), 1, cache_size=1, num_threads=0)
    assert views.iterator(loader, 1000)[0].ravel().tolist() == list(range(1000))
    assert 0 < sum(type(item) is Marker for item in gc.get_objects()) < 100


@pytest.mark.parametrize(("view", "on_error"), [(views.iterator, "skip"), (views.scan, "raise")])
def test_a_stream_that_raises_loses_nothing(view, on_error):
    source = Numbers(30, failing(13))
    loader = hl.Loader(stream(source), 4, cache_size=2, on_error=on_error)
    assert view(loader, 3)[0].ravel().tolist() == list(range(12))
    with pytest.raises(Exception, match="record 13 raised OSError"):
        view(loader, 4)
    source.hook = None
    assert view(loader, 7)[0].ravel().tolist() == list(range(28))


def test_a_transform_that_writes_in_place_sees_the_first_record_fresh():
    def double(record):
        record *= 2
        return record

    source = stream(range(1, 4)).map(lambda i: np.array([i]))
    assert next(iter(hl.Loader(source, 3, transforms=[double]))).tolist() == [[2], [4], [6]]


@pytest.mark.slow
def test_a_stream_may_have_its_own_workers():
    source = stream(range(50)).mp_prefetch(grain.MultiprocessingOptions(1))
    with hl.Loader(source, 4, cache_size=2) as loader:
        assert views.scan(loader, 12)[0].ravel().tolist() == list(range(48))


class Reshuffled(grain.IterDataset):
    """A new order in each `iter`, whose state holds all that JSON would change."""

    def __iter__(self):
        return ReshuffledIterator()


class ReshuffledIterator(grain.DatasetIterator):
    def __init__(self):
        super().__init__()
        self.order, self.count = np.random.default_rng().permutation(40), 0

    def __next__(self):
        if self.count == 40:
            raise StopIteration
        self.count += 1
        return self.order[self.count - 1]

    def get_state(self):
        return {"order": self.order, "count": np.int64(self.count), "odd": {1: (b"\0", [])}}

    def set_state(self, state):
        assert state["odd"] == {1: (b"\0", [])} and type(state["order"]) is np.ndarray
        self.order, self.count = state["order"], state["count"]


def through_json(saved):
    return json.loads(json.dumps(saved))


def flat(batches):
    return [i for batch, _ in batches for i in batch.tolist()]


@pytest.mark.parametrize("step", [0, 1, 2, 5, 9])
def test_a_stream_that_shuffles_in_each_iter_keeps_one_order_and_resumes_it(step):
    loader, other = hl.Loader(Reshuffled(), 4, cache_size=2), hl.Loader(Reshuffled(), 4)
    first, own = flat(loader.iterate()), flat(other.iterate())
    assert first == flat(loader.iterate()) and sorted(first) == list(range(40))
    saved = through_json(loader.save_state(loader.init_state(step=step)))
    resumed = other.iterate()
    resumed.set_state(saved)
    state = resumed.state
    assert flat(resumed) == first[4 * step :]
    _, (batches, _), state = other.scan(views.emit, None, state, steps=1)
    assert batches.ravel().tolist() == first[4 * step : 4 * step + 4]
    again = hl.Loader(Reshuffled(), 4)
    rest = again.iterate(again.load_state(through_json(other.save_state(state))))
    assert flat(rest) == first[4 * step + 4 :]
    assert flat(other.iterate()) == own


def test_a_wrong_position_is_refused_where_it_shows_and_never_affects_another_pass():
    batches = hl.Loader(stream(range(100)), 4, cache_size=2).iterate()
    for _ in range(11):
        next(batches)
    saved, loader = batches.get_state(), hl.Loader(stream(range(100)), 4, cache_size=2)
    assert saved["stream"]["position"] == 32
    for position in 8, 39:
        with pytest.raises(ValueError, match="stream position"):
            loader.load_state(saved | {"stream": saved["stream"] | {"position": position}})
    unchecked = {"position": 8, "state": saved["stream"]["state"]}
    views.scan(loader, 4, loader.load_state(saved | {"stream": unchecked}))
    assert views.scan(loader, 25)[0].ravel().tolist() == flat(loader.iterate()) == list(range(100))


@pytest.mark.parametrize("joint_bytes", [2**22, 0], ids=["one callback", "one for each"])
def test_many_chains_at_different_steps_read_about_what_they_use(monkeypatch, joint_bytes):
    monkeypatch.setattr("hybrid_loader._device.refill._JOINT_BLOCK_BYTES", joint_bytes)
    source, steps = Numbers(10**6), 100 * np.random.default_rng(0).permutation(80)
    loader = hl.Loader(stream(source), 2, cache_size=10)
    chains = jax.vmap(lambda step: loader.init_state(step=step))(steps)
    batches, _ = jax.vmap(lambda state: loader.scan(views.emit, None, state, steps=100)[1])(chains)
    np.testing.assert_array_equal(batches.reshape(80, -1), 2 * steps[:, None] + np.arange(200))
    assert len(source.reads) < 2.3 * batches.size


def test_a_transform_leaves_the_records_behind_a_stream_alone():
    records = [{"t": [1]} for _ in range(4)]
    loader = hl.Loader(stream(records), 2, transforms=[lambda r: r["t"].append(2) or r])
    assert len(list(loader)) == 2 and records == [{"t": [1]}] * 4


def test_a_long_filtered_start_loses_nothing():
    class Late(grain.transforms.Filter):
        def filter(self, element):
            return element >= 1000

    loader = hl.Loader(stream(range(1010)), 4, transforms=[Late()])
    assert np.concatenate(list(loader)).tolist() == list(range(1000, 1010))
