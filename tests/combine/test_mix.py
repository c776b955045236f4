"""Mixtures: their shares, their sources' epochs and their checkpoints."""

import json
from fractions import Fraction

import jax
import numpy as np
import pytest

import hybrid_loader as hl
from tests import views
from tests.helpers import Numbers

HUGE = 2**41


def test_every_prefix_is_within_3_of_each_share():
    rng = np.random.default_rng(0)
    for parts in [1, 2, 3, 5, 17, 64, 64]:
        weights = rng.random(parts) ** rng.integers(1, 9) * (rng.random(parts) > 0.1) + 1e-6
        loader = hl.Loader(hl.mix([Numbers(HUGE)] * parts, weights), 2**13)
        shares = [Fraction(x) / sum(map(Fraction, weights)) for x in weights]
        for step in 0, 10**12 // 2**13:
            sources, taken = np.divmod(loader.indices(step), HUGE)
            for part, share in enumerate(shares):
                rows = np.flatnonzero(sources == part)
                assert (np.diff(taken[rows]) == 1).all()
                # A count is furthest from its share just before and after it rises.
                lead = float(share * step * 2**13 % 1)
                own = taken[rows] - int(share * step * 2**13) - lead
                assert (own - rows * float(share) >= -3).all()
                assert (own + 1 - (rows + 1) * float(share) <= 3).all()
                assert abs(len(rows) - share * 2**13) <= 6


def test_a_share_of_a_millionth_comes_once_in_a_million_rows():
    loader = hl.Loader(hl.mix([Numbers(HUGE)] * 2, [1 - 1e-6, 1e-6]), 10**6)
    for step in 0, 10**6:
        indices = loader.indices(step)
        assert (indices[indices >= HUGE] - HUGE).tolist() == [step]


@pytest.mark.parametrize("shuffle", [True, hl.ChunkShuffle(2, size=4)], ids=str)
def test_each_source_goes_through_its_own_epochs_and_no_stage_loses_its_place(shuffle):
    sources = {"a": np.arange(20), "b": np.arange(20, 40), "none": np.arange(0)}
    none = {"none": 0}
    stages = {101: {"a": 0, "b": 1} | none, 150: {"b": 1, "a": 9} | none}
    mixture = hl.mix(sources, {"a": 0.7, "b": 0.3} | none, stages=stages)
    loader = hl.Loader(mixture, 10, shuffle=shuffle)
    rows = views.iterator(loader, 35)[0].ravel()
    assert rows.tolist() == np.concatenate([loader.indices(step) for step in range(35)]).tolist()
    assert [int((x < 20).sum()) for x in np.split(rows, [101, 150])] == [71, 0, 180]
    epochs = [rows[rows // 20 == part][:80].reshape(4, 20) % 20 for part in (0, 1)]
    assert (np.sort(epochs) == np.arange(20)).all()
    assert len(np.unique(np.concatenate(epochs), axis=0)) == 8


def make(weights=(7, 3), stages=None, sizes=(5, 9)):
    sources = np.arange(sizes[0]), np.arange(100, 100 + sizes[1], dtype=np.int32)
    return hl.Loader(hl.mix(sources, weights, stages=stages), 4, shuffle=True, cache_size=3)


def test_a_resume_from_any_step_is_exact_and_chains_have_their_own_orders():
    loader = make(stages={18: [1, 1]})
    whole, batches = views.scan(loader, 12)[0], loader.iterate()
    for step in range(12):
        resumed = make([0.7, 0.3], {18: [2, 2]}).iterate()
        resumed.set_state(json.loads(json.dumps(batches.get_state())))
        assert next(resumed)[0].tolist() == next(batches)[0].tolist() == whole[step].tolist()
    keys = jax.random.split(jax.random.key(0))
    found = jax.vmap(lambda key: loader.next(loader.init_state(key, step=7))[0])(keys)
    records = np.r_[0:5, 100:109]
    assert found.tolist() == [records[loader.indices(7, key)].tolist() for key in keys]


def test_only_stages_after_the_saved_step_may_change():
    loader = make(stages={10: [1, 1], 30: [1, 0]})
    saved = json.loads(json.dumps(loader.save_state(loader.init_state(step=5))))
    assert make(stages={10: [1, 1], 20: [0, 1]}).load_state(saved).step == 5
    others = {
        "stages": make(stages={10: [1, 1], 19: [0, 1]}),
        "weights": make([1, 1], {10: [1, 1]}),
        "sizes": make(stages={10: [1, 1]}, sizes=(9, 5)),
    }
    for name, other in others.items():
        with pytest.raises(ValueError, match=f"another order: {name} was"):
            other.load_state(saved)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ([1, -1, 0], {}, r"weights\[1\] is -1"),
        ([np.nan, 1, 0], {}, r"weights\[0\] is nan"),
        ([np.inf, 1, 0], {}, r"weights\[0\] is inf"),
        (["1", 1, 0], {}, "must be a number"),
        ([0, 0, 0], {}, "all zero"),
        ([1, 1], {}, "one weight for each source"),
        ([1, 1, 1], {}, "part 2 of hl.mix is empty"),
        ([1, 1, 0], {"stages": {5: [0, 0, 1]}}, r"empty, but stages\[5\]\[2\] is 1"),
        ([1, 1, 0], {"stages": {-5: [1, 0, 0]}}, "the row of a stage"),
    ],
)
def test_bad_weights_are_refused_by_name(weights, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hl.mix([[1], [2], []], weights, **options)


def test_a_mixture_is_outermost_and_refuses_draws():
    mixture = hl.mix([[1], [2]], [1, 1])
    with pytest.raises(TypeError, match=r"call hl\.mix last"):
        hl.pack(mixture, 4)
    for options in {"replace": True}, {"weights": [1, 1]}:
        with pytest.raises(ValueError, match="refuses replace, weights"):
            hl.Loader(mixture, 2, **options)
