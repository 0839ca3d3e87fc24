import math

import numpy as np
import pytest

from ortquant_fixes.measure.bounds import Losses, Shares, binomial_bound


def counts(errors, each=1):
    return Losses(np.array(errors, float), np.full(len(errors), float(each)), are_counts=True)


def amounts(values):
    return Losses(np.array(values, float), np.ones(len(values)))


@pytest.mark.parametrize(
    ("errors", "count", "bound"),
    [
        (0, 59, 1 - 0.05 ** (1 / 59)),
        (1, 10, 0.39416),
        (0.2, 10, 0.39416),
        (5, 100, 0.10225),
        (9, 10, 0.99488),
        (4, 4, 1),
    ],
)
def test_the_binomial_bound_is_clopper_and_pearsons(errors, count, bound):
    assert binomial_bound(errors, count) == pytest.approx(bound, abs=1e-5)


def test_one_answer_a_sample_gets_the_exact_bound():
    assert counts([1] * 5 + [0] * 95).bound == pytest.approx(binomial_bound(5, 100))


def test_without_an_error_the_samples_count_and_not_their_tokens():
    assert counts([0] * 20, each=1000).bound == pytest.approx(binomial_bound(0, 20))


def test_tokens_that_err_together_get_a_wider_bound_than_scattered_errors():
    together, scattered = counts([100] * 3 + [0] * 27, 100), counts([9, 10, 11] * 10, 100)
    assert together.mean == scattered.mean == pytest.approx(0.1)
    assert 0.1 < scattered.bound < 0.105 and 0.2 < together.bound <= binomial_bound(3, 30)


def test_few_samples_of_many_tokens_get_the_binomial_bound():
    assert counts([9, 10, 11] * 3, 100).bound == pytest.approx(binomial_bound(1, 9))


def test_corrections_do_not_cancel_the_doubt_about_errors():
    balanced = counts([1] * 3 + [-1] * 3 + [0] * 94)
    assert balanced.mean == 0 and balanced.bound == pytest.approx(math.hypot(0.07571 - 0.03, 0.03 - 0.00823), abs=1e-4)


def test_the_mean_weighs_samples_by_their_answers():
    assert Losses(np.array([1.0, 0]), np.array([1.0, 9])).mean == pytest.approx(0.1)


def test_a_bootstrap_needs_ten_samples():
    assert amounts([0.01] * 9).bound == math.inf and amounts([0.01] * 10).bound == pytest.approx(0.01)


def test_on_many_normal_samples_the_bound_is_near_the_textbooks():
    values = np.random.default_rng(0).normal(5, 1, 3000)
    assert 1.65 < (amounts(values).bound - values.mean()) * math.sqrt(3000) / values.std() < 2


def test_a_rare_loss_counts_as_a_rare_event():
    assert amounts([2] + [0] * 19).bound == pytest.approx(2 * binomial_bound(1, 20), rel=0.04)


@pytest.mark.parametrize(
    ("losses", "unseen"),
    [
        (amounts([1] * 16 + [2] * 4), 2**4),
        (amounts([1] * 16 + [100] * 4), 2500),
        (amounts([1] * 19 + [9]), 9),
        (amounts([-1] * 16 + [1] * 4), 7),
        (counts([1] * 16 + [2] * 4, 100), 0.05),
        (counts([10] * 16 + [90] * 4, 100), 1),
    ],
)
def test_the_unseen_sample_lies_further_out_the_longer_the_tail_is(losses, unseen):
    assert losses._unseen_loss() == pytest.approx(unseen)


def test_a_bootstrap_of_counts_needs_five_samples_that_err():
    assert counts([1] * 4 + [0] * 36, 100).bound == pytest.approx(binomial_bound(1, 40))
    assert counts([1] * 5 + [0] * 35, 100).bound < 0.01


def test_more_lost_objects_never_give_a_better_bound_and_a_few_do_not_hide_a_good_model():
    bounds = [Shares(np.arange(24) < lost, np.tile([2.0, 2, 4, 6], 6)).bound for lost in range(5)]
    assert bounds == sorted(bounds) and bounds[0] == binomial_bound(0, 24) and bounds[-1] < 0.15


def test_the_bound_covers_a_long_tail():
    random = np.random.default_rng(0)
    assert sum(amounts(random.lognormal(-0.5, 1, 15)).bound < 1 for _ in range(300)) <= 15


def test_how_many_samples_would_settle_it():
    assert 299 <= counts([0] * 4).samples_needed(0.01) <= 329
    assert counts([1, 0]).samples_needed(0.5) is None
    assert amounts([0.1] * 3).samples_needed(0.2) == 10
    losses = amounts([1, 3] * 20)
    assert losses.samples_needed((losses.bound + losses.mean) / 2) == pytest.approx(4 * 40, rel=0.11)


def test_the_forecast_leaves_a_margin_that_shrinks_with_more_samples():
    losses = amounts([1, 3] * 10)
    error, outlier = math.sqrt(1 / 19), 20 * losses.mean * binomial_bound(0, 20)
    assert losses.forecast(20, 9) == pytest.approx(losses.bound + 2.326 * error * math.sqrt(2) + outlier)
    assert losses.mean < losses.forecast(80, 9) < losses.forecast(20, 9)
    assert losses.forecast(5, 9) == pytest.approx(2 + 2.326 * error * math.sqrt(5))
    assert amounts([1, 3]).forecast(50, 9) == pytest.approx(2 + 2.326 * math.sqrt(1.04) + 2 * 1.645 * 0.2)


def test_the_forecast_asks_for_no_bound_that_nothing_could_reach():
    flawless = counts([0] * 20)
    assert flawless.forecast(100, 0.05) == pytest.approx(binomial_bound(0, 100)) and flawless.forecast(100, 0.01) == 0
