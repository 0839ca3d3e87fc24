import math

import numpy as np
import pytest
from support import refuses

from ortquant_fixes.accuracy.error import Pair, decibels
from ortquant_fixes.measure.bounds import Losses
from ortquant_fixes.measure.evaluation import Evaluation
from ortquant_fixes.measure.metrics import METRICS
from ortquant_fixes.measure.targets import Observation, OwnMetric, parse_target
from ortquant_fixes.measure.timing import Speed
from ortquant_fixes.measure.verdict import MET, MISSED, NOT_SHOWN, Verdict, judge_accuracy, judge_speed
from ortquant_fixes.samples.inputs import Sample


def loss(name, expected, actual, **fields):
    return METRICS[name].loss(Pair(np.float32(expected), np.float32(actual), **fields))


def test_losses_on_known_values():
    pair = [[3, 4], [0, 5]], [[4, 3], [0, 5]]
    assert loss("top1", *pair) == (1, 2) and loss("sqnr", *pair) == (2, 50)
    assert loss("cosine", *pair) == pytest.approx((0.02, 1))
    assert loss("top1", *pair, has_classes=False) is None
    assert loss("top1", [[[3], [4]]], [[[4], [3]]]) == (1, 1)


def test_integers_are_answers_and_have_no_cosine():
    pair = Pair(np.array([1, 2, 3]), np.array([1, 2, 0]))
    assert [METRICS[name].loss(pair) for name in ("top1", "cosine", "sqnr")] == [(1, 3), None, None]
    assert pair.noise_share(False) == pytest.approx(1 / 3)


def test_one_number_is_not_its_own_cosine():
    assert loss("cosine", [2], [1], is_one_number=True) == (0.5, 4)


def test_masked_logits_are_left_out_and_nan_is_wrong():
    assert loss("sqnr", [3, -np.inf], [2, -np.inf]) == (1, 9)
    broken = [5, 1], [np.nan, 1]
    assert loss("top1", *broken) == (1, 1) and loss("cosine", *broken) == (1, 1) and loss("sqnr", *broken)[0] == 26e15
    assert loss("cosine", [0, 0], [0, 0]) == (0, 1) and loss("cosine", [0, 0], [0, 1]) == (1, 1)


def test_decibels_stay_finite():
    assert [decibels(*each) for each in ((100, 1), (1, 0), (0, 1), (1, math.nan), (1, 1e-99))] == [
        20,
        150,
        -150,
        -150,
        150,
    ]


def test_a_shift_of_all_logits_is_harmless_to_answers():
    pair = Pair(np.float32([[9, 11]]), np.float32([[10, 13]]))
    assert (pair.noise_share(False), pair.noise_share(True)) == pytest.approx((5 / 202, 0.5 / 2))


def test_the_drop_in_accuracy_needs_labels_that_fit():
    pair = [[1, 0], [1, 0], [1, 0], [1, 0]], [[0, 1], [0, 1], [0, 1], [0, 1]]
    assert loss("accuracy_drop", *pair, labels=np.array([0, 0, 1, -100])) == (1, 3)
    for labels in (None, np.array([0]), np.array(list("abcd"))):
        assert loss("accuracy_drop", *pair, labels=labels) is None


def test_the_rise_in_perplexity():
    before, after = np.log([[0.5, 0.5], [0.9, 0.1]]), np.log([[0.75, 0.25], [0.1, 0.9]])
    added, tokens = loss("perplexity_rise", before + 7, after, next_tokens=np.array([1, -1]))
    assert tokens == 1 and METRICS["perplexity_rise"].score(added) == pytest.approx(1, abs=1e-5)
    for following in (None, np.array([-1, -1]), np.array([2, 0]), np.array([0])):
        assert loss("perplexity_rise", before, after, next_tokens=following) is None


@pytest.mark.parametrize("target", ["top1=1", " Cosine = 0.9", "sqnr=-3", "accuracy-drop=0", "perplexity_rise=2"])
def test_a_target_is_the_score_of_its_loss(target):
    goal = parse_target(target)
    assert goal.score(goal.allowed_loss) == pytest.approx(float(target.partition("=")[2]))


@pytest.mark.parametrize(
    "target", ["top1=98", "cosine=0", "accuracy=0.9", "cosine", 0.9, "sqnr=inf", "accuracy_drop=1"]
)
def test_a_bad_target(target):
    with refuses("not understood"):
        parse_target(target)


def test_a_metric_and_a_number_go_together():
    for target, metric, message in (
        (None, max, "needs a target"),
        ("top1=1", max, "give a number"),
        (1, "x", "file.py"),
    ):
        with refuses(message):
            parse_target(target, metric)


