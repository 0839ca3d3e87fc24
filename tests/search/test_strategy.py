"""The search's decisions, on made-up candidates. The target allows a loss of 1."""

from dataclasses import replace

import pytest

from ortquant_fixes.measure.running import Speed
from ortquant_fixes.search.ranking import Culprit
from ortquant_fixes.search.recipes import Precision, Recipe
from ortquant_fixes.search.strategy import Candidate, Strategy

FLOAT, BLOCKS = Precision.FLOAT, Precision.BLOCKS_8


def made_up(name, loss=0.5, speed=2.0, size=100, **fields):
    fields = {"forecast": loss * 1.1, "cautious_forecast": loss * 1.2, "noise": loss, **fields}
    timing = speed and Speed(speed, speed - 0.02, speed + 0.02)
    return Candidate(Recipe(method=name, weight_type=name), loss=loss, size=size, speed=timing, **fields)


class Trials:
    """Raising tensor `i` removes `harms[i]` of the loss, and costs some speed and size."""

    def __init__(self, wholes, harms=(), ladder=(FLOAT,), time_used=0.0, claimed=None):
        self.wholes, self.harms, self.claimed = {each.recipe: each for each in wholes}, harms, claimed or harms
        self.ladder, self.share_of_time_used = lambda _: ladder, lambda: time_used
        self.log = []

    def attempt(self, recipe):
        self.log.append((recipe.method, len(recipe.raised)))
        base = self.wholes[replace(recipe, raised=frozenset())]
        if not recipe.raised:
            return base
        loss = base.loss - sum(self.harms[name] for name, _ in recipe.raised)
        cost = 1 + sum(0.1 if step is FLOAT else 0.01 for _, step in recipe.raised)
        return replace(made_up("", loss, base.speed.ratio / cost, base.size * cost), recipe=recipe)

    def rank(self, base):
        return [
            Culprit(harm, {step: [frozenset({(i, step)})] for step in Precision}) for i, harm in enumerate(self.claimed)
        ]


def search(trials, objective="speed", exponent=1):
    strategy = Strategy(trials, 1, objective, 400, exponent)
    strategy.run(list(trials.wholes))
    return strategy.best().recipe


CHOICES = {
    "the fastest": (made_up("", 0.1, 2), made_up("winner", 0.8, 2.11)),
    "as fast, the smallest": (made_up("", 0.1, 2.09), made_up("winner", 0.8, 2, size=96)),
    "as fast within its interval, the smallest": (
        made_up("", 0.1, 1.8),
        replace(made_up("winner", size=70), speed=Speed(1.6, 1.3, 1.8)),
    ),
    "as fast and small, the least noisy": (made_up("", 0.8, 2.09, size=98), made_up("winner", 0.1, 2)),
    "a margin beats speed": (made_up("", 0.95, 3), made_up("winner", 0.5, 1.5)),
    "luck is not worth a little speed": (made_up("", 0.9, 4), made_up("winner", 0.5, 1.7)),
    "certainty is not worth most of the gain": (made_up("", 0.5, 1.5), made_up("winner", 0.9, 4)),
    "a forecast on the target is enough": (made_up("", 0.1, 2), made_up("winner", 0.5, 3, forecast=1)),
    "without a margin, the best chance": (made_up("", 0.92, 3, forecast=1.5), made_up("winner", 0.95, 2)),
    "a chance beats being slower than float": (made_up("", 0.1, 0.9), made_up("winner", 1, 1.5)),
    "a speed that may be noise is not fast": (made_up("", 0.1, 1.01), made_up("winner", 0.95, 1.5)),
    "nor is one that the next timing may not show": (made_up("", 0.1, 1.06), made_up("winner", 0.95, 1.5)),
    "a small gain that is sure to show beats a chance": (made_up("", 0.95, 1.5), made_up("winner", 0.1, 1.08)),
    "barely faster beats slower and smaller": (made_up("", 0.1, 0.9, size=50), made_up("winner", 0.1, 1.04)),
    "accurate and slow beats fast and wrong": (made_up("", 2, 3), made_up("winner", 0.5, 0.5)),
    "all slower than float, the smallest": (made_up("", 0.1, 0.9), made_up("winner", 0.5, 0.5, size=50)),
    "all wrong, the most accurate": (made_up("", 3, 3, noise=0), made_up("winner", 2, 1.1)),
    "something must be quantized": (made_up("", 0, 3, is_quantized=False), made_up("winner", 2)),
    "untimed, the fewest bits": (made_up("", 0.1, None, bits=16), made_up("winner", 0.5, None, bits=9)),
}


@pytest.mark.parametrize("candidates", CHOICES.values(), ids=CHOICES)
def test_the_choice(candidates):
    assert search(Trials(candidates)).method == search(Trials(candidates[::-1])).method == "winner"


@pytest.mark.parametrize(("size", "winner"), [(125, "faster"), (126, "small")])
def test_certainty_is_bought_with_speed_rather_than_with_much_size(size, winner):
    lucky, faster, small = made_up("lucky", 0.9, 3), made_up("faster", 0.5, 2.4, size), made_up("small", 0.5, 2)
    assert search(Trials([lucky, faster, small])).method == winner
    assert search(Trials([lucky, faster])).method == "faster"


