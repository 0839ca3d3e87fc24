"""Build and measure the candidates that the strategy asks for, within the time limit."""

from __future__ import annotations

import filecmp
import math
import time
from collections import Counter
from dataclasses import dataclass
from statistics import fmean

from onnx import ModelProto, TensorProto

from ortquant_fixes.errors import OrtQuantError, one_line
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.qdq import heavy_nodes
from ortquant_fixes.measure.comparison import TIMING_SECONDS, TRACING_SECONDS
from ortquant_fixes.measure.judging import Evaluation, Judge
from ortquant_fixes.measure.running import Loaded, Speed, model_bytes, time_against
from ortquant_fixes.measure.samples import OutOfTime
from ortquant_fixes.measure.splitting import Split
from ortquant_fixes.runtime.running import RunError
from ortquant_fixes.runtime.tracing import FEEDS_TO_CHOOSE_FROM, Trace
from ortquant_fixes.search import ranking
from ortquant_fixes.search.building import Builder, Built
from ortquant_fixes.search.profiles import SIZE, Profile
from ortquant_fixes.search.recipes import Precision, Recipe
from ortquant_fixes.search.strategy import Candidate
from ortquant_fixes.search.thresholds import THRESHOLDS
from ortquant_fixes.storage.loading import load


@dataclass(frozen=True)
class Clock:
    start: float
    limit: float

    @property
    def end(self) -> float:
        return self.start + self.limit

    @property
    def timing_seconds(self) -> float:
        return min(TIMING_SECONDS, self.limit * THRESHOLDS.most_time_for_timing)

    @property
    def tracing_seconds(self) -> float:
        return min(TRACING_SECONDS, self.limit * THRESHOLDS.most_time_for_tracing)


class _RecipeError(Exception):
    """One recipe failed, and others may work."""

    def __init__(self, cause: Exception) -> None:
        self.cause = cause


def is_quantized(model: ModelProto, recipe: Recipe) -> bool:
    """Whether a weighted layer or a table is quantized, or an operator that the user asked for."""
    small = (TensorProto.INT8, TensorProto.UINT8)
    integers = {t.name for scope in walk.graphs(model.graph) for t in scope.initializer if t.data_type in small}
    nodes = list(walk.nodes(model.graph))
    has_table = any(node.op_type == "Gather" and node.input[0] in integers for node in nodes)
    is_other_kind = bool(recipe.op_types) and "MatMul" not in recipe.op_types and "Conv" not in recipe.op_types
    has_other = is_other_kind and any(node.op_type == "DequantizeLinear" for node in nodes)
    return (
        bool(heavy_nodes(model.graph)[0])
        or has_other
        or (has_table and (recipe.embeddings or "Gather" in recipe.op_types))
    )


def _mean_bits(recipe: Recipe, model: ModelProto) -> float:
    quantized, in_float = map(len, heavy_nodes(model.graph))
    own = 16 if recipe.has_16_bit_activations else 8
    widened = min(len(recipe.at(Precision.BITS_16)) + len(recipe.at(Precision.BLOCKS_8)), quantized)
    return (own * quantized + 8 * widened + 32 * in_float) / max(quantized + in_float, 1)


