"""Padding never reaches the real rows of a shuffled loader."""

import jax
import numpy as np
import pytest

import hybrid_loader as hl
from tests import views
from tests.helpers import Keep, Numbers, failing

DATA = np.arange(1, 11, dtype=np.int32)
noisy = hl.RandomMap(lambda x, rng: np.int32(1000 * x + rng.integers(1000)))
SHORT = {
    "columns": {"source": DATA},
    "resident": {"source": jax.numpy.asarray(DATA)},
    "records on threads": {"source": DATA, "transforms": [noisy], "num_threads": 3},
    "collate": {"source": DATA, "collate": np.stack},
    "BatchMap": {"source": DATA, "transforms": [hl.BatchMap(np.cumsum)]},
    "chunks": {"source": DATA, "shuffle": hl.ChunkShuffle(2, size=3)},
    "sampler": {"source": DATA, "shuffle": False, "sampler": lambda *_: [range(7), [7, 8, 9]]},
    "elements": {"source": [DATA[:7], DATA[7:]], "batch_size": None},
}


@pytest.mark.parametrize("kind", SHORT)
def test_a_short_batch_repeats_its_own_rows_in_turn(view, kind):
    options = {"batch_size": 7, "shuffle": True} | SHORT[kind]
    found, masks = view(hl.Loader(**options), 4)
    zeros, same_masks = views.iterator(hl.Loader(**options, pad_value=0), 4)
    assert sorted(masks.sum(1)) == [3, 3, 7, 7] and (masks == same_masks).all()
    assert not zeros[~masks].any()
    for batch, plain, count in zip(found, zeros, masks.sum(1), strict=True):
        assert batch.tolist() == [plain[row % count] for row in range(7)]


@pytest.mark.filterwarnings("ignore:on_error")
@pytest.mark.parametrize("order", [{"shuffle": True}, {"replace": True}], ids=str)
def test_a_filtered_or_skipped_row_holds_the_first_record(view, order):
    source, transforms = Numbers(10, failing(0, 6)), [Keep(lambda x: x % 4 != 1), lambda x: 10 * x]
    loader = hl.Loader(source, 7, on_error="skip", transforms=transforms, **order)
    found, masks = view(loader, 6)
    for step, (batch, mask) in enumerate(zip(found, masks, strict=True)):
        indices = [x for x in loader.indices(step).tolist() if x >= 0]
        real = [x not in (0, 6, 1, 5, 9) for x in indices]
        rows = [10 * x if is_real else 20 for x, is_real in zip(indices, real, strict=True)]
        assert batch.tolist() == [rows[row % len(rows)] for row in range(7)]
        assert mask.tolist() == real + [False] * (7 - len(real))


def test_mixup_in_a_loop_mixes_only_real_records():
    mixup = hl.DeviceMap(lambda y, mask, key: (y + y[::-1]) / 2)
    loader = hl.Loader(np.full(10, 2.0), 8, shuffle=True, transforms=[mixup])
    assert np.concatenate(list(loader)).tolist() == [2] * 10


@pytest.mark.parametrize("place", [np.asarray, jax.numpy.asarray])
def test_in_order_and_in_reduce_masked_rows_are_zeros(place):
    assert views.iterator(hl.Loader(place(DATA), 7), 2)[0][1].tolist() == [8, 9, 10, 0, 0, 0, 0]
    shuffled = hl.Loader(place(DATA), 7, shuffle=True)
    assert shuffled.reduce(lambda total, batch, mask: total + batch.sum(), 0) == 55


def test_the_grain_dataset_has_the_same_masked_rows():
    loader = hl.Loader(DATA, 7, shuffle=True)
    views.assert_same(views.stack(list(loader.dataset())), views.iterator(loader, 2))


def packed():
    records = [{"ids": [5, 6, 7, 8], "labels": [-100, -100, 7, 8]}] * 3
    return hl.pack(records, 4, pad_value={"labels": -100})


def shifted(row):
    return {"targets": row["labels"][..., 1:], "segments": row["segment_ids"][..., 1:]}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("wrap", "transforms", "keys"),
    [
        (lambda x: x, [], ("labels", "segment_ids")),
        (
            lambda x: hl.mapped(hl.subset(hl.concat([x, x]), slice(3)), dict),
            [],
            ("labels", "segment_ids"),
        ),
        (lambda x: x, [shifted], ("targets", "segments")),
        (lambda x: x, [hl.BatchMap(shifted)], ("targets", "segments")),
        (lambda x: x, [Keep(lambda row: row["ids"].any())], ("labels", "segment_ids")),
    ],
)
def test_masked_packed_rows_hold_the_packs_own_padding(shuffle, wrap, transforms, keys):
    loader = hl.Loader(wrap(packed()), 4, shuffle=shuffle, transforms=transforms)
    batch, _ = next(loader.iterate())
    assert (batch[keys[0]] != -100).sum() == 6 and not batch[keys[1]][3].any()


def test_a_pad_value_fills_masked_packed_rows_but_for_their_segment_ids():
    batch, _ = next(hl.Loader(packed(), 4, pad_value=-1).iterate())
    assert (set(batch["labels"][3]), set(batch["segment_ids"][3])) == ({-1}, {0})
