"""The one judge of ruin: which figure it takes for which output, and what it does not let hide an error."""

import numpy as np
import pytest

from ortquant_fixes.accuracy.error import Pair
from ortquant_fixes.accuracy.ruin import Judge, damage_of

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape).astype("f")


def damage(expected, actual, name="y", **options):
    judge = Judge(({name: Pair(each, each)} for each in expected), **options)
    return damage_of(name, [judge.error(name, Pair(a, b)) for a, b in zip(expected, actual, strict=True)])


def test_logits_are_judged_by_their_answers_though_an_offset_flatters_their_sqnr():
    logits = normal(8, 32, 500) * 3 + normal(8, 32, 1) * 30 - 80
    found = damage(logits, logits + normal(8, 32, 500))
    assert found.is_ruined and "total variation" in found.figure and found.noise < 0.01
    assert damage(logits, logits + normal(8, 32, 1)).score < 0.01  # A shift of a whole row changes no answer.


def test_noise_in_classes_that_never_win_is_no_ruin():
    logits = normal(32, 1, 1000) / 2 + 12 * np.eye(1000, dtype="f")[RANDOM.integers(1000, size=(32, 1))]
    assert damage(logits, logits + normal(32, 1, 1000) / 2).score < 0.25


def test_a_regression_with_large_values_is_not_taken_for_logits():
    values = normal(8, 32, 8) * 300
    assert damage(values, values + normal(8, 32, 8) * 15).score < 0.05


@pytest.mark.parametrize(
    "sizes",
    [np.float32([1e4, 1, 1, 1]), np.float32([1e4] + [1] * 15)[:, None], np.float32([1e4] + [1] * 7)[:, None, None]],
)
def test_no_large_column_row_or_sample_carries_the_others(sizes):
    values = normal(8, 16, 4) * 50 * sizes
    assert damage(values, values + normal(8, 16, 4) * 40).is_ruined
    assert not damage(values, values + normal(8, 16, 4) * sizes).is_ruined


def test_masked_logits_do_not_count_and_other_values_must_stay_finite():
    logits = normal(8, 16, 40) + np.float32([-1e9] * 20 + [-np.inf] * 4 + [0] * 16)
    assert damage(logits, logits * np.float32(1.001)).score < 0.01
    assert damage(logits, np.where(logits > 2, np.nan, logits)).score == np.inf


def test_integers_are_ruined_past_one_in_ten():
    labels = np.arange(100).reshape(4, 25)
    assert [damage(labels, labels + (labels < count)).is_ruined for count in (9, 12)] == [False, True]


def test_made_up_inputs_that_all_look_alike_do_not_shrink_the_signal():
    embeddings = np.abs(normal(64) * 40) + normal(8, 1, 64)
    noisy = embeddings + normal(8, 1, 64)
    assert damage(embeddings, noisy).is_ruined and damage(embeddings, noisy, is_made_up=True).score < 0.25
