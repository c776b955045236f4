import itertools
import math

import numpy as np
import pytest
from scipy.stats import chisquare

from hybrid_loader._core.limits import MAX_STEPS
from hybrid_loader._order.draws import DrawOrder, build_alias_table
from hybrid_loader._order.words import split_seed
from tests import reference
from tests.helpers import make_order


def locate(order, seed, steps, rows=None):
    steps = np.array(steps, np.uint32)
    rows = np.arange(order.batch_size, dtype=np.uint32) if rows is None else rows
    index, mask, *_ = order.locate(split_seed(seed), steps, rows)
    return np.where(mask, np.broadcast_to(index, (len(steps), len(rows))).astype(np.int64), -1)


def permutations(size, epochs, seed=0):
    return locate(make_order(size, size, shuffle=True), seed, range(epochs))


@pytest.mark.parametrize("size", [*range(1, 20), 64, 65, 257, 4**6 + 1, 65_537, 70_000])
def test_a_shuffle_is_a_permutation(size):
    np.testing.assert_array_equal(np.sort(permutations(size, 3)), [np.arange(size)] * 3)


@pytest.mark.parametrize("size", [1, 3, 1000, 2**31 - 1, 2**31, 2**32 + 5, 2**48])
@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"shuffle": True, "remainder": "wrap"},
        {"remainder": "wrap"},
        {"replace": True},
    ],
    ids=str,
)
def test_no_step_or_size_overflows(size, options):
    steps, seed = [0, 1, 12_345_678, MAX_STEPS - 1], 2**63 + 9
    expected = reference.indices(size, 37, steps, seed=seed, **options)
    np.testing.assert_array_equal(locate(make_order(size, 37, **options), seed, steps), expected)


@pytest.mark.parametrize("options", [{"shuffle": True}, {"replace": True}], ids=str)
def test_a_host_can_work_out_its_rows_alone(options):
    order, rows = make_order(1001, 64, **options), np.array([5, 6, 40, 63], np.uint32)
    np.testing.assert_array_equal(
        locate(order, 3, range(40), rows), locate(order, 3, range(40))[:, rows]
    )


@pytest.mark.parametrize("size", [2, 3, 4, 5, 6])
def test_every_small_permutation_is_equally_likely(size):
    _, counts = np.unique(permutations(size, 30_000), axis=0, return_counts=True)
    assert len(counts) == math.factorial(size)
    assert chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize("size", [7, 17, 33, 100])
def test_no_position_favours_a_record(size):
    drawn = permutations(size, 10_000)
    for position in 0, size // 2, size - 1:
        assert chisquare(np.bincount(drawn[:, position], minlength=size)).pvalue > 0.001


@pytest.mark.parametrize("size", [5, 12, 60_000])
def test_neighbouring_seeds_and_epochs_are_unrelated(size):
    order, cells = make_order(size, 1, shuffle=True), min(size, 12)
    firsts = (
        np.array([locate(order, seed, [0, size])[:, 0] for seed in range(1500)]) * cells // size
    )
    pairs = {
        "seeds": (firsts[::2, 0], firsts[1::2, 0]),
        "epochs": (firsts[:, 0], firsts[:, 1]),
        "seed + epoch": (firsts[:-1, 1], firsts[1:, 0]),
    }
    for name, (left, right) in pairs.items():
        assert chisquare(np.bincount(left * cells + right, minlength=cells**2)).pvalue > 0.001, name


def test_neighbouring_records_land_far_apart():
    gaps = np.diff(permutations(60_000, 4)) % 60_000
    assert chisquare(np.bincount(gaps.ravel() // 100)).pvalue > 0.001


def test_uniform_draws_pass_chi_squared_alone_and_in_pairs():
    drawn = locate(make_order(13, 64, replace=True), 1, range(1000))
    assert chisquare(np.bincount(drawn.ravel())).pvalue > 0.001
    for left, right in (drawn[:, ::2], drawn[:, 1::2]), (drawn[::2], drawn[1::2]):
        assert chisquare(np.bincount((13 * left + right).ravel())).pvalue > 0.001


def test_weighted_draws_follow_the_weights_and_never_take_a_zero():
    weights = np.array([0, 1, 0, 7, 2.5, 0.1, 30, 0])
    order = DrawOrder(8, 100, table=build_alias_table(weights))
    counts = np.bincount(locate(order, 2, range(2000)).ravel(), minlength=8)
    assert not counts[weights == 0].any()
    assert (
        chisquare(counts[weights > 0], weights[weights > 0] / weights.sum() * 200_000).pvalue
        > 0.001
    )


def test_the_alias_table_gives_each_record_its_exact_share():
    rng = np.random.default_rng(0)
    for size, power, scale in itertools.product(range(1, 40), [1, 9.5], [1, 1e-300, 1e300]):
        weights = rng.integers(0, 4, size) ** power * scale
        weights[rng.integers(size)] = scale
        keep, alias = build_alias_table(weights)
        shares = keep / 2**32
        np.add.at(shares, alias, 1 - shares)
        np.testing.assert_allclose(shares / size, weights / weights.sum(), atol=1e-9)
        assert not shares[weights == 0].any()
