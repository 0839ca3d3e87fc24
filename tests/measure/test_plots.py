import re

import pytest

from ortquant_fixes.measure.plots import Point, score_scale, tradeoff_plot


def test_the_scale_spreads_the_region_near_the_target():
    scale = score_scale("cosine", [0.2, 0.988, 0.994], 0.99)
    assert scale.ticks == pytest.approx([0, 0.9, 0.95, 0.98, 0.985, 0.99, 0.993, 0.995])
    assert scale.share(0.994) - scale.share(0.988) > 0.35 and scale.share(0.9) < 0.15


@pytest.mark.parametrize("target", [0.9, 1, None])
@pytest.mark.parametrize(("score", "share"), [(1, 1), (-1, 0)])
def test_perfect_and_hopeless_scores_are_at_the_edges(target, score, share):
    assert score_scale("top1", [score], target).share(score) == share


def test_other_metrics_are_spread_around_their_targets_too():
    assert score_scale("accuracy_drop", [0.011, 0.025], 0.01).ticks == pytest.approx(
        [0.0075, 0.01, 0.0125, 0.015, 0.02, 0.03]
    )
    assert score_scale("sqnr", [27, 30.5], 30).ticks == [26, 28, 29, 30, 31]
    assert score_scale("mine", [12, 38], 30).ticks == [10, 20, 30, 40]


def test_points_have_whiskers_and_the_chosen_one_keeps_its_label():
    points = [Point(label, "", 2, 30, label == "b", bound=20, cost_interval=(1.5, 2)) for label in "ab"]
    svg = tradeoff_plot(points, "speed", "mine", 25)
    assert svg.count('d="M730.0 14.0V336.0m-3 0h6"') == svg.count('d="M403.0 14.0H730.0"') == 2
    assert re.findall(r">([ab])</text>", svg) == ["b"] and svg.count('class="good"') == 1
