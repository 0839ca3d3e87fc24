"""One quantization from start to end: split the samples, choose a model, and judge it on what was held out."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.measure import comparison, verdict
from ortquant_fixes.measure.conforming import Inputs
from ortquant_fixes.measure.judging import Judge
from ortquant_fixes.measure.results import CompareResult, Comparison, QuantizeResult, Trial
from ortquant_fixes.measure.running import Loaded, time_against
from ortquant_fixes.measure.samples import Samples, read_samples
from ortquant_fixes.measure.splitting import Split, split
from ortquant_fixes.measure.targets import Target
from ortquant_fixes.runtime.outputs import head_nodes, joined_parts
from ortquant_fixes.search import embeddings, program
from ortquant_fixes.search.building import Builder, Built
from ortquant_fixes.search.float_reasons import float_reasons
from ortquant_fixes.search.profiles import SIZE, Profile
from ortquant_fixes.search.recipes import Precision, Recipe
from ortquant_fixes.search.strategy import Strategy
from ortquant_fixes.search.trials import Clock, RealTrials, is_quantized
from ortquant_fixes.storage import saving
from ortquant_fixes.storage.overwrites import is_same_file

_CHECKED_SAMPLES, _LEAST_SELECTION, _SHARE_FOR_ONE_SELECTION = 32, 16, 0.02
_NOTHING_QUANTIZED = "No Conv, MatMul or Gemm could be quantized."
_NOTHING_MEASURED = "Quantized dynamically. Nothing was measured: give samples with --data to check accuracy and speed."


@dataclass(frozen=True)
class Request:
    source: Path
    destination: Path
    target: Target | None
    outputs: Sequence[str] | None
    profile: Profile
    objective: str
    pinned: Mapping[str, Any]  # The recipe's fields that the user set.
    clock: Clock
    threads: int
    preprocess: bool


@dataclass
class _Choice:
    recipe: Recipe
    built: Built
    trials: list[Trial] = field(default_factory=list)


class Job:
    def __init__(self, request: Request, weights: Weights) -> None:
        self.request, self.weights = request, weights
        self.original = Loaded.of(request.source, weights)
        self.notes: list[str] = []

    def without_samples(self) -> QuantizeResult:
        builder = self._builder(Samples({}))
        choice = _Choice(*builder.build(self._recipes(builder, judged=())[0]))
        quantized, facts = self._describe(choice)
        self.request.profile.hardware.open(quantized.path, quantized.label, 1)  # It must load, at least.
        ok = is_quantized(quantized.model, choice.recipe)
        found = CompareResult(ok=ok, verdict=_NOTHING_MEASURED if ok else _NOTHING_QUANTIZED, comparison=facts)
        return self._finish(choice, quantized, found, None)

    def with_samples(self, data: Any, eval_data: Any) -> QuantizeResult:
        request, inputs, folder = self.request, Inputs(self.original.model), self.weights.folder
        given = read_samples(data, inputs, folder)
        for_verdict = None if eval_data is None else read_samples(eval_data, inputs, folder)
        judge = Judge(self.original, self.weights, request.target, request.outputs, request.threads)
        parts = self._split(given, for_verdict, judge)
        self.notes += [*inputs.notices, *parts.notes]
        builder = self._builder(parts.calibration)
        recipes = self._recipes(builder, judge.pairing.names)
        if request.target:
            choice = self._search(request.target, recipes, builder, judge, parts)
        else:
            choice = _Choice(*builder.build(replace(recipes[0], passes=())))
        quantized, facts = self._describe(choice)
        found = self._judge(choice, quantized, facts, judge, parts)
        deadline = min(time.monotonic() + request.clock.tracing_seconds, request.clock.end)
        models = builder.float_model(choice.recipe), quantized.model
        if time.monotonic() < deadline:
            comparison.add_trace(facts, models, parts.held_out, judge, self.weights, deadline)
        else:
            facts.notes.append("The time limit left no time to trace the error; `compare` does that.")
        return self._finish(choice, quantized, found, parts)

    def _builder(self, calibration: Samples) -> Builder:
        return Builder(self.request.source, self.weights, calibration, self.request.preprocess)

    def _split(self, data: Samples, for_verdict: Samples | None, judge: Judge) -> Split:
        """Also refuses what cannot be measured, and keeps the selection short enough for many candidates."""
        parts = split(data, for_verdict, selects=self.request.target is not None)
        checked, start = parts.calibration.spread(_CHECKED_SAMPLES), time.monotonic()
        judge.require_finite(checked)
        seconds = max(time.monotonic() - start, 1e-9) / len(checked)
        for samples in parts.not_finite:
            judge.require_finite(samples)
        judge.require_judgeable(parts.selection)
        if for_verdict is not None:
            judge.probe_own_metric(parts.held_out)
        most = min(max(_SHARE_FOR_ONE_SELECTION * self.request.clock.limit / seconds, _LEAST_SELECTION), len(data))
        return replace(parts, selection=parts.selection.take(parts.selection.indexes[: int(most)]))

    def _recipes(self, builder: Builder, judged: Sequence[str]) -> list[Recipe]:
        """The profile's recipes, fitted to the model. `judged` names the outputs that count."""
        request, model = self.request, builder.float_model(Recipe())
        recipes = request.profile.recipes(model, request.objective, request.pinned)
        wants_tables = request.profile.takes_embeddings and (request.target or request.objective == SIZE)
        if wants_tables and "op_types" not in request.pinned and embeddings.tables(model.graph, recipes[0].exclude):
            recipes = [replace(recipe, embeddings=True) for recipe in recipes]
        # One scale cannot serve the boxes and the scores that a detector's head joins.
        head = head_nodes(model.graph, list(joined_parts(model.graph, judged)))
        in_float = [(program.node_name(node), Precision.FLOAT) for node in head]
        return [r.raising(in_float) if r.is_static and not (r.inputs_only or r.for_qnn) else r for r in recipes]

    def _search(self, target: Target, recipes: list[Recipe], builder: Builder, judge: Judge, parts: Split) -> _Choice:
        request = self.request
        trials = RealTrials(builder, judge, parts, request.profile, request.objective, request.clock)
        if any(recipe.block_bits for recipe in recipes):
            if reason := program.blocks_missing():
                self.notes.append(f"Block-wise weights were not tried: {reason}.")
                recipes = [recipe for recipe in recipes if not recipe.block_bits]
            trials.takes_blocks = reason is None
        exponent = 0.5 if target.metric.are_counts else 1  # Answers change with the noise's amplitude.
        strategy = Strategy(trials, target.allowed_loss, request.objective, self.original.size, exponent)
        strategy.run(recipes)
        if not strategy.tried:
            raise trials.failures[0][1]
        chosen, rows = strategy.best(), []
        self.notes += trials.failure_notes()
        if trials.ran_out:
            self.notes.append("The time limit ended the search; raise --time-limit to try more.")
        if cheaper := strategy.held_back_by_few_samples(chosen):
            self.notes.append(
                f"A much faster or smaller candidate ('{cheaper.recipe.title}') reached the target too, but by too "
                "little for these samples to confirm it. With more samples it may be chosen."
            )
        for each in strategy.tried:
            row = Trial(each.recipe.title, target.score(each.loss), None, each is chosen, bytes=each.size)
            row.bound = target.score(trials.results[each][1].bound)
            if each.speed:
                row.speedup, row.speedup_interval = each.speed.ratio, [each.speed.low, each.speed.high]
            rows.append(row)
        return _Choice(chosen.recipe, trials.results[chosen][0], rows)

    def _describe(self, choice: _Choice) -> tuple[Loaded, Comparison]:
        quantized = Loaded.of(choice.built.path, self.weights, "the quantized model")
        facts = comparison.describe(self.original, quantized, self.request.profile.hardware, self.weights)
        facts.notes = [*self.notes, *dict.fromkeys(choice.built.notes), *facts.notes]
        return quantized, facts

    def _judge(
        self, choice: _Choice, quantized: Loaded, facts: Comparison, judge: Judge, parts: Split
    ) -> CompareResult:
        """On samples that played no part so far, and with a timing that chose nothing."""
        request, hardware, samples = self.request, self.request.profile.hardware, parts.held_out
        runner = hardware.open(quantized.path, quantized.label, request.threads)
        evaluation = judge.evaluate(runner, samples, final=True, deadline=request.clock.end)
        speed = (
            time_against(judge.original, runner, samples, request.clock.timing_seconds) if hardware.is_timed else None
        )
        comparison.add_measurements(facts, judge, evaluation, speed)
        if evaluation.samples < len(samples):
            facts.notes.append(f"The time limit left {len(samples) - evaluation.samples} held-out samples unjudged.")
        quantizes = is_quantized(quantized.model, choice.recipe)
        speed_outcome, pace = verdict.judge_speed(speed) if speed else (verdict.MET, "")
        if request.target is None:
            choice.trials = [
                Trial(choice.recipe.title, None, facts.speedup, True, None, facts.speedup_interval, quantized.size)
            ]
            text = f"{'Quantized.' if quantizes else _NOTHING_QUANTIZED} {pace}".strip()
            return CompareResult(ok=quantizes and not facts.broken_rules, verdict=text, comparison=facts)
        found = comparison.judge_model(request.target, evaluation, facts, judge, samples is not parts.calibration)
        if not quantizes:
            found = replace(found, outcome=verdict.MISSED, reasons=_NOTHING_QUANTIZED, samples_needed=None)
        elif request.objective == SIZE:
            share = facts.quantized_bytes / facts.float_bytes
            found = found.also(verdict.MET, f"It has {share:.0%} of float's size. {pace}".strip())
        elif speed:
            found = found.also(speed_outcome, pace)
        return comparison.result_of(request.target, found, facts)

    def _finish(self, choice: _Choice, quantized: Loaded, found: CompareResult, parts: Split | None) -> QuantizeResult:
        """Write the model."""
        source, destination, steps = self.request.source, self.request.destination, choice.built.steps
        if is_same_file(source, destination):
            found.comparison.notes.append(f"The result replaced the float model '{source}'.")
        external = saving.External(attributes=True) if choice.recipe.external_data else None
        saving.save(quantized.model, destination, self.weights, external, source)
        return QuantizeResult(
            **vars(found),
            recipe=choice.recipe.title,
            float_reasons=float_reasons(quantized.model.graph, choice.recipe, found.comparison.notes),
            script=program.script(steps, str(source), str(destination)),
            calibration_samples=parts.calibration.indexes if parts and any(s.reads_samples for s in steps) else [],
            selection_samples=sorted(parts.selection.indexes) if parts and self.request.target else [],
            candidates=choice.trials,
            objective=self.request.objective,
        )
