"""Build and measure the candidates that the strategy asks for, within the time limit."""

from __future__ import annotations

import filecmp
import itertools
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import NamedTuple

from onnx import ModelProto

from ortquant_fixes.accuracy.check import THOROUGH, ChangedModel, Check
from ortquant_fixes.accuracy.sensitivity import sensitivities
from ortquant_fixes.accuracy.tracing import ScaleGroup
from ortquant_fixes.errors import OrtQuantError, one_line
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of, remove_where
from ortquant_fixes.graph.qdq import heavy_nodes
from ortquant_fixes.measure.comparison import TIMING_SECONDS, TRACING_SECONDS, open_trace
from ortquant_fixes.measure.evaluation import Evaluator
from ortquant_fixes.measure.timing import LEAST_PAIRS, Loaded, Speed, model_bytes, time_against
from ortquant_fixes.runtime.progress import progress
from ortquant_fixes.runtime.sessions import RunError, Runner
from ortquant_fixes.samples.kept import CheckSample
from ortquant_fixes.samples.sources import OutOfTime, Samples
from ortquant_fixes.samples.split import Split
from ortquant_fixes.search import ranking
from ortquant_fixes.search.builder import Builder, Built
from ortquant_fixes.search.int8_storage import int8_readers
from ortquant_fixes.search.profiles import Profile
from ortquant_fixes.search.recipes import STORE, Precision, Recipe
from ortquant_fixes.search.strategy import Candidate
from ortquant_fixes.storage.loading import load

LABEL = "the quantized model"  # What errors call a candidate.
_USUAL_FINALISTS = 2
# The repair of a default call cannot be interrupted, and takes up to about as long as this many other candidates.
_COST_OF_A_REPAIR = 6
_RANKING_SAMPLES, _SOUNDNESS_SAMPLES = 4, 32


@dataclass(frozen=True)
class Clock:
    """Divides the time limit among the phases of a search."""

    start: float
    limit: float

    @property
    def end(self) -> float:
        return self.start + self.limit

    @property
    def selecting_seconds(self) -> float:
        """Return the time that the float model may take on all selection samples together."""
        return self.limit / 50

    @property
    def timing_seconds(self) -> float:
        return min(TIMING_SECONDS, self.limit / 30)

    @property
    def tracing_seconds(self) -> float:
        return min(TRACING_SECONDS, self.limit / 15)