def observations(values):
    return [Observation({"y": 0}, {"y": value}, Sample({"x": value}, -value, "")) for value in values]


def mean(_expected, actual):
    return np.mean([each["y"] for each in actual])


def test_a_metric_of_ones_own_gets_a_loss_per_sample():
    losses = OwnMetric(mean).losses(observations([0.5, 0.25, 3]))
    assert losses.loss == pytest.approx([0.5, 0.75, -2]) and not losses.are_counts
    many = OwnMetric(mean).losses(observations(np.linspace(0, 4, 100)))
    assert (len(many), many.weight.sum(), many.mean) == (64, 100, pytest.approx(-1))


def test_a_share_of_samples_gets_the_binomial_bound():
    losses = OwnMetric(mean).losses(observations([1] * 97 + [0] * 3))
    assert losses.are_counts and (len(losses), losses.loss.sum()) == (100, 3)
    assert OwnMetric(mean).losses(observations([1, np.nan])).mean == math.inf


@pytest.mark.parametrize(
    ("function", "score"),
    [
        (lambda expected, actual, labels: labels[0], -2),
        (lambda expected, actual, *, labels, feeds: labels[0] * feeds[0]["x"], -4),
        (lambda expected, actual, inputs, truth: truth[0] + 3 * inputs[0]["x"], 4),
        (lambda expected, actual, scale=7: scale, 7),
    ],
)
def test_a_metric_may_ask_for_feeds_and_labels(function, score):
    assert OwnMetric(function)(observations([2])) == score


def test_a_metric_that_holds_its_own_labels_is_recognized():
    seen = observations([1, 2, 3])
    assert not OwnMetric(mean).needs_all(seen)
    assert OwnMetric(lambda _, actual: sum(a["y"] == b for a, b in zip(actual, [1, 2, 3], strict=False))).needs_all(
        seen
    )
    assert OwnMetric(lambda _, actual: actual[2]["y"] * 0).needs_all(seen)


def answers(errors, count):
    return Losses((np.arange(count) < errors).astype(float), np.ones(count), are_counts=True)


@pytest.mark.parametrize(
    ("errors", "count", "outcome", "words"),
    [
        (0, 29, MET, "top1 is 1 (at least 0.9019 with 95% confidence) on 29 samples, and the target is 0.9."),
        (0, 28, NOT_SHOWN, "These samples do show top1=0.89."),
        (3, 30, NOT_SHOWN, "do show top1=0.76."),
        (4, 30, MISSED, "top1 is 0.8667"),
    ],
)
def test_three_verdicts(errors, count, outcome, words):
    found = judge_accuracy(parse_target("top1=0.9"), Evaluation(count, [answers(errors, count)]))
    assert found.outcome == outcome and found.text.startswith(f"Target {outcome}: ") and words in found.text
    assert found.samples_needed == (29 if count == 28 else None)


def test_the_worst_output_decides():
    found = judge_accuracy(parse_target("top1=0.9"), Evaluation(100, [answers(0, 100), answers(20, 100)]))
    assert (found.outcome, found.score) == (MISSED, 0.8)
    found = judge_accuracy(parse_target("top1=0.9"), Evaluation(100, [answers(0, 100), answers(8, 100)]))
    assert found.outcome == NOT_SHOWN


def test_samples_that_made_the_model_show_nothing():
    found = judge_accuracy(parse_target("top1=0.9"), Evaluation(99, [answers(0, 99)]), is_held_out=False)
    assert (found.outcome, found.bound) == (NOT_SHOWN, None)


def test_a_drop_is_bounded_from_above_and_shown_with_enough_digits():
    found = judge_accuracy(parse_target("accuracy_drop=0.05"), Evaluation(100, [answers(0, 100)]))
    assert found.outcome == MET and "at most 0.02951" in found.text
    close = Evaluation(10, [Losses(np.full(10, 0.010002), np.ones(10))])
    assert "cosine is 0.989998" in judge_accuracy(parse_target("cosine=0.99"), close).text


def test_speed_has_three_verdicts_and_the_worse_one_holds():
    outcomes = [judge_speed(Speed(*each))[0] for each in ((1.1, 1, 1.2), (1, 0.9, 1.2), (0.99, 0.9, 1.2))]
    assert outcomes == [MET, NOT_SHOWN, MISSED]
    assert Verdict(NOT_SHOWN, "a").also(MET, "b").text == "Target not shown: a b"
    assert Verdict(NOT_SHOWN, "a").also(MISSED, "b").outcome == MISSED


def test_the_interval_of_a_median():
    assert Speed.of([6, 1, 2, 3, 4, 5]) == Speed(3.5, 1, 6) and Speed.of(range(1, 101)) == Speed(50.5, 40, 61)
