"""The search's decisions, on made-up candidates. The target allows a loss of 1."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from ortquant_fixes.measure.timing import Speed
from ortquant_fixes.search.recipes import Precision, Recipe
from ortquant_fixes.search.strategy import Candidate, Strategy

FLOAT, WEIGHTS = Precision.FLOAT, Precision.WEIGHTS_8


def made_up(name, loss=0.5, speed=2.0, size=100, kind=(), **fields):
    fields = {"bound": loss * 1.1, "forecast": loss * 1.2, "noise": loss, **fields}
    timing = speed and Speed(speed, speed - 0.02, speed + 0.02)
    return Candidate(Recipe(method=name, weight_type=name, **dict(kind)), loss=loss, size=size, speed=timing, **fields)


class Trials:
    """Raising node `i` to one of the `helpful` steps removes `harms[i]` of the loss. It costs some speed and size."""

    def __init__(self, wholes, harms=(), ladder=(FLOAT,), is_late=False, helpful=(FLOAT, WEIGHTS)):
        self.wholes, self.harms, self.helpful = {each.recipe: each for each in wholes}, harms, helpful
        self.ladder, self.is_time_to_refine = lambda _: ladder, lambda: is_late
        self.log = []

    def attempt(self, recipe):
        self.log.append((recipe.method, len(recipe.raised)))
        base, count = self.wholes[replace(recipe, raised=frozenset())], len(recipe.raised)
        if not count:
            return base
        loss = base.loss - sum(self.harms[index] for index, step in recipe.raised if step in self.helpful)
        return replace(made_up("", loss, base.speed.ratio * 0.97**count, base.size + count), recipe=recipe)

    def rank(self, base):
        def raising(count, step):
            return base.recipe.raising((index, step) for index in range(count))

        return SimpleNamespace(harms=self.harms, raising=raising)


def run(trials, objective="speed"):
    strategy = Strategy(trials, 1, objective)
    strategy.run(list(trials.wholes))
    return strategy


def search(trials, objective="speed"):
    return run(trials, objective).best().recipe


CHOICES = {
    "the fastest": (made_up("", 0.1, 2), made_up("winner", 0.8, 3)),
    "as fast, the smallest": (made_up("", 0.1, 2.09), made_up("winner", 0.8, 2, size=90)),
    "as fast and small, the least noisy": (made_up("", 0.8, 2.09, size=98), made_up("winner", 0.1, 2)),
    "a margin beats speed": (made_up("", 0.95, 3), made_up("winner", 0.5, 1.5)),
    "without a margin, the best chance": (made_up("", 0.97, 3, forecast=1.5), made_up("winner", 0.95, 2)),
    "chances that differ by chance, the fastest": (
        made_up("", 0.9, 1.2, forecast=1.2, drift=0.2),
        made_up("winner", 0.95, 2, forecast=1.25, drift=0.2),
    ),
    "without a margin, none that is noisier than the default call": (
        made_up("", 0.95, 2, forecast=1.25, drift=0.2),
        made_up("winner", 0.9, 1.8, forecast=1.2, drift=0.2, kind={"passed": ()}),
    ),
    "one that keeps the hardware's rules": (made_up("", 0.1, 3, faults=1), made_up("winner", 0.8, 2)),
    "a gain of 2% is none": (replace(made_up("", 0.1), speed=Speed(1.02, 1.01, 1.03)), made_up("winner", 0.95, 1.5)),
    "a chance beats being slower than float": (made_up("", 0.1, 0.9), made_up("winner", 1, 1.5)),
    "a speed that may be noise is not fast": (made_up("", 0.1, 1.01), made_up("winner", 0.95, 1.5)),
    "accurate and slow beats fast and wrong": (made_up("", 2, 3), made_up("winner", 0.5, 0.5)),
    "all slower than float, the smallest": (made_up("", 0.1, 0.9), made_up("winner", 0.5, 0.5, size=50)),
    "all wrong, the most accurate": (made_up("", 3, 3, noise=0), made_up("winner", 2, 1.1)),
    "something must be quantized": (made_up("", 0, 3, is_quantized=False), made_up("winner", 2)),
    "untimed, the fewest bits": (made_up("", 0.1, None, bits=16), made_up("winner", 0.5, None, bits=9)),
    "without a bound, the accurate one is not beaten": (
        made_up("", 9, 3, size=50, bound=float("inf")),
        made_up("winner", bound=float("inf")),
    ),
    "never one that is beaten in speed, size and bound": (
        made_up("", 0.9, 1.46, size=53, bound=1.4, forecast=1.1),
        made_up("winner", 0.95, 2.19, size=28, bound=1.2, forecast=1.3),
    ),
}


@pytest.mark.parametrize("candidates", CHOICES.values(), ids=CHOICES)
def test_the_choice(candidates):
    assert search(Trials(candidates)).method == search(Trials(candidates[::-1])).method == "winner"


def test_for_size_the_smallest_wins_however_slow_and_of_those_as_small_the_fastest():
    wholes = [made_up("fast", speed=3), made_up("small", speed=0.3, size=60), made_up("wrong", 2, size=30)]
    assert search(Trials(wholes), "size").method == "small"
    assert search(Trials([*wholes, made_up("both", 0.6, speed=1, size=62)]), "size").method == "both"


def test_without_an_objective_the_first_accurate_candidate_ends_the_search():
    trials = Trials([made_up("wrong", 2, None), made_up("good", speed=None), made_up("better", 0.1, None)], harms=[2])
    assert search(trials, None).method == "good" and len(trials.log) == 2


def test_a_refinement_closes_in_on_the_fewest_nodes_in_a_few_steps():
    harms = [8 / 2 ** (index / 2) * 0.3 for index in range(30)]
    trials = Trials([made_up("a", sum(harms), 9)], harms)
    assert len(search(trials).raised) == 7 and len(trials.log) <= 5


def test_a_refinement_ends_where_raising_nodes_no_longer_lowers_the_noise():
    trials = Trials([made_up("a", 1.1, 9)], harms=[2**-index for index in range(40)], helpful=())
    assert search(trials).raised == set() and len(trials.log) <= 6


def test_a_lucky_count_of_errors_does_not_make_a_noisy_candidate_sure():
    lucky, quiet = made_up("lucky", 0.4, 3, noise=4, forecast=0.9), made_up("quiet", 0.3, 2, noise=0.25)
    strategy = Strategy(Trials([lucky, made_up("as noisy", 1.6, 3, noise=4), quiet]), 1, "speed", exponent=0.5)
    strategy.run(list(strategy.runner.wholes))
    assert strategy.best() == quiet


def test_a_ruined_recipe_is_refined_too():
    trials = Trials([made_up("a", 9, 9, forecast=float("inf"))], harms=[8.5, 0.2, 0.1, 0.1])
    assert search(trials).at(FLOAT) == [0]


@pytest.mark.parametrize(("helpful", "step"), [((WEIGHTS, FLOAT), WEIGHTS), ((FLOAT,), FLOAT)])
def test_float_is_tried_only_if_the_step_below_it_is_not_enough(helpful, step):
    trials = Trials([made_up("a", 1.5)], harms=[1, 0.1], ladder=(WEIGHTS, FLOAT), helpful=helpful)
    assert search(trials).raised == {(0, step)} and (len(trials.log) == 2) == (step is WEIGHTS)


def test_what_cannot_beat_a_sure_candidate_is_not_refined():
    trials = Trials([made_up("good", speed=2), made_up("wrong", 2, speed=2.05)], harms=[2])
    assert search(trials).method == "good" and len(trials.log) == 2


def test_what_cannot_beat_a_sure_candidate_is_not_built():
    wholes = [made_up("good", speed=3), made_up("slow", 2, 2), made_up("fast", 2, 4)]
    twins = [replace(each, recipe=replace(each.recipe, method=f"{each.recipe.method} too")) for each in wholes]
    search(trials := Trials([*wholes, *twins, made_up("weights", kind={"weights_only": True})]))
    assert [name for name, _ in trials.log] == ["good", "weights", "slow", "fast", "fast too"]  # With the fallback.
    search(trials := Trials([made_up("4 bits", kind={"bits": 4}), made_up("8 bits")]), "size")
    assert trials.log == [("4 bits", 0)]


def test_of_the_recipes_that_could_win_the_least_noisy_is_refined_first():
    trials = Trials([made_up("noisy", 20, 4), made_up("slow", 1.2, 0.8), made_up("fast", 2, 3)], harms=[1.5])
    assert search(trials).method == "fast" and trials.log[3] == ("fast", 1)


@pytest.mark.parametrize(("is_late", "third"), [(False, ("c", 0)), (True, ("b", 1))])
def test_each_whole_recipe_comes_before_refining_unless_time_is_short(is_late, third):
    trials = Trials([made_up("a", 9), made_up("b", 1.5), made_up("c", 9)], harms=[1], is_late=is_late)
    search(trials)
    assert trials.log[:3] == [("a", 0), ("b", 0), third] and ("c", 0) in trials.log


FINALISTS = {
    "a faster one that only lacks a margin comes last": (made_up("other", 0.95, 4), ["best", "other"]),
    "not if it is as fast": (made_up("other", 0.95, 2.02), ["best"]),
    "not if it misses the target": (made_up("other", 1.05, 4), ["best"]),
    "a safer one comes first": (made_up("other", 0.1, 1.2), ["other", "best"]),
    "also if it is slower than float": (made_up("other", 0.1, 0.9), ["other", "best"]),
}


@pytest.mark.parametrize(("other", "names"), FINALISTS.values(), ids=FINALISTS)
def test_the_finalists(other, names):
    strategy = run(Trials([other, made_up("best", 0.5, 2)]))
    assert strategy.best().recipe.method == "best"
    assert [each.recipe.method for each in strategy.finalists()] == names


def test_a_choice_without_a_margin_also_has_safer_finalists_before_it():
    risky, safe = (
        made_up("risky", 0.95, 2, forecast=1.25, drift=0.2),
        made_up("safe", 0.9, 1.2, forecast=1.2, drift=0.2),
    )
    assert run(Trials([risky, safe])).finalists() == [safe, risky]


@pytest.mark.parametrize(("noise", "is_tested"), [(0.7, True), (0.9, False)])
def test_a_finalist_without_a_margin_is_no_noisier_than_the_default_call(noise, is_tested):
    default = made_up("default", 0.8, 1.5, kind={"passed": ()}, forecast=1.2)
    cheap = made_up("cheap", 0.9, 3, forecast=1.5, noise=noise)
    strategy = Strategy(Trials([]), 1, "speed")
    strategy.tried = [default, cheap, made_up("best", 0.5, 2)]
    assert (cheap in strategy.finalists()) == is_tested
