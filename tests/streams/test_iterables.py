"""Any iterable as a stream, beside PyTorch's own loader."""

import datetime
import gc
import itertools
import json
import queue
import random
import threading
import time
import warnings
from pathlib import Path

import datasets
import grain
import jax
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
import webdataset

import hybrid_loader as hl
from tests import views


def flat(batches):
    return [x for batch in batches for x in np.asarray(batch).tolist()]


def through_json(saved):
    return json.loads(json.dumps(saved))


def resumed(loader, saved, **options):
    batches = iter(loader)
    batches.set_state(through_json(saved), **options)
    return batches


class Shuffled(torch.utils.data.IterableDataset):
    """It has a `len`, and inherits a `__getitem__` that raises."""

    def __init__(self, size=50, seeded=True):
        self.size, self.seeded, self.epoch, self.given, self.passes = size, seeded, 0, 0, 0

    def __len__(self):
        return self.size

    def set_epoch(self, epoch):
        self.epoch = epoch

    def order(self):
        return random.Random(self.epoch if self.seeded else None).sample(
            range(self.size), self.size
        )

    def __iter__(self):
        self.passes += 1
        for value in self.order():
            self.given += 1
            yield value


class Stateful(Shuffled):
    """As torchdata has it: it goes on from where it is."""

    place = 0

    def __iter__(self):
        for value in self.order()[self.place :]:
            self.place, self.given = self.place + 1, self.given + 1
            yield value
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class GrainGenerator(grain.IterDataset):
    def __iter__(self):
        yield from range(50)


@pytest.mark.parametrize("kind", [Shuffled, Stateful])
@pytest.mark.parametrize("threads", [0, 1, 3])
def test_each_loop_is_a_new_pass_as_in_pytorch(kind, threads):
    source, theirs = kind(), kind()
    loader = hl.Loader(source, 8, num_threads=threads, cache_size=2)
    for epoch in 0, 1, 5, 0:
        loader.epoch = epoch
        theirs.set_epoch(epoch)
        expected = torch.utils.data.DataLoader(theirs, 8)
        assert [batch.tolist() for batch in loader] == [batch.tolist() for batch in expected]
    assert source.given == 4 * 50
    next(iter(loader))  # A loop that is left takes nothing from the next.
    theirs.set_epoch(2)
    assert flat(loader) == theirs.order()


@pytest.mark.parametrize("source", [lambda: (x for x in range(50)), GrainGenerator(), {*range(50)}])
def test_both_views_and_reduce_take_it(source):
    loader = hl.Loader(source, 8, cache_size=2, pad_value=-1, remainder="drop")
    assert flat(loader) == flat(loader) == list(range(48))
    assert views.scan(loader, 7)[0].ravel().tolist() == [*range(48), *[-1] * 8]
    total = loader.reduce(lambda total, batch, mask: total + batch.sum(where=mask), 0)
    assert total == sum(range(50))
    with pytest.raises(ValueError, match="reduce outside jit"):
        jax.jit(lambda: loader.reduce(lambda total, batch, mask: total, 0))()


