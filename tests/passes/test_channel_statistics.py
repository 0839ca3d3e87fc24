"""The statistics that equalization collects, and the samples that it holds out."""

import numpy as np
import pytest
from graph_support import collected

from ortquant_fixes.passes.equalization.statistics import MOST_HELD_OUT, HeldOut, Moments


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def numbered(count):
    """Unrelated samples of one row, which starts with the sample's number."""
    return [[[index, *normal(63, seed=index)]] for index in range(count)]


def test_held_out_samples_give_no_statistics():
    statistics = collected([[[index, -index]] for index in range(6)])
    assert [each.rows[0, 0] for each in statistics.held_out] == [1, 5]
    moments = statistics.moments
    assert (moments.count, list(moments.low), list(moments.high)) == (4, [0, -4], [4, 0])
    assert (list(moments.mean), list(moments.squares)) == ([2.25, -2.25], [29, 29])


@pytest.mark.parametrize(("count", "stride"), [(65, 4), (66, 8), (1000, 64)])
def test_held_out_samples_stay_few_and_spread(count, stride):
    statistics = collected(numbered(count))
    held = [each.rows[0, 0] for each in statistics.held_out]
    assert held == list(range(1, count, stride)) and len(held) <= MOST_HELD_OUT
    assert statistics.moments.total[0] + sum(held) == sum(range(count))


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("noise", [0, 1e-3, 0.05])
@pytest.mark.parametrize("order", [np.arange(32) % 2, np.arange(32) // 16], ids=["in turn", "sorted"])
def test_no_held_out_sample_is_a_copy_of_another(rows, noise, order):
    originals = normal(2, rows, 64, seed=99)
    copies = [
        np.roll(originals[each], seed, 0) + noise * normal(rows, 64, seed=seed) for seed, each in enumerate(order)
    ]
    statistics = collected(copies)
    assert len(statistics.held_out) <= 1 and (not statistics.held_out or statistics.moments.count == rows)


@pytest.mark.parametrize(
    "samples",
    [
        normal(12, 1, 64) + 20,
        normal(12, 999, 64) + 1000,
        np.eye(64)[:12, None],
        [*normal(11, 4, 64), normal(4, 64) * 1e3],
    ],
    ids=["one row", "a large mean", "sparse", "a huge sample"],
)
def test_unrelated_samples_are_no_copies(samples):
    assert len(collected(samples).held_out) == 3


@pytest.mark.parametrize(("position", "sign"), [(0, 1), (37, -1), (99, 1)])
def test_the_rows_of_a_sample_include_its_extreme_one(position, sign):
    rows = np.stack([np.arange(100), np.zeros(100)], axis=1).astype(np.float32)
    rows[position, 1] = sign * 1000
    held = [HeldOut.of(rows, Moments.of(rows), number) for number in range(20)]
    for each in held:
        assert each.rows[0, 0] == position and len(set(each.rows[:, 0])) == 8
        assert each.counts[0] == 1 and each.counts.sum() == pytest.approx(100)
    assert len({index for each in held for index in each.rows[:, 0]}) > 90


def test_a_short_sample_is_held_whole():
    held = HeldOut.of(rows := normal(8, 3), Moments.of(rows), 0)
    assert np.array_equal(held.rows, rows) and list(held.counts) == [1] * 8


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -3e38])
def test_values_that_are_not_finite_are_noticed(position, bad):
    assert collected([[[1]], [[2]]]).is_finite
    assert not collected([[[bad if index == position else 1]] for index in range(3)]).is_finite
