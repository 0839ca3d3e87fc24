"""The search's decisions: what to try next, and what to choose. The models are made and measured elsewhere."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ortquant_fixes.measure.running import Speed
from ortquant_fixes.search.profiles import SIZE
from ortquant_fixes.search.ranking import Culprit
from ortquant_fixes.search.recipes import Precision, Recipe
from ortquant_fixes.search.thresholds import THRESHOLDS

_FLOAT_BITS = 32


@dataclass(frozen=True)
class Candidate:
    """A quantized model, as measured on the selection samples. Lower losses are better."""

    recipe: Recipe
    loss: float
    forecast: float  # What the bound on the held-out samples is likely to stay below.
    cautious_forecast: float  # What it is all but sure to stay below.
    noise: float
    size: int
    speed: Speed | None  # None where the profile's speed cannot be measured.
    bits: float = 8  # Then this stands in for time: the mean precision of the nodes.
    is_quantized: bool = True

    @property
    def time(self) -> float:
        return 1 / self.speed.ratio if self.speed else self.bits


class Trials(Protocol):
    def attempt(self, recipe: Recipe) -> Candidate | None:
        """None if the recipe fails, or there is no time for it."""

    def rank(self, base: Candidate) -> list[Culprit]:
        """Empty if there is no time for it."""

    def ladder(self, recipe: Recipe) -> list[Precision]: ...

    def share_of_time_used(self) -> float: ...


def _near_least(
    candidates: Sequence[Candidate], cost: Callable[[Candidate], float], tolerance: float
) -> list[Candidate]:
    least = min(map(cost, candidates))
    return [each for each in candidates if cost(each) <= least * tolerance]


class Strategy:
    """`allowed` is the target as a loss. That loss grows as the noise's energy to the power `exponent`."""

    def __init__(self, trials: Trials, allowed: float, objective: str, float_size: int, exponent: float = 1) -> None:
        self.trials, self.allowed, self.by_size, self.exponent = trials, allowed, objective == SIZE, exponent
        self.float_size = float_size
        self.tried: list[Candidate] = []

    def _attempt(self, recipe: Recipe) -> Candidate | None:
        candidate = self.trials.attempt(recipe)
        if candidate and candidate not in self.tried:
            self.tried.append(candidate)
        return candidate

    def _is_likely(self, candidate: Candidate) -> bool:
        """Whether the held-out samples are likely to confirm it."""
        return candidate.is_quantized and candidate.forecast <= self.allowed

    def _is_sure(self, candidate: Candidate) -> bool:
        return candidate.is_quantized and candidate.cautious_forecast <= self.allowed

    def _is_fast_enough(self, candidate: Candidate) -> bool:
        return self.by_size or candidate.speed is None or candidate.speed.low >= 1

    def _is_cheaper(self, first: Candidate, second: Candidate) -> bool:
        """By a margin that counts."""
        is_smaller = first.size * THRESHOLDS.same_size < second.size
        if self.by_size or not (self._is_fast_enough(first) or self._is_fast_enough(second)):
            return is_smaller
        return first.time * THRESHOLDS.same_speed < second.time or (
            is_smaller and first.time <= second.time * THRESHOLDS.same_speed
        )

    def _keeps_half_the_gain(self, candidate: Candidate, other: Candidate) -> bool:
        """The cheapest of many is often one that was lucky, and being sure is worth up to half of its gain."""

        def gain(each: Candidate) -> float:
            if self.by_size or not self._is_fast_enough(other):
                return 1 - each.size / self.float_size
            return 1 - (each.time if each.speed else each.bits / _FLOAT_BITS)

        return gain(candidate) >= min(gain(other), gain(other) * THRESHOLDS.gain_kept_to_be_sure)

    def _could_win(self, candidate: Candidate) -> bool:
        """Whether a more precise, and so dearer, version of it could still be chosen."""
        beats_the_sure = all(self._is_cheaper(candidate, other) for other in self.tried if self._is_sure(other))
        likely = (other for other in self.tried if self._is_likely(other))
        return beats_the_sure and all(self._keeps_half_the_gain(candidate, other) for other in likely)

    def run(self, recipes: Sequence[Recipe]) -> None:
        """Whole recipes first. If they take long, the rest of them wait until the promising ones are refined."""
        waiting, refined = list(recipes), list[Candidate]()
        wholes: list[Candidate] = []
        while True:
            bases = [each for each in wholes if each not in refined and self._is_worth_refining(each)]
            is_early = (
                len(recipes) - len(waiting) < 2 or self.trials.share_of_time_used() < THRESHOLDS.time_for_whole_recipes
            )
            if waiting and (is_early or not bases):
                recipe = waiting.pop(0)
                if not self._is_beaten(recipe) and (candidate := self._attempt(recipe)):
                    wholes.append(candidate)
            elif bases:
                refined.append(base := self._most_promising(bases))
                ranked = self.trials.rank(base)
                for step in self.trials.ladder(base.recipe):
                    if self._could_win(base):
                        self._refine(base, [each for each in ranked if step in each.remedies], step)
            else:
                return

    def _is_beaten(self, recipe: Recipe) -> bool:
        """Known without building it, from a candidate that differs only in its numbers."""
        twins = [each for each in self.tried if each.recipe.structure == recipe.structure]
        sure = [each for each in self.tried if self._is_sure(each)]

        def beats(winner: Candidate, twin: Candidate) -> bool:
            is_far_noisier = twin.noise > winner.noise * THRESHOLDS.similar_noise
            return self._is_cheaper(winner, twin) or (is_far_noisier and not self._is_cheaper(twin, winner))

        return any(beats(winner, twin) for twin in twins for winner in sure)

    def _is_worth_refining(self, base: Candidate) -> bool:
        return base.is_quantized and not self._is_sure(base) and self._could_win(base)

    def _most_promising(self, bases: Sequence[Candidate]) -> Candidate:
        """Of those that are about as accurate as any, the cheapest."""
        bases = [each for each in bases if self._is_fast_enough(each)] or bases
        close = _near_least(bases, lambda each: each.noise, THRESHOLDS.similar_noise)
        return min(self._cheapest(close, THRESHOLDS.same_speed_before_refining), key=lambda each: each.noise)

    def _cheapest(self, candidates: Sequence[Candidate], same_speed: float = THRESHOLDS.same_speed) -> list[Candidate]:
        """Among candidates as fast, the smallest. Where none is faster than float, only size tells them apart."""
        if not self.by_size and any(map(self._is_fast_enough, candidates)):
            fastest = _near_least(candidates, lambda each: each.time, same_speed)
            # On a busy machine timings differ by more, which their intervals show.
            best = 1 / min(each.time for each in candidates)
            candidates = [each for each in candidates if each in fastest or (each.speed and each.speed.high >= best)]
        return _near_least(candidates, lambda each: each.size, THRESHOLDS.same_size)

    def _first_count(self, base: Candidate, ranked: Sequence[Culprit]) -> int:
        """Harms add up, so the loss that must go tells roughly how many to raise."""
        forecast = base.cautious_forecast
        share_left = min(max(self.allowed / forecast, 0), 1) ** (1 / self.exponent) if forecast > 0 else 0
        removed = list(itertools.accumulate(each.harm for each in ranked))
        count = next(count for count, harm in enumerate(removed, 1) if harm >= removed[-1] * (1 - share_left))
        return min(count, max(int(len(ranked) * THRESHOLDS.most_culprits_at_first), 1))

    def _refine(self, base: Candidate, ranked: Sequence[Culprit], step: Precision) -> None:
        """Double the number of raised tensors until that is enough or too dear, then halve the gap."""
        if not ranked:
            return
        too_few, enough, count, cheap = 0, None, self._first_count(base, ranked), base
        dear: Candidate | None = None
        while count not in (too_few, enough):
            groups = {group for each in ranked[:count] for group in each.remedies[step]}
            candidate = self._attempt(base.recipe.raising(itertools.chain(*groups)))
            if candidate is None:
                return
            if self._is_sure(candidate) or not candidate.is_quantized or not self._could_win(candidate):
                enough, dear = count, candidate
            else:
                too_few, cheap = count, candidate
            if dear and self._is_sure(dear) and not self._could_win(cheap):
                return
            count = min(2 * count, len(ranked)) if enough is None else (too_few + enough) // 2
            if enough is not None and enough - too_few <= enough * THRESHOLDS.gap_left_open:
                return

    def _surest_of_the_cheap(self, likely: Sequence[Candidate]) -> Candidate:
        cheapest = min(self._cheapest(likely), key=lambda each: each.noise)
        sure = [each for each in likely if self._is_sure(each) and self._keeps_half_the_gain(each, cheapest)]
        # Where float nodes are a little faster than the step below them, they would buy the margin with much size.
        sure = [each for each in sure if each.size <= cheapest.size * THRESHOLDS.much_larger] or sure
        return min(self._cheapest(sure), key=lambda each: each.noise) if sure else cheapest

    def best(self) -> Candidate:
        """The cheapest that is likely to be confirmed; else the one with the best chance; else the most accurate."""
        usable = [each for each in self.tried if each.is_quantized] or self.tried
        fast = [each for each in usable if self._is_fast_enough(each)]
        # The verdict times the model afresh, so the speed needs a margin too.
        surely_fast = [
            each for each in fast if self.by_size or not each.speed or each.speed.low >= THRESHOLDS.same_speed
        ]
        for group in (surely_fast, fast, usable):
            if likely := [each for each in group if self._is_likely(each)]:
                return self._surest_of_the_cheap(likely)
            if reaching := [each for each in group if each.loss <= self.allowed]:
                return min(reaching, key=lambda each: (each.forecast, each.noise))
        return min(usable, key=lambda each: (each.loss, each.noise))

    def held_back_by_few_samples(self, chosen: Candidate) -> Candidate | None:
        """The surest candidate that reached the target without a margin, and gains over twice what `chosen` does."""
        reaching = [each for each in self.tried if each.is_quantized and each.loss <= self.allowed]
        far_cheaper = [each for each in reaching if not self._keeps_half_the_gain(chosen, each)]
        return min(far_cheaper, key=lambda each: (each.forecast, each.noise), default=None)