@pytest.mark.parametrize("size", [1, 16, 17, 32])
def test_reduce_runs_one_step_for_each_batch_of_a_stream(size):
    source = grain.MapDataset.range(size).to_iter_dataset(grain.ReadOptions(0, 0))
    loader = hl.Loader(source, 8, cache_size=2)
    found = loader.reduce(lambda c, batch, mask: (c[0] + 1, c[1] + mask.sum()), (0, 0))
    assert found == (-(-size // 8), size)


def test_an_unseeded_shuffle_is_whole_in_every_pass_even_after_a_break():
    loader = hl.Loader(Shuffled(2000, seeded=False), 8, cache_size=4)
    for _ in range(3):
        list(itertools.islice(loader, 5))
        assert sorted(flat(loader)) == list(range(2000))
        assert loader.reduce(lambda total, batch, mask: total + batch.sum(), 0) == 1999000


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_a_look_at_the_first_batch_takes_nothing_from_a_scan(threads):
    loader = hl.Loader(Shuffled(seeded=False), 5, cache_size=2, num_threads=threads)
    next(iter(loader))
    assert sorted(flat(views.scan(loader, 10)[0])) == list(range(50))


def test_two_loops_that_take_turns_are_right_and_draw_a_warning():
    loader = hl.Loader(lambda: range(3000), 200, cache_size=1, num_threads=0)
    with pytest.warns(UserWarning, match="Give each its own loader"):
        pairs = list(zip(loader, loader, strict=True))
    assert flat(x for x, _ in pairs) == flat(x for _, x in pairs) == list(range(3000))


def test_a_one_shot_iterator_is_refused_with_the_remedy():
    for source in (x for x in range(9)), map(int, "12"):
        with pytest.raises(TypeError, match=r"only once\. Pass the function that makes it"):
            hl.Loader(source, 2)
    with pytest.raises(TypeError, match="a function, which returned a NoneType"):
        hl.Loader(lambda: None, 2)
    once = iter(range(9))
    loader = hl.Loader(lambda: once, 2)
    assert flat(loader) == list(range(9))
    with pytest.raises(hl.RecordError, match="works only once"):
        list(loader)


def test_a_generator_may_fill_one_array_again_and_again():
    def records():
        array = np.zeros(1, np.int32)
        for array[0] in range(9):
            yield array

    assert flat(hl.Loader(records, 4)) == [[x] for x in range(9)]


@pytest.mark.parametrize("kind", [Shuffled, Stateful])
def test_a_resume_from_any_step_of_a_later_pass_is_exact(kind):
    loader = hl.Loader(kind(), 4, cache_size=2)
    loader.epoch = 1
    batches, second, third = iter(loader), kind(), kind()
    second.set_epoch(1), third.set_epoch(2)
    for step in range(14):
        saved, later = batches.get_state(), hl.Loader(kind(), 4)
        assert flat(resumed(later, saved)) == second.order()[4 * step :]
        assert flat(later) == third.order()
        next(batches, None)
    found = views.scan(later, 2, later.load_state(through_json(saved) | {"step": 13}))
    assert not found[1].any()


def test_a_state_dict_spares_reading_again():
    batches = iter(hl.Loader(Stateful(5000), 4, cache_size=5))
    list(itertools.islice(batches, 1000))
    source = Stateful(5000)
    loader = hl.Loader(source, 4, num_threads=0, cache_size=1)
    assert next(resumed(loader, batches.get_state())).tolist() == source.order()[4000:4004]
    assert source.given < 40


class Counted(grain.IterDataset):
    """Its state is only a count, though each `iter` shuffles anew."""

    def __iter__(self):
        return CountedIterator()


class CountedIterator(grain.DatasetIterator):
    def __init__(self):
        super().__init__()
        self.order, self.count = np.random.default_rng().permutation(2000), 0

    def __next__(self):
        if self.count == 2000:
            raise StopIteration
        self.count += 1
        return self.order[self.count - 1]

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        self.count = state["count"]


@pytest.mark.parametrize("step", [1, 8, 125])
@pytest.mark.parametrize(
    "make", [Counted, lambda: Shuffled(2000, False), lambda: Stateful(2000, False)]
)
def test_a_resume_over_an_unseeded_shuffle_is_an_error(make, step):
    loader = hl.Loader(make(), 8, cache_size=4)
    batches = iter(loader)
    list(itertools.islice(batches, step))
    saved = batches.get_state()
    list(batches)
    for later in loader, hl.Loader(make(), 8):
        with pytest.raises(hl.RecordError, match="gave different records"):
            list(resumed(later, saved))
    del saved["stream"]["records"]
    assert len(flat(resumed(hl.Loader(make(), 8), saved))) == 2000 - 8 * step


class Linked:
    def __init__(self, number):
        self.number, self.itself, self._made = number, self, time.perf_counter()


KINDS = {
    "path": lambda x: Path(f"/{random.random()}/{x}.wav"),
    "object": Linked,
    "series": lambda x: pd.Series([x]),
    "table": lambda x: pa.table({"x": [x]}),
    "set": lambda x: {str(x), "a"},
    "time": datetime.timedelta,
    "large": lambda x: np.broadcast_to(x, 2**20),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_tells_records_of_any_kind_apart(kind):
    def make(order):
        return hl.Loader(lambda: map(KINDS[kind], order), 2, transforms=[lambda record: 0])

    batches = iter(make([0, 1, 2, 3]))
    next(batches)
    assert len(list(resumed(make([0, 1, 2, 3]), batches.get_state()))) == 1
    with pytest.raises(hl.RecordError, match="gave different records"):
        list(resumed(make([0, 2, 1, 3]), batches.get_state()))


def test_a_resume_of_a_stream_that_has_changed_or_shrunk_is_an_error():
    batches = iter(hl.Loader(lambda: range(40), 4))
    list(itertools.islice(batches, 6))
    for records, message in ([9, *range(1, 40)], "different records"), (range(20), "ended sooner"):
        with pytest.raises(hl.RecordError, match=message):
            next(resumed(hl.Loader(lambda records=records: records, 4), batches.get_state()))


@pytest.mark.parametrize("buffer_size", [1, 30])
def test_a_hugging_face_stream_has_new_orders_and_resumes_exactly_in_its_second(buffer_size):
    def make():
        rows = datasets.Dataset.from_dict({"x": range(300)}).to_iterable_dataset(num_shards=6)
        return rows.shuffle(seed=0, buffer_size=buffer_size)

    def values(batches):
        return flat(batch["x"] for batch in batches)

    theirs, expected = make(), []
    for epoch in range(3):
        theirs.set_epoch(epoch)
        expected.append([row["x"] for row in theirs])
    loader = hl.Loader(make(), 10, cache_size=2)
    assert values(loader) == expected[0] != expected[1]
    batches = iter(loader)
    for taken in 7, 14, 21, 28:
        list(itertools.islice(batches, 7))
        later = hl.Loader(source := make(), 10)
        assert values(resumed(later, batches.get_state())) == expected[1][10 * taken :]
        assert values(later) == expected[2]
    assert len(list(source)) == 300


def test_a_state_that_was_loaded_takes_no_records_from_later_passes():
    class Wrapper:
        def __init__(self):
            self.rows = datasets.Dataset.from_dict({"x": range(100)}).to_iterable_dataset()
            self.state_dict, self.load_state_dict = self.rows.state_dict, self.rows.load_state_dict

        def __iter__(self):
            return (row["x"] for row in self.rows)

    batches, later = iter(hl.Loader(Wrapper(), 10, cache_size=1)), hl.Loader(Wrapper(), 10)
    list(itertools.islice(batches, 5))
    assert flat(resumed(later, batches.get_state())) == list(range(50, 100))
    assert flat(later) == flat(later) == list(range(100))


def test_a_webdataset_gives_what_it_gives_pytorch(tmp_path):
    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for number in range(20):
            writer.write({"__key__": f"{number:02}", "x.npy": np.full(2, number), "cls": number})

    def make():
        shards = webdataset.WebDataset(str(tmp_path / "a.tar"), shardshuffle=False)
        return shards.decode().to_tuple("x.npy", "cls")

    expected = [[x.tolist() for x in batch] for batch in torch.utils.data.DataLoader(make(), 8)]
    batches = iter(hl.Loader(make(), 8))
    first, rest = next(batches), resumed(hl.Loader(make(), 8), batches.get_state())
    assert [[x.tolist() for x in batch] for batch in (first, *rest)] == expected


@pytest.mark.filterwarnings("ignore:on_error")
@pytest.mark.parametrize(
    "options",
    [{"num_threads": 3}, pytest.param({"num_workers": 2}, marks=pytest.mark.slow)],
    ids=str,
)
def test_threads_and_workers_share_the_transforms_and_keep_the_order(options):
    def where(record, rng):  # It is local, so that workers need not import this module.
        time.sleep(0.004 * rng.random())
        if record == 77:
            raise OSError("bad record")
        return np.array([record, rng.integers(2**30), threading.get_native_id()])

    def make(source, **options):
        return hl.Loader(source, 4, transforms=[hl.RandomMap(where)], on_error="skip", **options)

    source, alone = Shuffled(203), make(Shuffled(203))
    with make(source, **options) as loader:
        passes = [np.concatenate(list(loader)) for _ in range(2)]
        for found in passes:
            np.testing.assert_array_equal(found[:, :2], np.concatenate(list(alone))[:, :2])
        assert (source.passes, source.given) == (2, 406)
        assert len(set(np.concatenate(passes)[:, 2])) > 1
        assert not set(passes[0][:, 1]) & set(passes[1][:, 1])

        source.order = lambda: (100 // (30 - x) for x in range(50))
        taken = []
        with pytest.raises(hl.RecordError, match="record 30 raised ZeroDivisionError"):
            taken.extend(loader)
        assert len(taken) == 7


@pytest.mark.parametrize("threads", [1, 3])
def test_a_batch_comes_while_the_stream_waits_for_the_next(threads):
    fed = queue.SimpleQueue()
    fed.put(0)
    for batch in hl.Loader(lambda: iter(fed.get, 200), 1, num_threads=threads, timeout=10):
        fed.put(batch.item() + 1)
    assert batch == 199


def test_a_seed_or_key_that_changes_nothing_draws_a_warning():
    with pytest.warns(UserWarning, match="the seed changes nothing") as caught:
        loader = hl.Loader(Shuffled(), 4, seed=1)
    with pytest.warns(UserWarning, match="the key changes nothing") as also:
        loader.init_state(jax.random.key(1))
    assert caught[0].filename == also[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        hl.Loader(Shuffled(), 4, seed=1, transforms=[hl.RandomMap(lambda x, rng: x)])


def test_a_transform_gets_each_element_before_the_stream_moves_on(tmp_path):
    def files():
        for number in range(10):
            (tmp_path / "file").write_text(str(number))
            with open(tmp_path / "file") as file:
                yield {"read": lambda file=file: file.seek(0) or file.read()}

    loader = hl.Loader(files, 4, transforms=[lambda record: int(record["read"]())])
    assert flat(loader) == list(range(10))


def noise_loader():
    noise = hl.DeviceMap(lambda batch, mask, key: batch + jax.random.uniform(key))
    return hl.Loader(lambda: np.zeros(6, np.float32), 2, transforms=[noise], cache_size=2)


def test_a_device_map_has_new_keys_in_each_pass_and_resumes_them_in_both_views():
    loader = noise_loader()
    passes = [flat(loader) for _ in range(3)]
    assert len(set(np.ravel(passes))) == 9
    loader.epoch = 2
    next(batches := iter(loader))
    saved, later = through_json(batches.get_state()), noise_loader()
    assert later.save_state(later.load_state(saved))["seed"] == saved["seed"] == 0
    for view in views.ALL:
        assert view(later, 2, later.load_state(saved))[0].ravel().tolist() == passes[2][2:]
    assert views.jit(loader, 2, batches.state)[0].ravel().tolist() == passes[2][2:]
    del saved["stream"]["own_keys"]  # As in a checkpoint from before each pass had its own.
    assert flat(resumed(later, saved)) == passes[0][2:]


def test_passes_that_have_ended_leave_nothing_behind():
    class State(dict):
        pass

    class Marked(Stateful):
        def state_dict(self):
            return State(super().state_dict())

    loader = hl.Loader(Marked(40), 4, cache_size=100, num_threads=0)
    oldest = iter(loader)
    next(oldest)
    for _ in range(300):
        list(itertools.islice(loader, 3))
    assert 0 < sum(type(item) is State for item in gc.get_objects()) < 30
    assert len(flat(oldest)) == 36


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_a_stream_that_raises_is_not_read_again_for_what_was_queued(threads):
    source = Shuffled()
    source.order = lambda: (100 // (500 - x) for x in range(5000))
    with hl.Loader(source, 4, num_threads=threads) as loader:
        for passes in 1, 2:
            with pytest.raises(hl.RecordError, match="record 500 raised"):
                list(loader)
            assert source.passes <= 2 * passes


@pytest.mark.parametrize("threads", [0, 1, 3])
def test_a_bad_record_in_a_dropped_tail_is_no_error(threads):
    options = {"transforms": [lambda x: 9 // (8 - x)], "remainder": "drop", "num_threads": threads}
    assert len(list(hl.Loader(lambda: range(10), 4, **options))) == 2