class _RecipeError(Exception):
    """One recipe failed, and others may work."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause


def is_quantized(model: ModelProto, recipe: Recipe) -> bool:
    """Return whether a layer with weights, a table, or an operator that the user asked for is quantized."""
    if heavy_nodes(model.graph)[0] or (
        (STORE in recipe.passes or recipe.is_default_call or "Gather" in recipe.op_types) and int8_readers(model.graph)
    ):
        return True
    is_other_kind = bool(recipe.op_types) and "MatMul" not in recipe.op_types and "Conv" not in recipe.op_types
    return is_other_kind and any(node.op_type == "DequantizeLinear" for node in walk.nodes(model.graph))


def _mean_bits(recipe: Recipe, model: ModelProto) -> float:
    quantized, in_float = map(len, heavy_nodes(model.graph))
    own = 16 if recipe.has_16_bit_activations else 8
    widened = min(len(recipe.at(Precision.BITS_16)), quantized)
    return (own * quantized + 8 * widened + 32 * in_float) / max(quantized + in_float, 1)


class _Accuracy(NamedTuple):
    loss: float
    bound: float
    forecast: float
    drift: float
    noise: dict[int, float]  # By the sample's index.


class CandidateRunner:
    """Builds candidates and measures them on the selection samples. It never reads the held-out ones.

    Without a target, a candidate's loss is its damage score, which is 1 at the threshold of ruin.
    """

    def __init__(
        self,
        builder: Builder,
        evaluator: Evaluator,
        parts: Split,
        profile: Profile,
        clock: Clock,
        outputs: Sequence[str] | None,
        measures_speed: bool = True,
    ) -> None:
        self.builder, self.evaluator, self.profile = builder, evaluator, profile
        self.clock, self.outputs = clock, outputs
        self._is_timed = measures_speed and profile.hardware.is_timed
        self.selection, self.held_out_count = parts.selection, len(parts.held_out)
        self.built: dict[Candidate, Built] = {}
        self.failures: list[tuple[Recipe, Exception]] = []
        self.ran_out = False
        self._worst_first: dict[Candidate, list[int]] = {}
        self._known: dict[Recipe, Candidate | None] = {}
        self._speeds: dict[object, Speed] = {}
        self._durations: list[float] = []  # Of the candidates, without the float steps that they share.
        self._deadline, self.seconds_per_sample = math.inf, 0.0
        self._steps = iter(progress(itertools.count(), "Searching, at step"))

    def is_time_to_refine(self) -> bool:
        return time.monotonic() > (self.clock.start + self._deadline) / 2

    def _has_time(self, candidates: float) -> bool:
        has_time = time.monotonic() + candidates * self.candidate_seconds <= self._deadline
        self.ran_out |= not has_time
        next(self._steps)
        return has_time

    @property
    def judging_seconds(self) -> float:
        """Estimate how long the float model and one candidate take on the held-out samples."""
        return 2 * self.seconds_per_sample * self.held_out_count

    @property
    def timing_seconds(self) -> float:
        """Estimate how long the final timing takes. It needs a few runs, however slow they are."""
        return max(self.clock.timing_seconds, 2 * LEAST_PAIRS * self.seconds_per_sample)

    @property
    def candidate_seconds(self) -> float:
        return min(self._durations, default=0)

    def go_on_until(self, deadline: float) -> None:
        """Let further candidates be tried until this time."""
        self.clock = Clock(now := time.monotonic(), deadline - now)
        self._stop_at(deadline)

    def _stop_at(self, deadline: float) -> None:
        self._deadline, self.selection = deadline, self.selection.until(deadline)
        self.builder.stop_at(deadline)

    def _set_deadline(self) -> None:
        """End the search early enough to leave time for the verdict and its timing."""
        judging = min(_USUAL_FINALISTS * self.judging_seconds, self.clock.limit / 3)
        self._stop_at(self.clock.end - judging - self.timing_seconds - self.candidate_seconds / 2)

    def ladder(self, recipe: Recipe) -> list[Precision]:
        return self.profile.ladder(recipe)

    def attempt(self, recipe: Recipe) -> Candidate | None:
        if recipe not in self._known and self._has_time(_COST_OF_A_REPAIR if recipe.is_default_call else 1):
            self._known[recipe] = None
            try:
                self._known[recipe] = self._measure(recipe)
            except OutOfTime:
                self.ran_out = True
            except _RecipeError as error:
                self.failures.append((recipe, error.cause))
        return self._known.get(recipe)

    def failure_notes(self) -> list[str]:
        return [f"The recipe '{recipe.title}' failed: {one_line(error)}" for recipe, error in self.failures]

    def _check(self, model: ModelProto, samples: Samples) -> Check:
        model, outputs = copy_of(model), self.outputs
        remove_where(model.graph.output, lambda value: bool(outputs and value.name not in outputs))
        return Check(model, self.builder.weights, map(CheckSample, samples), self.profile.hardware.level)

    @cached_property
    def _soundness(self) -> Check:
        return self._check(self.builder.float_model(Recipe()), self.selection.spread(_SOUNDNESS_SAMPLES))

    def _accuracy(self, model: ModelProto, runner: Runner) -> _Accuracy:
        if (target := self.evaluator.target) is None:
            score = ChangedModel(self._soundness, model, runner).damage().score
            return _Accuracy(score, score, score, 0, dict.fromkeys(self.selection.indexes, score))
        found = self.evaluator.evaluate(runner, self.selection, final=False)
        count = self.held_out_count
        forecasts = ((each.forecast(count, target.allowed_loss), each.drift(count)) for each in found.losses)
        forecast, drift = max(forecasts, default=(math.inf, 0))
        return _Accuracy(found.loss, found.bound, forecast, drift, found.noise)

    def _speed(self, recipe: Recipe, model: ModelProto, runner: Runner) -> Speed | None:
        """Time a model once per structure, so that timing noise does not choose among models that are equally fast."""
        structure = recipe.structure, frozenset(Counter(node.op_type for node in walk.nodes(model.graph)).items())
        if self._is_timed and structure not in self._speeds:
            seconds = self.clock.timing_seconds / 2
            self._speeds[structure] = time_against(self.evaluator.original, runner, self.selection, seconds)
        return self._speeds.get(structure)

    def _faults(self, built: Built) -> int:
        hardware = self.profile.hardware
        return hardware.faults(Loaded.of(built.path, self.builder.weights).model) if hardware.rules else 0

    def _build(self, recipe: Recipe) -> tuple[Recipe, Built]:
        done, built = self.builder.build(recipe)
        if self.profile.hardware.rules and (
            cured := self.profile.cured(recipe, load(built.path, self.builder.weights))
        ):
            return self.builder.build(cured)
        return done, built

    def _measure(self, recipe: Recipe) -> Candidate:
        start = time.monotonic() - self.builder.seconds_in_float_steps
        try:
            recipe, built = self._build(recipe)
            for earlier, other in self.built.items():
                if filecmp.cmp(other.path, built.path, shallow=False):
                    return earlier
            model = load(built.path, self.builder.weights)
            runner = self.profile.hardware.open(built.path, LABEL, self.evaluator.threads)
            faults = self._faults(built)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # Upstream raises all kinds.
            raise _RecipeError(error) from error
        built_at = time.monotonic()
        try:
            loss, bound, forecast, drift, noise = self._accuracy(model, runner)
        except RunError as error:
            if error.label != runner.label:
                raise
            raise _RecipeError(error) from error
        seconds_per_sample = (time.monotonic() - built_at) / len(self.selection)
        costs = model_bytes(built.path, model), self._speed(recipe, model, runner), _mean_bits(recipe, model)
        candidate = Candidate(
            recipe, loss, bound, forecast, fmean(noise.values()), *costs, is_quantized(model, recipe), drift, faults
        )
        self._durations.append(time.monotonic() - self.builder.seconds_in_float_steps - start)
        self.seconds_per_sample = seconds_per_sample
        if not self.built:
            self._set_deadline()
        self.built[candidate], self._worst_first[candidate] = built, sorted(noise, key=lambda index: -noise[index])
        return candidate

    def _harms(self, base: Candidate, original: ModelProto, seconds: float) -> Mapping[ScaleGroup, float]:
        """Measure the sensitivity of each layer, or of each tensor if the recipe quantizes more than the layers."""
        weights, worst = self.builder.weights, self._worst_first[base]
        quantized = Loaded.of(self.built[base].path, weights).model
        # The samples that suffer most decide the score, and show best what causes it.
        samples = self.selection.take(worst[: max(len(worst) // 2, _RANKING_SAMPLES)])
        if base.recipe.is_static and not base.recipe.rounds_every_tensor:
            layers = ranking.layer_roundings(base.recipe, original, quantized)
            if layers and (count := int(seconds / max(2 * self.seconds_per_sample * len(layers), 1e-9))):
                check, runs = self._check(original, samples), len(layers) * min(count, _RANKING_SAMPLES)
                if check.is_possible and check.look(THOROUGH):
                    return ranking.harms_of_layers(original, sensitivities(original, layers, check, runs))
        trace = open_trace((original, quantized), samples, self.evaluator, weights)
        trace.run(time.monotonic() + seconds, every_tensor=False)
        return ranking.harms_of_tensors(trace)

    def rank(self, base: Candidate) -> ranking.Ranking | None:
        if self.evaluator.own_needs_all or not self._has_time(2):
            return None
        original = self.builder.float_model(base.recipe)
        try:
            harms = self._harms(base, original, (self._deadline - time.monotonic()) / 4)
        except OutOfTime:
            self.ran_out = True
            return None
        except OrtQuantError as error:
            self.failures.append((base.recipe, OrtQuantError(f"its tensors could not be ranked. {error}")))
            return None
        return ranking.Ranking(base.recipe, original, harms)