class RealTrials:
    """The held-out samples are only counted here, and never read."""

    def __init__(
        self, builder: Builder, judge: Judge, parts: Split, profile: Profile, objective: str, clock: Clock
    ) -> None:
        self.builder, self.judge, self.profile, self.objective, self.clock = builder, judge, profile, objective, clock
        self.selection, self.held_out_count = parts.selection, len(parts.held_out)
        self.takes_blocks = False
        self.results: dict[Candidate, tuple[Built, Evaluation]] = {}
        self.failures: list[tuple[Recipe, Exception]] = []
        self.ran_out = False
        self._known: dict[Recipe, Candidate | None] = {}
        self._speeds: dict[object, Speed] = {}
        self._durations: list[float] = []  # Of the candidates, without the float steps that they share.
        self._deadline = math.inf

    def share_of_time_used(self) -> float:
        return (time.monotonic() - self.clock.start) / max(self._deadline - self.clock.start, 1e-9)

    def _has_time(self, candidates: float) -> bool:
        has_time = time.monotonic() + candidates * fmean(self._durations or [0]) <= self._deadline
        self.ran_out |= not has_time
        return has_time

    def _set_deadline(self, building_seconds: float, seconds_per_sample: float) -> None:
        """Leave time for the verdict, its timing, the trace and the saving. From now on, reading samples can stop."""
        clock = self.clock
        judging = min(
            THRESHOLDS.verdict_margin * seconds_per_sample * self.held_out_count,
            THRESHOLDS.most_time_for_verdict * clock.limit,
        )
        self._deadline = clock.end - judging - clock.timing_seconds - clock.tracing_seconds - 2 * building_seconds
        self.builder.calibration = self.builder.calibration.until(self._deadline)
        self.selection = self.selection.until(self._deadline)

    def ladder(self, recipe: Recipe) -> list[Precision]:
        return self.profile.ladder(recipe, self.objective, self.takes_blocks)

    def attempt(self, recipe: Recipe) -> Candidate | None:
        if recipe not in self._known:
            if not self._has_time(
                THRESHOLDS.equalizing_in_candidates if self.builder.has_yet_to_equalize(recipe) else 1
            ):
                return None
            self._known[recipe] = None
            try:
                self._known[recipe] = self._measure(recipe)
            except OutOfTime:
                self.ran_out = True
            except _RecipeError as error:
                self.failures.append((recipe, error.cause))
        return self._known[recipe]

    def failure_notes(self) -> list[str]:
        return [f"The recipe '{recipe.title}' failed: {one_line(error)}" for recipe, error in self.failures]

    def _measure(self, recipe: Recipe) -> Candidate:
        start, in_float_steps = time.monotonic(), self.builder.seconds_in_float_steps
        try:
            recipe, built = self.builder.build(recipe)
            for earlier, (other, _) in self.results.items():
                if filecmp.cmp(other.path, built.path, shallow=False):
                    return earlier
            model = load(built.path, self.builder.weights)
            runner = self.profile.hardware.open(built.path, "the quantized model", self.judge.threads)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # Upstream raises all kinds.
            raise _RecipeError(error) from error
        start += self.builder.seconds_in_float_steps - in_float_steps
        built_at = time.monotonic()
        try:
            evaluation = self.judge.evaluate(runner, self.selection, final=False)
        except RunError as error:
            if error.label != runner.label:
                raise
            raise _RecipeError(error) from error
        seconds_per_sample = (time.monotonic() - built_at) / len(self.selection)
        # Models that differ only in their numbers are equally fast, so noise in timing must not choose among them.
        operators = frozenset(Counter(node.op_type for node in walk.nodes(model.graph)).items())
        structure = recipe.structure, operators
        if self.profile.hardware.is_timed and structure not in self._speeds:
            seconds = self.clock.timing_seconds / 2
            self._speeds[structure] = time_against(self.judge.original, runner, self.selection, seconds)
        allowed = self.judge.target.allowed_loss if self.judge.target else math.inf

        def forecast(cautious: bool) -> float:
            # Room for an outlier costs a little speed, but it would cost much size.
            count, leaves_room = self.held_out_count, cautious and self.objective != SIZE and not self.judge.own
            found = (
                each.forecast(count, allowed, cautious) + (each.outlier_allowance(count) if leaves_room else 0)
                for each in evaluation.losses
            )
            return max(found, default=math.inf)

        candidate = Candidate(
            recipe,
            evaluation.loss,
            forecast(cautious=False),
            forecast(cautious=True),
            fmean(evaluation.noise.values()),
            model_bytes(built.path, model),
            self._speeds.get(structure),
            _mean_bits(recipe, model),
            is_quantized(model, recipe),
        )
        if not self.results:
            self._set_deadline(built_at - start, seconds_per_sample)
        self.results[candidate] = built, evaluation
        self._durations.append(time.monotonic() - start)
        return candidate

    def rank(self, base: Candidate) -> list[ranking.Culprit]:
        if self.judge.own_needs_all or not self._has_time(2):
            return []
        now, weights = time.monotonic(), self.builder.weights
        original, (built, evaluation) = self.builder.float_model(base.recipe), self.results[base]
        # The samples that suffer most decide the score, and show best what causes it.
        worst = sorted(evaluation.noise, key=lambda index: -evaluation.noise[index])[: max(len(self.selection) // 2, 4)]
        try:
            quantized = Loaded.of(built.path, weights).model
            feeds = list(self.selection.take(worst).spread(FEEDS_TO_CHOOSE_FROM))
            trace = Trace(original, quantized, feeds, self.judge.reference, weights)
            trace.run(now + (self._deadline - now) * THRESHOLDS.time_for_ranking, every_tensor=False)
        except OutOfTime:
            self.ran_out = True
            return []
        except OrtQuantError as error:
            self.failures.append((base.recipe, OrtQuantError(f"its tensors could not be ranked. {error}")))
            return []
        return ranking.culprits(base.recipe, original, trace, self.objective == SIZE)
