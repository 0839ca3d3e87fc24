"""The search's decisions: what to try next, and what to choose. The models are made and measured elsewhere."""

from __future__ import annotations

import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from ortquant_fixes.measure.evaluation import Evaluation
from ortquant_fixes.measure.targets import Target
from ortquant_fixes.measure.timing import Speed
from ortquant_fixes.measure.verdict import MET, MISSED, judge_accuracy
from ortquant_fixes.search.profiles import SIZE
from ortquant_fixes.search.ranking import Ranking
from ortquant_fixes.search.recipes import ROW_SCALES, Precision, Recipe

F = TypeVar("F")
_SAME_COST = 1.05  # Timings differ by this much from run to run, and so small a gain is not worth any accuracy.
_NEAR = 3  # A loss of up to this many times the target's tells how noise turns into loss near the target.
# Each step of a refinement divides the noise by a factor within these. A smaller one would be lost in chance.
_LEAST_STEP, _MOST_STEP = 2**0.5, 16


@dataclass(frozen=True)
class Candidate:
    """A quantized model, as measured on the selection samples. Lower losses are better."""

    recipe: Recipe
    loss: float
    bound: float
    forecast: float  # A pessimistic estimate of the bound on the held-out samples.
    noise: float
    size: int
    speed: Speed | None  # None where speed is not measured.
    bits: float = 8  # The mean bit width, which is the cost when speed is not measured.
    is_quantized: bool = True
    drift: float = 0  # The part of the forecast that is chance: one standard deviation.
    faults: int = 0  # The hardware's rules that it breaks, and the nodes that it leaves to a CPU.

    @property
    def time(self) -> float:
        return 1 / self.speed.ratio if self.speed else self.bits

    def beats(self, other: Candidate) -> bool:
        """Return whether this one is more accurate, and no worse in speed, size or the hardware's rules."""
        is_closer = (self.bound, self.loss, self.noise) < (other.bound, other.loss, other.noise)
        is_no_worse = self.time <= other.time and self.size <= other.size and self.faults <= other.faults
        return self.is_quantized and is_closer and is_no_worse


class CandidateSource(Protocol):
    def attempt(self, recipe: Recipe) -> Candidate | None:
        """Build and measure a recipe. Return None if it fails, or if there is no time for it."""

    def rank(self, base: Candidate) -> Ranking | None:
        """Rank a candidate's layers by sensitivity. Return None if there is no time for it."""

    def ladder(self, recipe: Recipe) -> list[Precision]: ...

    def is_time_to_refine(self) -> bool:
        """Return whether trying more recipes would leave too little time for mixed precision."""


