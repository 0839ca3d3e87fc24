"""The search itself: whole recipes first, then the most harmful tensors in float."""

from __future__ import annotations

import time
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

from ortquant_fixes.errors import OrtQuantError, OrtQuantWarning
from ortquant_fixes.graph.loading import load
from ortquant_fixes.measure import metrics
from ortquant_fixes.measure.progress import progress
from ortquant_fixes.measure.quantized_tensors import activation_grids, heavy_nodes
from ortquant_fixes.measure.running import Runner, speedup
from ortquant_fixes.measure.samples import Samples
from ortquant_fixes.search import sensitivity
from ortquant_fixes.search.building import Builder
from ortquant_fixes.search.recipes import Recipe

# Timings differ by this much from run to run, so a smaller gain is not worth any accuracy.
_SAME_SPEED = 1.05
_RANKING_SHARE = 0.35


@dataclass
class Candidate:
    recipe: Recipe
    path: Path
    notes: list[str]
    agreement: dict[str, dict[str, float | None]] = field(default_factory=dict)
    score: float = 0.0
    noise: float = 0.0
    speedup: float = 0.0
    meets: bool = True
    is_safe: bool = True  # It meets the target, and not by luck.
    is_quantized: bool = True


def build(builder: Builder, recipe: Recipe) -> Candidate:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", OrtQuantWarning)
        path = builder.build(recipe)
    return Candidate(recipe, path, [str(each.message) for each in caught if each.category is OrtQuantWarning])


class Search:
    def __init__(
        self,
        builder: Builder,
        original: Runner,
        samples: Samples,
        target: metrics.Target | None,
        threads: int,
        end: float,
    ) -> None:
        self.builder, self.original, self.samples = builder, original, samples
        self.target, self.threads, self.end = target, threads, end
        self.expected = original.outputs(samples)
        if target:
            target.score(self.expected, self.expected)  # A target that cannot apply is refused before the work.
        self.tried: list[Candidate] = []
        self.failures: list[str] = []
        self.ran_out = False
        self._longest = 0.0

    def _has_time(self, candidates: float = 1) -> bool:
        """The final report takes about as long as one more candidate."""
        self.ran_out |= bool(self.tried) and time.monotonic() + (candidates + 1) * self._longest > self.end
        return not self.ran_out

    def _try(self, recipe: Recipe) -> Candidate:
        start = time.monotonic()
        candidate = build(self.builder, recipe)
        runner = Runner(candidate.path, "the quantized model", self.threads)
        actual = runner.outputs(self.samples)
        candidate.agreement, candidate.noise = (
            metrics.agreement(self.expected, actual),
            metrics.noise_share(self.expected, actual),
        )
        candidate.speedup = speedup(self.original, runner, self.samples)
        candidate.is_quantized = bool(heavy_nodes(load(candidate.path, self.builder.weights).graph)[0])
        if self.target:
            candidate.score = self.target.score(self.expected, actual)
            candidate.meets = candidate.score >= self.target.value
            candidate.is_safe = candidate.meets and self.target.outlook(self.expected, actual) >= self.target.value
        self.tried.append(candidate)
        self._longest = max(self._longest, time.monotonic() - start)
        return candidate

    def _least_speed(self) -> float:
        """To make a lucky pass a safe one, at most half of its gain in speed is given up."""
        fastest = max((each.speedup for each in self.tried if each.meets and each.is_quantized), default=0)
        return min((1 + fastest) / 2, fastest / _SAME_SPEED)

    def _speed_to_beat(self) -> float:
        return max([self._least_speed(), *(each.speedup * _SAME_SPEED for each in self.tried if each.is_safe)])

    def run(self, recipes: list[Recipe]) -> Candidate:
        for index, recipe in enumerate(progress(recipes if self.target else recipes[:1], "Trying recipes")):
            try:
                if self._has_time():
                    self._try(recipe)
            except OrtQuantError as error:
                if not self.tried and (not self.target or index == len(recipes) - 1):
                    raise
                self.failures.append(f"The recipe '{recipe.title}' failed: {error}")
        static = [each for each in self.tried if not each.recipe.dynamic and not each.is_safe and each.is_quantized]
        for base in sorted(static, key=lambda each: each.noise):
            if base.speedup > self._speed_to_beat() and self._has_time(2):
                self._refine(base)
        return self._best()

    def _refine(self, base: Candidate) -> None:
        """Double the number of float tensors until the target is met, then halve the gap."""
        builder = self.builder
        grids = activation_grids(load(base.path, builder.weights).graph)
        seconds = (self.end - time.monotonic()) * _RANKING_SHARE
        ranked = sensitivity.rank_tensors(
            builder.model, grids, builder.calibration or self.samples, builder.weights, seconds
        )
        too_few, enough, count = 0, None, min(2, len(ranked))
        seen = {base.recipe.kept_float: base}
        for _ in progress(range(2 * len(ranked).bit_length()), "Keeping tensors float"):
            if count in (too_few, enough) or not self._has_time():
                return
            kept = sensitivity.nodes_around(builder.model.graph, ranked[:count])
            candidate = seen[kept] = seen.get(kept) or self._try(replace(base.recipe, kept_float=kept))
            if candidate.is_safe or not candidate.is_quantized or candidate.speedup < self._speed_to_beat():
                enough = count
            else:
                too_few = count
            count = min(2 * count, len(ranked)) if enough is None else (too_few + enough) // 2

    def _best(self) -> Candidate:
        quantized = [each for each in self.tried if each.is_quantized] or self.tried
        meeting = [each for each in quantized if each.meets and each.speedup >= self._least_speed()]
        meeting = [each for each in meeting if each.speedup >= 1] or meeting
        if not meeting:
            return max(quantized, key=lambda each: (each.score, -each.noise))
        if safe := [each for each in meeting if each.is_safe]:
            fastest = max(each.speedup for each in safe)
            meeting = [each for each in safe if each.speedup * _SAME_SPEED >= fastest]
        return min(meeting, key=lambda each: each.noise)