def test_for_size_the_smallest_wins_however_slow():
    trials = Trials([made_up("fast", speed=3), made_up("small", speed=0.3, size=60), made_up("wrong", 2, size=30)])
    assert search(trials, "size").method == "small"


@pytest.mark.parametrize(("size", "winner"), [(250, "sure"), (251, "lucky")])
def test_for_size_too_certainty_is_worth_half_of_the_gain(size, winner):
    assert search(Trials([made_up("lucky", 0.9), made_up("sure", size=size)]), "size").method == winner


def test_the_harms_tell_how_many_to_raise_first():
    trials = Trials([made_up("a", 3.5, 9)], harms=[1] * 3 + [0.01] * 29)
    assert search(trials).at(FLOAT) == [0, 1, 2] and trials.log[1] == ("a", 3)
    trials = Trials([made_up("a", 1.65, 9)], harms=[0.5, 0.5, 0.3, 0.3] + [0.005] * 28)
    search(trials, exponent=0.5)
    assert trials.log[1] == ("a", 3)


def test_the_count_doubles_and_then_the_gap_is_halved():
    trials = Trials([made_up("a", 5.5, 9)], harms=[1] * 5 + [0] * 11, claimed=[9] + [0] * 15)
    assert len(search(trials).raised) == 5 and [count for _, count in trials.log] == [0, 1, 2, 4, 8, 6, 5]


def test_a_candidate_that_is_only_likely_is_refined_until_it_is_sure():
    assert len(search(Trials([made_up("a", 0.9)], harms=[0.1, 0.1])).raised) == 1
    trials = Trials([made_up("a", 0.9, speed=1.3)], harms=[0.001] * 64, claimed=[9] + [0] * 63)
    assert not search(trials).raised and max(count for _, count in trials.log) == 2


def test_the_next_step_of_the_ladder_comes_before_float():
    trials = Trials([made_up("a", 1.5)], harms=[1, 0.1], ladder=(BLOCKS, FLOAT))
    assert search(trials).raised == {(0, BLOCKS)} and len(trials.log) == 2


def test_what_cannot_beat_a_good_candidate_is_not_refined():
    trials = Trials([made_up("good", speed=2), made_up("wrong", 2, speed=2.05)], harms=[2])
    assert search(trials).method == "good" and len(trials.log) == 2


@pytest.mark.parametrize(("loss", "speed"), [(2, 2), (2.1, 3)])
def test_a_variant_of_a_recipe_that_is_slower_or_far_noisier_is_not_built(loss, speed):
    wholes = [made_up("good", speed=3), made_up("slow", loss, speed)]
    variants = [replace(each, recipe=replace(each.recipe, method=f"{each.recipe.method} too")) for each in wholes]
    search(trials := Trials(wholes + variants))
    assert [name for name, _ in trials.log] == ["good", "slow", "good too"]


def test_refining_stops_once_it_is_dearer_than_a_good_candidate():
    trials = Trials([made_up("good", speed=2), made_up("wrong", 9, 2.4)], harms=[0.1] * 64, claimed=[9] + [0] * 63)
    assert search(trials).method == "good" and max(count for _, count in trials.log) == 2


def test_the_cheapest_of_the_accurate_is_refined_first():
    trials = Trials([made_up("noisy", 20, 4), made_up("slow", 1.2, 1.2), made_up("fast", 2, 3)], harms=[1.5])
    assert search(trials).method == "fast" and trials.log[3] == ("fast", 1)


@pytest.mark.parametrize(("speed", "first"), [(2.28, "quiet"), (2.32, "fast")])
def test_a_little_more_speed_does_not_make_a_noisier_recipe_the_first_to_refine(speed, first):
    search(trials := Trials([made_up("fast", 2, speed), made_up("quiet", 1.1, 2)], harms=[1.5]))
    assert trials.log[2] == (first, 1)


@pytest.mark.parametrize(("time_used", "third"), [(0.3, ("c", 0)), (0.4, ("b", 1))])
def test_when_time_is_short_refining_comes_before_further_recipes(time_used, third):
    trials = Trials([made_up("a", 9), made_up("b", 1.5), made_up("c", 9)], harms=[1], time_used=time_used)
    search(trials)
    assert trials.log[:3] == [("a", 0), ("b", 0), third] and ("c", 0) in trials.log


@pytest.mark.parametrize(
    ("other", "is_named"),
    [(made_up("other", 0.95, 4), True), (made_up("other", 0.95, 1.4), False), (made_up("other", 1.05, 4), False)],
    ids=["far faster", "a little faster", "misses the target"],
)
def test_a_far_cheaper_candidate_that_only_lacks_a_margin_is_named(other, is_named):
    trials = Trials([made_up("safe", 0.1, 1.2), other])
    strategy = Strategy(trials, 1, "speed", 400)
    strategy.run(list(trials.wholes))
    assert strategy.best().recipe.method == "safe"
    assert strategy.held_back_by_few_samples(strategy.best()) == (other if is_named else None)
