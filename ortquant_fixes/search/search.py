"""One quantization from start to end: split the samples, choose a model, and judge it on what was held out."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ortquant_fixes.accuracy.outputs import head_nodes, joined_parts
from ortquant_fixes.accuracy.ruin import GOOD, RUINED
from ortquant_fixes.errors import listing
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.measure import comparison, verdict
from ortquant_fixes.measure.evaluation import Evaluation, Evaluator
from ortquant_fixes.measure.results import CompareResult, Comparison, QuantizeResult, Trial
from ortquant_fixes.measure.targets import Target
from ortquant_fixes.measure.timing import Loaded, time_against
from ortquant_fixes.samples.inputs import Inputs
from ortquant_fixes.samples.sources import Samples, read_samples
from ortquant_fixes.samples.split import Split, split
from ortquant_fixes.search import script
from ortquant_fixes.search.builder import Builder, Built
from ortquant_fixes.search.candidates import LABEL, CandidateRunner, Clock, is_quantized
from ortquant_fixes.search.confirming import confirm
from ortquant_fixes.search.float_reasons import float_layers, float_reasons
from ortquant_fixes.search.profiles import SIZE, SPEED, Profile
from ortquant_fixes.search.recipes import Precision, Recipe
from ortquant_fixes.search.steps import node_name
from ortquant_fixes.search.strategy import Candidate, Strategy
from ortquant_fixes.storage import saving
from ortquant_fixes.storage.overwrites import is_same_file

_NOTHING_QUANTIZED = "No Conv, MatMul or Gemm could be quantized."
_RUINED = "Do not use the result: it is far from float. Give a --target, more samples or fewer options."
_NOTHING_MEASURED = "Nothing was measured: give samples with --data to check accuracy and speed."
_CHECKED_SAMPLES, _LEAST_SELECTION = 32, 16


@dataclass(frozen=True)
class Goal:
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
    is_ruined: bool = False
    evaluation: Evaluation | None = None  # On the held-out samples.


class Search:
    def __init__(self, goal: Goal, weights: Weights) -> None:
        self.goal, self.weights = goal, weights
        self.original = Loaded.of(goal.source, weights)
        self.notes: list[str] = []

    def without_samples(self) -> QuantizeResult:
        builder = self._builder(Samples({}))
        recipe = next(each for each in self._recipes(builder, judged=()) if not each.is_static)
        choice = _Choice(*builder.build(replace(recipe, passes=())))
        quantized, facts = self._describe(choice)
        self.goal.profile.hardware.open(choice.built.path, quantized.label, 1)  # It must load, at least.
        ok = is_quantized(quantized.model, choice.recipe)
        how = "in blocks" if recipe.bits else "dynamically" if recipe.dynamic else "the weights"
        text = f"Quantized {how}. {_NOTHING_MEASURED}"
        found = CompareResult(ok=ok, verdict=text if ok else _NOTHING_QUANTIZED, comparison=facts)
        return self._finish(choice, quantized, found, None)

    def with_samples(self, data: Any, eval_data: Any) -> QuantizeResult:
        goal, inputs, folder = self.goal, Inputs(self.original.model), self.weights.folder
        given = read_samples(data, inputs, folder)
        for_verdict = None if eval_data is None else read_samples(eval_data, inputs, folder)
        judge = Evaluator(self.original, self.weights, goal.target, goal.outputs, goal.threads)
        parts = self._split(given, for_verdict, judge)
        self.notes += [*inputs.notices, *parts.notes]
        builder = self._builder(parts.calibration)
        trials = CandidateRunner(builder, judge, parts, goal.profile, goal.clock, goal.outputs)
        recipes = self._recipes(builder, judge.pairing.names)
        if goal.target:
            choice = self._search(goal.target, recipes, trials, parts.held_out)
        else:
            choice = self._first_sound(recipes, trials)
        del trials  # With its sessions.
        quantized, facts = self._describe(choice)
        found = self._judge(choice, quantized, facts, judge, parts)
        deadline = min(time.monotonic() + goal.clock.tracing_seconds, goal.clock.end)
        models = builder.float_model(choice.recipe), quantized.model
        if time.monotonic() < deadline:
            comparison.add_trace(facts, models, parts.held_out, judge, self.weights, deadline)
        else:
            facts.notes.append("The time limit left no time to trace the error; `compare` does that.")
        return self._finish(choice, quantized, found, parts)

    def _builder(self, calibration: Samples) -> Builder:
        return Builder(self.goal.source, self.weights, calibration, self.goal.preprocess)

    def _split(self, data: Samples, for_verdict: Samples | None, judge: Evaluator) -> Split:
        """Also refuses what cannot be measured, and keeps the selection short enough for many candidates."""
        parts = split(data, for_verdict, selects=self.goal.target is not None)
        checked, start = parts.calibration.spread(_CHECKED_SAMPLES), time.monotonic()
        judge.require_finite(checked)
        seconds = max(time.monotonic() - start, 1e-9) / len(checked)
        for samples in parts.not_finite:
            judge.require_finite(samples)
        judge.require_judgeable(parts.selection)
        if for_verdict is not None:
            judge.probe_own_metric(parts.held_out)
        most = min(max(self.goal.clock.selecting_seconds / seconds, _LEAST_SELECTION), len(data))
        return replace(parts, selection=parts.selection.take(parts.selection.indexes[: int(most)]))

    def _recipes(self, builder: Builder, judged: Sequence[str]) -> list[Recipe]:
        """The profile's recipes, fitted to the model. `judged` names the outputs that count."""
        goal, model = self.goal, builder.float_model(Recipe())
        # Only a target can tell whether the smallest recipes, which have 4 bits, are accurate enough.
        recipes = goal.profile.recipes(model, goal.objective if goal.target else SPEED, goal.pinned)
        known = {name for node in walk.nodes(model.graph) for name in (node.name, node_name(node))}
        if unknown := [repr(name) for name in goal.pinned.get("exclude", ()) if name not in known]:
            self.notes.append(f"Not excluded, as the preprocessed model has no node of that name: {listing(unknown)}.")
            recipes = [replace(r, exclude=tuple(name for name in r.exclude if name in known)) for r in recipes]
        # One scale cannot serve the boxes and the scores that a detector's head joins.
        head = head_nodes(model.graph, list(joined_parts(model.graph, judged)))
        in_float = [(node_name(node), Precision.FLOAT) for node in head]
        return [r.raising(in_float) if r.rounds_every_tensor and not r.for_qnn else r for r in recipes]

    def _best(self, strategy: Strategy, trials: CandidateRunner) -> Candidate:
        if not strategy.tried:
            raise trials.failures[0][1]
        self.notes += trials.failure_notes()
        if trials.ran_out:
            self.notes.append("The time limit ended the search; raise --time-limit to try more.")
        return strategy.best()

    def _first_sound(self, recipes: list[Recipe], trials: CandidateRunner) -> _Choice:
        """As with `quantize_static`, the first result stands unless it is ruined, and then a good one is sought."""
        strategy, first = Strategy(trials, GOOD, None), trials.attempt(recipes[0])
        if first and first.is_quantized and first.loss <= RUINED:
            return _Choice(first.recipe, trials.built[first])
        if first and first.is_quantized:
            self.notes.append(f"The usual recipe ('{first.recipe.title}') ruined the model, so others were tried.")
        strategy.run(recipes)
        chosen = self._best(strategy, trials)
        return _Choice(chosen.recipe, trials.built[chosen], is_ruined=chosen.loss > RUINED)

    def _confirmed(
        self, target: Target, strategy: Strategy, trials: CandidateRunner, held_out: Samples
    ) -> tuple[Candidate, Evaluation]:
        """The finalist to write, and how it does on the held-out samples."""
        goal, best, finalists = self.goal, self._best(strategy, trials), strategy.finalists()

        def evaluate(candidate: Candidate) -> Evaluation:
            runner = goal.profile.hardware.open(trials.built[candidate].path, LABEL, goal.threads)
            return trials.judge.evaluate(runner, held_out, final=True, deadline=goal.clock.end)

        deadline = goal.clock.end - goal.clock.timing_seconds
        if time.monotonic() + 2 * trials.judging_seconds > deadline:  # No time for both the safest and the best.
            finalists = finalists[finalists.index(best) :]
        chosen, evaluation = confirm(finalists, best, evaluate, target, deadline)
        if chosen is not finalists[-1]:
            self.notes.append(
                f"A faster or smaller candidate ('{finalists[-1].recipe.title}') reached the target too, but the "
                "held-out samples did not confirm it. With more samples or time it may be chosen."
            )
        return chosen, evaluation

    def _search(self, target: Target, recipes: list[Recipe], trials: CandidateRunner, held_out: Samples) -> _Choice:
        exponent = 0.5 if target.metric.are_counts else 1  # Answers change with the noise's amplitude.
        strategy = Strategy(trials, target.allowed_loss, self.goal.objective, exponent)
        strategy.run(recipes)
        chosen, evaluation = self._confirmed(target, strategy, trials, held_out)
        rows = []
        for each in strategy.tried:
            row = Trial(each.recipe.title, target.score(each.loss), None, each is chosen, bytes=each.size)
            row.bound = target.score(each.bound)
            if each.speed:
                row.speedup, row.speedup_interval = each.speed.ratio, [each.speed.low, each.speed.high]
            rows.append(row)
        return _Choice(chosen.recipe, trials.built[chosen], rows, evaluation=evaluation)

    def _describe(self, choice: _Choice) -> tuple[Loaded, Comparison]:
        quantized = Loaded.of(choice.built.path, self.weights, LABEL)
        facts = comparison.describe(self.original, quantized, self.goal.profile.hardware, self.weights)
        in_int8 = facts.float_nodes - len(float_layers(quantized.model.graph))
        facts.quantized_nodes, facts.float_nodes = facts.quantized_nodes + in_int8, facts.float_nodes - in_int8
        if in_int8 and not choice.recipe.weights_only:
            facts.notes.append(f"Quantized nodes that store their weights in int8 and compute in float: {in_int8}.")
        facts.notes = [*self.notes, *dict.fromkeys(choice.built.notes), *facts.notes]
        return quantized, facts

    def _judge(
        self, choice: _Choice, quantized: Loaded, facts: Comparison, judge: Evaluator, parts: Split
    ) -> CompareResult:
        """On the held-out samples, and with a timing that chose nothing."""
        goal, hardware, samples = self.goal, self.goal.profile.hardware, parts.held_out
        runner = hardware.open(choice.built.path, quantized.label, goal.threads)
        evaluation = choice.evaluation or judge.evaluate(runner, samples, final=True, deadline=goal.clock.end)
        speed = time_against(judge.original, runner, samples, goal.clock.timing_seconds) if hardware.is_timed else None
        comparison.add_measurements(facts, judge, evaluation, speed)
        comparison.add_saturation(facts, quantized, samples, judge, self.weights)
        if evaluation.samples < len(samples):
            facts.notes.append(f"The time limit left {len(samples) - evaluation.samples} held-out samples unjudged.")
        quantizes = is_quantized(quantized.model, choice.recipe)
        speed_outcome, pace = verdict.judge_speed(speed) if speed else (verdict.MET, "")
        if goal.target is None:
            choice.trials = [
                Trial(choice.recipe.title, None, facts.speedup, True, None, facts.speedup_interval, quantized.size)
            ]
            is_ruined = choice.is_ruined or bool(evaluation.ruined)
            text = _NOTHING_QUANTIZED if not quantizes else _RUINED if is_ruined else "Quantized."
            text = " ".join(
                filter(None, [text, verdict.ruin_note(evaluation.ruined) if evaluation.ruined else "", pace])
            )
            ok = quantizes and not (is_ruined or facts.broken_rules)
            return CompareResult(ok=ok, verdict=text, comparison=facts)
        found = comparison.judge_model(goal.target, evaluation, facts, judge, samples is not parts.calibration)
        if not quantizes:
            found = replace(found, outcome=verdict.MISSED, reasons=_NOTHING_QUANTIZED, samples_needed=None)
        elif goal.objective == SIZE:
            share = facts.quantized_bytes / facts.float_bytes
            found = found.also(verdict.MET, f"It has {share:.0%} of float's size. {pace}".strip())
        elif speed:
            found = found.also(speed_outcome, pace)
        return comparison.result_of(goal.target, found, facts)

    def _finish(self, choice: _Choice, quantized: Loaded, found: CompareResult, parts: Split | None) -> QuantizeResult:
        """Write the model."""
        source, destination, calls = self.goal.source, self.goal.destination, choice.built.calls
        if is_same_file(source, destination):
            found.comparison.notes.append(f"The result replaced the float model '{source}'.")
        external = saving.External(attributes=True) if choice.recipe.external_data else None
        saving.save(quantized.model, destination, self.weights, external, source)
        return QuantizeResult(
            **vars(found),
            recipe=choice.recipe.title,
            float_reasons=float_reasons(quantized.model.graph, choice.recipe, found.comparison.notes),
            script=script.script(calls, str(source), str(destination)),
            calibration_samples=parts.calibration.indexes if parts and any(s.reads_samples for s in calls) else [],
            selection_samples=sorted(parts.selection.indexes) if parts and self.goal.target else [],
            candidates=choice.trials,
            objective=self.goal.objective,
        )
