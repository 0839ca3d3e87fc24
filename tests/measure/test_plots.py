import re

import pytest

from ortquant_fixes.measure.plots import Point, score_scale, tradeoff_plot


def test_the_scale_spreads_the_region_near_the_target():
    scale = score_scale("cosine", [0.2, 0.989, 0.995], 0.99)
    assert scale.ticks[0] == 0 and scale.ticks[-1] >= 0.995
    assert scale.share(0.995) - scale.share(0.989) > 0.1 and scale.share(0.2) < 0.1


def test_a_perfect_score_is_at_the_top_and_a_wide_range_has_few_ticks():
    scale = score_scale("top1", [0.9, 1], 0.99)
    assert scale.share(1) == 1 > scale.share(0.99)
    assert score_scale("cosine", [0.3, 0.99998], 0.9).ticks == pytest.approx(
        [0, 0.9, 0.99, 0.999, 0.9999, 0.99999], abs=1e-5
    )


def test_a_drop_is_spread_on_both_sides_of_zero():
    scale = score_scale("accuracy_drop", [-0.004, 0.5], 0.01)
    assert (scale.ticks[0], scale.ticks[-1]) == (-0.005, 1) and scale.share(0.01) - scale.share(0) > 0.15
    assert score_scale("sqnr", [12, 38], 30).ticks == [10, 20, 30, 40]


def test_points_have_whiskers_and_labels_that_do_not_overlap():
    points = [Point(label, "", 2, 30, bound=20, cost_interval=(1.5, 2)) for label in ("a", "b")]
    svg = tradeoff_plot(points, "speed", "sqnr", 25)
    assert svg.count('d="M730.0 14.0V276.0m-3 0h6"') == svg.count('d="M403.0 14.0H730.0"') == 2
    assert re.findall(r'y="([\d.]+)">[ab]<', svg) == ["10.0", "22.0"]
