"""Orders of the user's own, and going on with another batch size."""

import itertools
import json

import grain
import jax
import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, RandomSampler

import hybrid_loader as hl
from tests import views

DATA = np.arange(100, 110, dtype=np.int32)


def uneven(rng, epoch):
    return np.split(rng.permutation(10), [3, 3, 4, 8])


def test_both_views_give_the_samplers_batches_and_it_runs_once_an_epoch(workers):
    given = {}

    def sampler(rng, epoch):
        assert epoch not in given
        given[epoch] = uneven(rng, epoch)
        return iter(given[epoch])

    with hl.Loader(
        DATA, 4, sampler=sampler, pad_value=-1, cache_size=3, num_workers=workers
    ) as loader:
        loops = [[batch.tolist() for batch in loader] for _ in range(2)]
        batches, masks = views.scan(loader, 10)
    assert loops == [[DATA[x].tolist() for x in given[epoch] if len(x)] for epoch in (0, 1)]
    assert loops[0] != loops[1] and len(loader) == 5
    assert batches.tolist() == [[*DATA[x], -1, -1, -1, -1][:4] for x in given[0] + given[1]]
    assert (masks == (batches > 0)).all() and (loader.indices(7) == batches[7].clip(99) - 100).all()


def test_a_sampler_runs_only_a_few_epochs_ahead():
    epochs = []
    loader = hl.Loader(DATA, 4, sampler=lambda rng, epoch: epochs.append(epoch) or [[0], [1]])
    assert len(list(loader)) == 2 and max(epochs) < 5


def test_with_no_threads_a_sampler_runs_only_when_its_epoch_begins():
    def sampler(rng, epoch):
        epochs.append(epoch)
        return [[(epoch + step) % 10] for step in range(11)]

    epochs = []
    loader = hl.Loader(DATA, 1, sampler=sampler, cache_size=2, num_threads=0)
    for epoch in range(3):
        assert [int(batch[0]) for batch in loader] == [DATA[(epoch + x) % 10] for x in range(11)]
        assert epochs == list(range(epoch + 1))


def test_a_key_takes_the_place_of_the_seed_and_a_checkpoint_knows_its_sampler():
    loader, other = (hl.Loader(DATA, 4, sampler=uneven, seed=seed) for seed in (5, 0))
    expected = views.iterator(loader, 9)
    views.assert_same(views.scan(other, 9, other.init_state(jax.random.key(5))), expected)
    saved = json.loads(json.dumps(loader.save_state(loader.init_state(step=6))))
    views.assert_same(views.iterator(other, 3, other.load_state(saved))[0], expected[0][6:])
    for options in {"sampler": lambda *args: uneven(*args)[::-1]}, {}:
        with pytest.raises(ValueError, match="another order: sampler was"):
            hl.Loader(DATA, 4, **options).load_state(saved)


@pytest.mark.parametrize("from_rng", [True, False])
def test_a_pytorch_sampler_resumes_exactly_in_a_later_epoch_or_is_refused(from_rng):
    def make():
        def sampler(rng, epoch):
            own = torch.Generator().manual_seed(int(rng.integers(2**63))) if from_rng else shared
            return BatchSampler(RandomSampler(DATA, generator=own), 4, drop_last=False)

        shared = torch.Generator().manual_seed(0)
        return hl.Loader(DATA, 4, sampler=sampler, num_threads=0)

    batches, later = make().iterate(steps=9), make().iterate(steps=9)
    list(itertools.islice(batches, 7))
    saved = json.loads(json.dumps(batches.get_state()))
    if from_rng:
        later.set_state(saved)
        views.assert_same(list(later), list(batches))
    else:
        with pytest.raises(ValueError, match="different batches for the checkpoint's epoch"):
            later.set_state(saved)
        del saved["sampler_epoch"]
        later.set_state(saved)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ([[0], [10]], "the sampler gave the index 10, which is out of range"),
        ([[0], [-1]], "the sampler gave the index -1"),
        ([[0], [1, 2, 3]], "the sampler gave a batch of 3 records"),
        ([0, 1], "the sampler gave 0, but a batch is a sequence"),
        ([[0], [0.5]], "sequence of integers"),
        (None, "the sampler gave a NoneType"),
    ],
)
def test_a_bad_sampler_is_named_at_the_start_of_its_epoch(bad, message):
    with pytest.raises(ValueError, match=f"in epoch 0, .*{message}"):
        hl.Loader(DATA, 2, sampler=lambda rng, epoch: bad)
    loader = hl.Loader(DATA, 2, sampler=lambda rng, epoch: bad if epoch == 2 else [[0], [1, 2]])
    taken = []
    with pytest.raises(ValueError, match=f"in epoch 2, .*{message}"):
        taken.extend(loader.iterate())
    assert len(taken) == 4 and len(list(loader.iterate(loader.init_state(step=6), steps=4))) == 4