class Strategy:
    """Decides which recipes to try, which layers to give more precision, and which candidate wins.

    `allowed` is the target as a loss, which grows as the noise's energy to the power `exponent`. Without an
    `objective`, the first candidate that is accurate enough ends the search.
    """

    def __init__(self, runner: CandidateSource, allowed: float, objective: str | None, exponent: float = 1) -> None:
        self.runner, self.allowed, self.objective, self.exponent = runner, allowed, objective, exponent
        self.tried: list[Candidate] = []

    def _is_slow(self, candidate: Candidate) -> bool:
        """Return whether the candidate is so little faster than float that the verdict may fail on speed."""
        speed = None if self.objective == SIZE else candidate.speed
        return speed is not None and (speed.low < 1 or speed.ratio < _SAME_COST)

    def _forecast(self, candidate: Candidate) -> float:
        """Return the forecast, raised if the candidate made fewer errors than its noise predicts.

        A few wrong answers more or less are chance, and among many candidates one is bound to be lucky. The noise is
        measured far better, and all candidates together show how much loss it causes.
        """
        near = [each for each in self.tried if each.loss <= _NEAR * self.allowed and math.isfinite(each.noise)]
        total = sum(each.noise**self.exponent for each in near)
        if self.exponent == 1 or not total or candidate not in near:
            return candidate.forecast
        usual = sum(each.loss for each in near) * candidate.noise**self.exponent / total
        return float(candidate.forecast + max(usual - candidate.loss, 0))

    def _shortfall(self, each: Candidate) -> tuple[bool, int, float, bool]:
        """Return a sort key of what keeps a candidate from "met", with the gravest reason first."""
        return not each.is_quantized, each.faults, max(each.loss, self.allowed), self._is_slow(each)

    def _is_accurate(self, candidate: Candidate) -> bool:
        return candidate.is_quantized and max(candidate.loss, self._forecast(candidate)) <= self.allowed

    def _is_sure(self, candidate: Candidate) -> bool:
        return self._is_accurate(candidate) and not (self._is_slow(candidate) or candidate.faults)

    def _choose(self, candidates: Sequence[Candidate]) -> Candidate:
        """Return the cheapest candidate. Ties go to the other one of speed and size, and then to the least noise."""
        costs: list[Callable[[Candidate], float]] = [lambda each: each.time, lambda each: each.size]
        if self.objective == SIZE or all(map(self._is_slow, candidates)):
            costs.reverse()
        for cost in costs:
            least = min(map(cost, candidates))
            candidates = [each for each in candidates if cost(each) <= least * _SAME_COST]
        return min(candidates, key=lambda each: each.noise)

    def _unbeaten(self) -> list[Candidate]:
        return [each for each in self.tried if not any(other.beats(each) for other in self.tried)]

    def best(self) -> Candidate:
        """Return the cheapest candidate that is all but sure to pass, or else one with about the best chance."""
        unbeaten = self._unbeaten()
        least = min(map(self._shortfall, unbeaten))
        rivals = [each for each in unbeaten if self._shortfall(each) == least]
        forecast, drift = min((self._forecast(each), each.drift) for each in rivals)
        if forecast > self.allowed:  # Zero errors give zero variance, so use the median margin.
            forecast += max(drift, statistics.median(each.drift for each in rivals)) / 2
        hopeful = [each for each in rivals if self._forecast(each) <= max(forecast, self.allowed)]
        if (default := self._default_call(rivals[0])) and not any(map(self._is_accurate, hopeful)):
            hopeful = [each for each in (*rivals, default) if each.noise <= default.noise]
        return self._choose(hopeful)

    def _default_call(self, like: Candidate) -> Candidate | None:
        """Return the result of onnxruntime's repaired default call, if it is as near to "met" as `like`.

        A candidate that has no margin is not worth being noisier than that one.
        """
        calls = (each for each in self.tried if each.recipe.is_default_call)
        rivals = [each for each in calls if self._shortfall(each) == self._shortfall(like)]
        return min(rivals, key=lambda each: each.noise, default=None)

    def _could_win(self, candidate: Candidate) -> bool:
        """Return whether the candidate would be chosen if it were accurate enough at the same cost."""
        sure = [each for each in self.tried if self._is_sure(each)]
        if not self.objective:
            return not sure
        if not sure:
            return self._shortfall(replace(candidate, loss=0)) <= min(map(self._shortfall, self.tried))
        if self.objective == SIZE:
            return candidate.size * _SAME_COST < min(each.size for each in sure)
        return candidate.time * _SAME_COST < min(each.time for each in sure)

    def _is_worth_trying(self, recipe: Recipe) -> bool:
        """Return whether a recipe could be chosen, as far as that is known without building it."""
        sure = [each for each in self.tried if self._is_sure(each)]
        twins = [each for each in self.tried if each.recipe.structure == recipe.structure]
        if twins:
            return all(self._could_win(each) and (each.faults or not self._is_accurate(each)) for each in twins)
        if not sure or not self.objective or recipe.is_default_call:
            return not sure
        if ROW_SCALES in recipe.passes:  # They cost a little speed, for an accuracy that may not be needed.
            return not any(each.recipe.dynamic and not each.recipe.raised for each in sure)
        if self.objective == SIZE:
            return not any(each.recipe.bits == 4 for each in sure)
        return not recipe.weights_only  # It is as fast as float.

    def _attempt(self, recipe: Recipe) -> Candidate | None:
        candidate = self.runner.attempt(recipe)
        if candidate and candidate not in self.tried:
            self.tried.append(candidate)
        return candidate

    def run(self, recipes: Sequence[Recipe], refines: bool = True) -> None:
        """Try each recipe. With `refines`, then give more precision to the sensitive layers of those that could win."""
        waiting, wholes, refined = list(recipes), list[Candidate](), set[Recipe]()
        # Weight-only quantization gains no speed, but it is what remains if all others fail. So it is built early.
        fallback = next((each for each in recipes if each.weights_only and self.objective and refines), None)
        while True:
            if fallback and self.objective != SIZE and len(wholes) == 1:
                self._attempt(fallback)
                fallback = None
            done = refined | {each.recipe.structure for each in wholes if self._is_accurate(each)}
            bases = [each for each in wholes if each.is_quantized and each.recipe.structure not in done]
            bases = [each for each in bases if refines and self._could_win(each) and not each.recipe.is_default_call]
            if waiting and not (bases and len(wholes) > 1 and self.runner.is_time_to_refine()):
                recipe = waiting.pop(0)
                if self._is_worth_trying(recipe) and (candidate := self._attempt(recipe)):
                    wholes.append(candidate)
            elif bases:
                base = min(bases, key=lambda each: (self._is_slow(each), each.noise))
                refined.add(base.recipe.structure)
                if ranking := self.runner.rank(base):
                    any(self._refine(base, ranking, step) for step in self.runner.ladder(base.recipe))
            else:
                break
        if fallback:
            self._attempt(fallback)

    def has_usable(self, must_be_fast: bool) -> bool:
        """Return whether some candidate is quantized, and if that is asked for, faster than float."""
        return any(each.is_quantized and not (must_be_fast and self._is_slow(each)) for each in self.tried)

    def _step_up(self, candidate: Candidate) -> float:
        """Estimate the factor by which the noise must fall for the candidate to reach the target."""
        excess = max(candidate.loss, self._forecast(candidate)) / self.allowed if self.allowed > 0 else _MOST_STEP
        return float(min(max(min(excess, _MOST_STEP) ** (1 / self.exponent), _LEAST_STEP), _MOST_STEP))

    def _refine(self, base: Candidate, ranking: Ranking, step: Precision) -> bool:
        """Bisect for the fewest layers that need this precision. Return False if a higher one could still win."""
        # Noises add up, so this is what is left with so many raised.
        left = list(itertools.accumulate(reversed(ranking.harms), initial=0.0))[::-1]
        too_few, enough, cheap, is_settled = 0, len(left), base, False
        left.append(0)
        progress, noise = 0, base.noise  # Where the noise last fell, and to what.
        while too_few + 1 < enough and left[too_few] > left[enough] * _LEAST_STEP and self._could_win(cheap):
            wanted = max(left[too_few] / self._step_up(cheap), (left[too_few] * left[enough]) ** 0.5)
            count = next((count for count in range(too_few + 1, enough) if left[count] <= wanted), enough - 1)
            candidate = self._attempt(ranking.raising(count, step))
            if candidate is None:
                return True
            if self._is_accurate(candidate) or not (candidate.is_quantized and self._could_win(candidate)):
                enough, is_settled = count, is_settled or (candidate.is_quantized and candidate.faults <= base.faults)
            elif left[count] * _MOST_STEP <= left[progress] and candidate.noise * _LEAST_STEP > noise:
                break  # What is left of the noise has a cause that this step does not cure.
            else:
                too_few, cheap = count, candidate
                if candidate.noise * _LEAST_STEP <= noise:
                    progress, noise = count, candidate.noise
        return is_settled

    def finalists(self) -> list[Candidate]:
        """Return the candidates to test on the held-out samples, from the safest to the cheapest.

        Few selection samples make a forecast too hopeful at times, and too wary at others. So `best` comes after the
        most accurate candidate and the most accurate fast one, and before the cheapest that only lacks a margin.
        """
        best = self.best()
        usable = [each for each in self.tried if each.is_quantized and each.faults <= best.faults]
        reaching = [each for each in usable if each.loss <= self.allowed]
        if best not in reaching:
            return [best]
        fast = [each for each in reaching if not self._is_slow(each)] or [best]
        safer = [min(group, key=lambda each: each.noise) for group in (reaching, fast)]
        cheaper = [each for each in fast if self._is_sure(best) and self._could_win(each)]
        if default := self._default_call(best):
            cheaper = [each for each in cheaper if each.noise <= default.noise]
        ladder = [*(each for each in safer if each.noise < best.noise), best, self._choose(cheaper or [best])]
        return list(dict.fromkeys(reversed(ladder)))[::-1]


def confirm(
    finalists: Sequence[F], best: F, evaluate: Callable[[F], Evaluation], target: Target, deadline: float
) -> tuple[F, Evaluation]:
    """Test the finalists in their order, and return the last one that gets the same outcome as the first.

    The order is fixed beforehand, and the first that falls short ends it. So a false "met" needs the first finalist
    that truly misses the target to pass, and is as rare as with one model alone. This is fixed-sequence testing.
    Only "met", with time to spare, leads past `best`.
    """
    first_outcome = None
    for candidate in finalists:
        start = time.monotonic()
        evaluation = evaluate(candidate)
        outcome = MISSED if evaluation.ruined else judge_accuracy(target, evaluation).outcome
        first_outcome = first_outcome or outcome
        if outcome != first_outcome:
            break
        confirmed = candidate, evaluation
        seconds = time.monotonic() - start
        has_time = time.monotonic() + seconds <= deadline
        if outcome == MISSED or (candidate is best and not (outcome == MET and has_time)):
            break
    return confirmed
