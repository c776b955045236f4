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
    batches = hl.Loader(stream(range(5000)), 4, cache_size=5).iterate()
    for _ in range(503):
        next(batches)
    source = Numbers(5000)
    loader = hl.Loader(stream(source), 4, cache_size=2)
    assert loader.next(loader.load_state(batches.get_state()))[0][0] == 2012
    assert min(source.reads[1:]) == 2000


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


@pytest.mark.parametrize("on_error", ["raise", "skip"])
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


def test_a_stream_that_shuffles_in_each_iter_keeps_one_order_and_resumes_it():
    loader = hl.Loader(Reshuffled(), 4, cache_size=2)
    first, second = (np.concatenate(list(loader)).tolist() for _ in range(2))
    assert first == second and sorted(first) == list(range(40))
    saved = json.loads(json.dumps(loader.save_state(loader.init_state(step=5))))
    resumed = hl.Loader(Reshuffled(), 4).iterate()
    resumed.set_state(saved)
    assert np.concatenate([batch for batch, _ in resumed]).tolist() == first[20:]


def test_a_long_filtered_start_loses_nothing():
    class Late(grain.transforms.Filter):
        def filter(self, element):
            return element >= 1000

    loader = hl.Loader(stream(range(1010)), 4, transforms=[Late()])
    assert np.concatenate(list(loader)).tolist() == list(range(1000, 1010))