@pytest.mark.parametrize(
    ("later", "workers"),
    [([[0]], 0), (itertools.repeat([0]), 0), pytest.param([[0]], 1, marks=pytest.mark.slow)],
    ids=["shorter", "endless", "shorter, with a worker"],
)
def test_an_epoch_of_another_length_is_an_error_in_jit_too(later, workers):
    with hl.Loader(
        DATA, 2, sampler=lambda rng, epoch: later if epoch else [[0], [1]], num_workers=workers
    ) as loader:
        assert views.jit(loader, 2)[0][:, 0].tolist() == [100, 101]
        with pytest.raises(
            Exception, match=r"the sampler gave (1|more than 2) batches, but every epoch"
        ):
            views.scan(loader, 3)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (DATA, {"shuffle": True}, "refuses shuffle"),
        (DATA, {"remainder": "drop"}, "refuses remainder"),
        (DATA, {"sampler": [[0]]}, "pass `lambda rng, epoch: batches`"),
        (DATA, {"sampler": hl.by_length([1] * 9, 4)}, "9 lengths, but the source has 10"),
        (lambda: DATA, {}, "refuses sampler"),
        (hl.mix([DATA], [1]), {}, "and a sampler"),
    ],
)
def test_what_a_sampler_cannot_go_with_is_refused(source, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hl.Loader(source, 4, **{"sampler": uneven} | options)


def test_by_length_has_each_record_once_in_new_groups_within_max_tokens():
    rng = np.random.default_rng(0)
    for case in range(30):
        lengths = rng.lognormal(4, rng.random(), rng.integers(600, 900)).astype(int) * (case > 0)
        size, most = int(rng.integers(4, 20)), [None, 3 * lengths.max() + 1][case % 2]
        sampler = hl.by_length(lengths, size, max_tokens=most)
        first, second = (sampler(np.random.default_rng(epoch), epoch) for epoch in (0, 1))
        assert sorted(np.concatenate(first)) == list(range(len(lengths)))
        assert len(first) == len(second) and max(map(len, first)) <= size
        padded = [len(x) * lengths[x].max() for x in first]
        assert max(padded) <= (most or np.inf) and 0.7 * sum(padded) <= lengths.sum()
        assert len({frozenset(x) for x in first} & {frozenset(x) for x in second}) < len(first) / 3
        assert abs(np.corrcoef(range(len(first)), [x[0] for x in first])[0, 1]) < 0.6
    with pytest.raises(ValueError, match="record 1 has the length 9"):
        hl.by_length([3, 9], 2, max_tokens=8)


def stream():
    return grain.MapDataset.range(99).to_iter_dataset(grain.ReadOptions(0, 0))


REBATCHED = {
    "pad": lambda size: hl.Loader(np.arange(31), size, shuffle=True, pad_value=-1),
    "drop": lambda size: hl.Loader(np.arange(25), size, shuffle=True, remainder="drop"),
    "wrap": lambda size: hl.Loader(np.arange(7), size, shuffle=True, remainder="wrap"),
    "mixture": lambda size: hl.Loader(hl.mix([[1, 2], [3]], [2, 1], stages={40: [1, 1]}), size),
    "stream": lambda size: hl.Loader(stream(), size, cache_size=1),
    "iterable": lambda size: hl.Loader(lambda: range(99), size),
}


@pytest.mark.parametrize("name", REBATCHED)
def test_rebatch_goes_on_from_the_same_record_or_refuses(name):
    def rows(batches, count):
        return [x for batch, mask in itertools.islice(batches, 9) for x in batch[mask]][:count]

    make = REBATCHED[name]
    batches = make(4).iterate()
    list(itertools.islice(batches, 11 if name == "pad" else 9))
    saved, loader = json.loads(json.dumps(batches.get_state())), make(6)
    with pytest.raises(ValueError, match="or pass rebatch=True"):
        loader.load_state(saved)
    with pytest.raises(ValueError, match="with batch_size 5, the next record"):
        make(5).load_state(saved, rebatch=True)
    expected = rows(batches, 24)
    again = loader.save_state(loader.load_state(saved, rebatch=True))
    assert rows(loader.iterate(loader.load_state(saved, rebatch=True)), 24) == expected
    (later := make(6).iterate()).set_state(again)
    assert rows(later, 24) == expected


@pytest.mark.parametrize(
    "options",
    [{"shuffle": hl.ChunkShuffle(size=2)}, {"replace": True}, {"sampler": uneven}],
    ids=min,
)
def test_an_order_that_depends_on_the_batch_size_refuses_rebatch(options):
    saved = hl.Loader(DATA, 4, **options).iterate().get_state()
    assert hl.Loader(DATA, 4, **options).load_state(saved, rebatch=True).step == 0
    with pytest.raises(ValueError, match="depends on batch_size"):
        hl.Loader(DATA, 8, **options).load_state(saved, rebatch=True)
