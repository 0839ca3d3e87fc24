"""One quantization from start to end: split the samples, choose a model, and judge it on what was held out."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnx import GraphProto, NodeProto

from ortquant_fixes.accuracy.outputs import head_nodes, joined_parts
from ortquant_fixes.accuracy.ruin import GOOD, RUINED
from ortquant_fixes.errors import listing
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.qdq import heavy_nodes
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.measure import comparison, verdict
from ortquant_fixes.measure.evaluation import Evaluation, Evaluator
from ortquant_fixes.measure.results import CandidateSummary, CompareResult, Comparison, QuantizeResult
from ortquant_fixes.measure.targets import Target
from ortquant_fixes.measure.timing import Loaded, Speed, time_against
from ortquant_fixes.samples.inputs import Inputs
from ortquant_fixes.samples.sources import Samples, read_samples
from ortquant_fixes.samples.split import Split, split
from ortquant_fixes.search import script
from ortquant_fixes.search.builder import Builder, Built
from ortquant_fixes.search.candidates import LABEL, CandidateRunner, Clock, is_quantized
from ortquant_fixes.search.int8_storage import int8_readers, is_among
from ortquant_fixes.search.profiles import DEFAULT_DYNAMIC, SIZE, SPEED, Profile
from ortquant_fixes.search.recipes import DENSE, Precision, Recipe
from ortquant_fixes.search.steps import node_name
from ortquant_fixes.search.strategy import Candidate, Strategy, confirm
from ortquant_fixes.storage import saving
from ortquant_fixes.storage.loading import load
from ortquant_fixes.storage.overwrites import is_same_file

NOTHING_QUANTIZED = "No Conv, MatMul or Gemm could be quantized."
_RUINED = "Do not use the result: it is far from float. Give a --target, more samples or fewer options."
_NOTHING_MEASURED = "Nothing was measured: give samples with --data to check accuracy and speed."
MADE_UP = (
    "Nothing was measured on real samples: the check for ruin has only inputs that are made up from the graph. "
    "Give samples with --data to measure accuracy and speed."
)
_CHECKED_SAMPLES, _USUAL_SELECTION, _FEWEST_SAMPLES = 32, 16, 4
_COST_OF_A_TRACE = 40  # In runs of the model, before a trace can first look at the clock.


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
class ChosenModel:
    recipe: Recipe
    built: Built
    candidates: list[CandidateSummary] = field(default_factory=list)
    is_ruined: bool = False
    evaluation: Evaluation | None = None  # On the held-out samples.


def judge_cost(
    found: verdict.Verdict, facts: Comparison, objective: str, speed: Speed | None, quantizes: bool
) -> verdict.Verdict:
    """Add to a verdict on accuracy that the result must be quantized, and for speed, no slower than float."""
    if not quantizes:
        return replace(found, outcome=verdict.MISSED, reasons=NOTHING_QUANTIZED, samples_needed=None)
    if objective == SIZE:
        pace = verdict.judge_speed(speed)[1] if speed else ""
        share = facts.quantized_bytes / facts.float_bytes
        return found.also(verdict.MET, f"It has {share:.0%} of float's size. {pace}".strip())
    return found.also(*verdict.judge_speed(speed)) if speed else found


class Search:
    def __init__(self, goal: Goal, weights: Weights) -> None:
        self.goal, self.weights = goal, weights
        self.original = Loaded.of(goal.source, weights)
        self.notes: list[str] = []

    def build_without_samples(self, weights_only: bool = False) -> ChosenModel:
        """Build what `quantize_dynamic` gives after its check on made-up inputs, unless blocks were asked for."""
        builder, pinned = self._builder(Samples({})), self.goal.pinned
        recipes = [each for each in self._recipes(builder, judged=()) if not each.is_static]
        if weights_only or recipes[0].bits:
            recipe = next((each for each in recipes if each.weights_only), recipes[0])
        else:
            recipe = replace(DEFAULT_DYNAMIC, **{**pinned, "exclude": recipes[0].exclude}, passed=tuple(pinned))
        return ChosenModel(*builder.build(replace(recipe, passes=())))

    def is_quantized(self, choice: ChosenModel) -> bool:
        return is_quantized(load(choice.built.path, self.weights), choice.recipe)

    def for_recorded(self, folder: Path, clock: Clock) -> tuple[CandidateRunner, list[Recipe]]:
        """Prepare to try recipes on the samples in `folder`, for a caller that judges the result in its own way."""
        goal, samples = self.goal, read_samples(folder, Inputs(self.original.model), self.weights.folder)
        evaluator = Evaluator.of(self.original, self.weights, None, None, goal.threads)
        parts = split(samples, None, selects=False)
        parts = replace(parts, selection=parts.held_out, held_out=Samples({}))
        builder = self._builder(parts.calibration)
        runner = CandidateRunner(builder, evaluator, parts, goal.profile, clock, None)
        return runner, self._recipes(builder, evaluator.pairing.names, goal.objective)

    def without_samples(self) -> QuantizeResult:
        choice = self.build_without_samples()
        recipe = choice.recipe
        quantized, facts = self.describe(choice)
        self.goal.profile.hardware.open(choice.built.path, quantized.label, 1)  # It must load, at least.
        ok = is_quantized(quantized.model, choice.recipe)
        how = "in blocks" if recipe.bits else "dynamically" if recipe.dynamic else "the weights"
        text = f"Quantized {how}. {MADE_UP if recipe.is_default_call else _NOTHING_MEASURED}"
        found = CompareResult(ok=ok, verdict=text if ok else NOTHING_QUANTIZED, comparison=facts)
        return self._finish(choice, quantized, found, None)

    def with_samples(self, data: Any, eval_data: Any) -> QuantizeResult:
        goal, inputs, folder = self.goal, Inputs(self.original.model), self.weights.folder
        given = read_samples(data, inputs, folder)
        for_verdict = None if eval_data is None else read_samples(eval_data, inputs, folder)
        evaluator = Evaluator.of(self.original, self.weights, goal.target, goal.outputs, goal.threads)
        parts = self._split(given, for_verdict, evaluator)
        self.notes += [*inputs.notices, *parts.notes]
        builder = self._builder(parts.calibration)
        candidates = CandidateRunner(
            builder, evaluator, parts, goal.profile, goal.clock, goal.outputs, bool(goal.target)
        )
        recipes = self._recipes(builder, evaluator.pairing.names)
        if goal.target:
            choice = self._search(goal.target, recipes, candidates, parts.held_out)
        else:
            choice = self._first_sound(recipes, candidates)
        tracing_seconds = candidates.candidate_seconds / 2 + _COST_OF_A_TRACE * candidates.seconds_per_sample
        del candidates  # With its sessions.
        quantized, facts = self.describe(choice)
        found = self._judge(choice, quantized, facts, evaluator, parts)
        deadline = min(time.monotonic() + goal.clock.tracing_seconds, goal.clock.end - tracing_seconds)
        models = builder.float_model(choice.recipe), quantized.model
        if time.monotonic() < deadline:
            comparison.add_trace(facts, models, parts.held_out, evaluator, self.weights, deadline)
        else:
            facts.notes.append("The time limit left no time to trace the error; `compare` does that.")
        return self._finish(choice, quantized, found, parts)

    def _builder(self, calibration: Samples) -> Builder:
        return Builder(self.goal.source, self.weights, calibration, self.goal.preprocess)

    def _split(self, data: Samples, for_verdict: Samples | None, evaluator: Evaluator) -> Split:
        """Split the samples, refuse what cannot be measured, and limit the parts to what the time allows."""
        parts, clock = split(data, for_verdict, selects=self.goal.target is not None), self.goal.clock
        seconds = evaluator.require_finite(parts.calibration.spread(_CHECKED_SAMPLES), clock.limit / 20)
        for samples in parts.not_finite:
            evaluator.require_finite(samples)
        evaluator.require_judgeable(parts.selection)
        if for_verdict is not None:
            evaluator.probe_own_metric(parts.held_out)
        # The first candidate cannot be interrupted, so a slow model gets only as many samples as fit the limit.
        affordable = max(clock.limit / 15 / seconds, _FEWEST_SAMPLES)
        most = min(max(clock.selecting_seconds / seconds, min(_USUAL_SELECTION, affordable)), len(data))
        if affordable < len(parts.calibration):
            self.notes.append(f"The time limit allowed for only {int(affordable)} calibration samples.")
            parts = replace(parts, calibration=parts.calibration.spread(int(affordable)))
        return replace(parts, selection=parts.selection.take(parts.selection.indexes[: int(most)]))

    def _recipes(self, builder: Builder, judged: Sequence[str], objective: str = SPEED) -> list[Recipe]:
        """Return the profile's recipes, fitted to the model. `judged` names the outputs that count."""
        goal, model = self.goal, builder.float_model(Recipe())
        # Only a target can tell whether the smallest recipes, which have 4 bits, are accurate enough.
        recipes = goal.profile.recipes(model, goal.objective if goal.target else objective, goal.pinned)
        known = {name for node in walk.nodes(model.graph) for name in (node.name, node_name(node))}
        if unknown := [repr(name) for name in goal.pinned.get("exclude", ()) if name not in known]:
            self.notes.append(f"Not excluded, as the preprocessed model has no node of that name: {listing(unknown)}.")
            recipes = [replace(r, exclude=tuple(name for name in r.exclude if name in known)) for r in recipes]
        # One scale cannot serve the boxes and the scores that a detector's head joins.
        head = head_nodes(model.graph, list(joined_parts(model.graph, judged)))
        in_float = [(node_name(node), Precision.FLOAT) for node in head]
        return [
            r.raising(in_float) if r.rounds_every_tensor and not (r.for_qnn or r.is_default_call) else r
            for r in recipes
        ]

    def _best(self, strategy: Strategy, candidates: CandidateRunner) -> Candidate:
        if not strategy.tried:
            raise candidates.failures[0][1]
        self.notes += candidates.failure_notes()
        if candidates.ran_out:
            self.notes.append("The time limit ended the search; raise --time-limit to try more.")
        return strategy.best()

    def _first_sound(self, recipes: list[Recipe], candidates: CandidateRunner) -> ChosenModel:
        """Choose without a target: take the first recipe unless it ruins the model, and else search for a good one."""
        strategy, first = Strategy(candidates, GOOD, None), candidates.attempt(recipes[0])
        if first and first.is_quantized and first.loss <= RUINED and not first.faults:
            return ChosenModel(first.recipe, candidates.built[first])
        if first and first.is_quantized and first.loss > RUINED:
            self.notes.append(f"The usual recipe ('{first.recipe.title}') ruined the model, so others were tried.")
        strategy.run(recipes)
        chosen = self._best(strategy, candidates)
        return ChosenModel(chosen.recipe, candidates.built[chosen], is_ruined=chosen.loss > RUINED)

    def _confirmed(
        self, target: Target, strategy: Strategy, candidates: CandidateRunner, held_out: Samples
    ) -> tuple[Candidate, Evaluation]:
        """Return the finalist to write, and its evaluation on the held-out samples."""
        goal, best, finalists = self.goal, self._best(strategy, candidates), strategy.finalists()

        def evaluate(candidate: Candidate) -> Evaluation:
            runner = goal.profile.hardware.open(candidates.built[candidate].path, LABEL, goal.threads)
            return candidates.evaluator.evaluate(runner, held_out, final=True, deadline=deadline)

        deadline = goal.clock.end - candidates.timing_seconds
        while (
            finalists[0] is not best
            and time.monotonic() + (finalists.index(best) + 1) * candidates.judging_seconds > deadline
        ):
            del finalists[finalists.index(best) - 1]  # There is no time to test them all.
        chosen, evaluation = confirm(finalists, best, evaluate, target, deadline)
        if chosen is not finalists[-1]:
            self.notes.append(
                f"A faster or smaller candidate ('{finalists[-1].recipe.title}') reached the target too, but the "
                "held-out samples did not confirm it. With more samples or time it may be chosen."
            )
        return chosen, evaluation

    def _search(
        self, target: Target, recipes: list[Recipe], candidates: CandidateRunner, held_out: Samples
    ) -> ChosenModel:
        exponent = 0.5 if target.metric.are_counts else 1  # Answers change with the noise's amplitude.
        strategy = Strategy(candidates, target.allowed_loss, self.goal.objective, exponent)
        strategy.run(recipes)
        chosen, evaluation = self._confirmed(target, strategy, candidates, held_out)
        rows = []
        for each in strategy.tried:
            row = CandidateSummary(each.recipe.title, target.score(each.loss), None, each is chosen, bytes=each.size)
            row.bound = target.score(each.bound)
            if each.speed:
                row.speedup, row.speedup_interval = each.speed.ratio, [each.speed.low, each.speed.high]
            rows.append(row)
        return ChosenModel(chosen.recipe, candidates.built[chosen], rows, evaluation=evaluation)

    def describe(self, choice: ChosenModel) -> tuple[Loaded, Comparison]:
        quantized = Loaded.of(choice.built.path, self.weights, LABEL)
        facts = comparison.describe(self.original, quantized, self.goal.profile.hardware, self.weights)
        in_int8 = facts.float_nodes - len(float_layers(quantized.model.graph))
        facts.quantized_nodes, facts.float_nodes = facts.quantized_nodes + in_int8, facts.float_nodes - in_int8
        if in_int8 and not choice.recipe.weights_only:
            facts.notes.append(f"Quantized nodes that store their weights in int8 and compute in float: {in_int8}.")
        facts.notes = [*self.notes, *dict.fromkeys(choice.built.notes), *facts.notes]
        return quantized, facts

    def _judge(
        self, choice: ChosenModel, quantized: Loaded, facts: Comparison, evaluator: Evaluator, parts: Split
    ) -> CompareResult:
        """Give the verdict, from the held-out samples and from a fresh timing that played no part in the choice."""
        goal, hardware, samples = self.goal, self.goal.profile.hardware, parts.held_out
        runner = hardware.open(choice.built.path, quantized.label, goal.threads)
        evaluation = choice.evaluation or evaluator.evaluate(runner, samples, final=True, deadline=goal.clock.end)
        speed = (
            time_against(evaluator.original, runner, samples, goal.clock.timing_seconds) if hardware.is_timed else None
        )
        comparison.add_measurements(facts, evaluator, evaluation, speed)
        comparison.add_saturation(facts, quantized, samples, evaluator, self.weights)
        if evaluation.samples < len(samples):
            facts.notes.append(f"The time limit left {len(samples) - evaluation.samples} held-out samples unjudged.")
        quantizes = is_quantized(quantized.model, choice.recipe)
        pace = verdict.judge_speed(speed)[1] if speed else ""
        if goal.target is None:
            choice.candidates = [
                CandidateSummary(
                    choice.recipe.title, None, facts.speedup, True, None, facts.speedup_interval, quantized.size
                )
            ]
            is_ruined = choice.is_ruined or bool(evaluation.ruined)
            text = NOTHING_QUANTIZED if not quantizes else _RUINED if is_ruined else "Quantized."
            text = " ".join(
                filter(None, [text, verdict.ruin_note(evaluation.ruined) if evaluation.ruined else "", pace])
            )
            ok = quantizes and not (is_ruined or facts.broken_rules)
            return CompareResult(ok=ok, verdict=text, comparison=facts)
        found = comparison.judge_model(goal.target, evaluation, facts, samples is not parts.calibration)
        found = judge_cost(found, facts, goal.objective, speed, quantizes)
        return comparison.result_of(goal.target, found, facts)

    def save(self, choice: ChosenModel, destination: Path, quantized: Loaded | None = None) -> None:
        model = quantized.model if quantized else load(choice.built.path, self.weights)
        external = saving.External(attributes=True) if choice.recipe.external_data else None
        saving.save(model, destination, self.weights, external, self.goal.source)

    def _finish(
        self, choice: ChosenModel, quantized: Loaded, found: CompareResult, parts: Split | None
    ) -> QuantizeResult:
        """Write the model."""
        source, destination, calls = self.goal.source, self.goal.destination, choice.built.calls
        if is_same_file(source, destination):
            found.comparison.notes.append(f"The result replaced the float model '{source}'.")
        self.save(choice, destination, quantized)
        return QuantizeResult(
            **vars(found),
            recipe=choice.recipe.title,
            float_reasons=float_reasons(quantized.model.graph, choice.recipe),
            script=script.script(calls, str(source), str(destination)),
            calibration_samples=parts.calibration.indexes if parts and any(s.reads_samples for s in calls) else [],
            selection_samples=sorted(parts.selection.indexes) if parts and self.goal.target else [],
            candidates=choice.candidates,
            objective=self.goal.objective,
        )


def float_layers(graph: GraphProto) -> list[NodeProto]:
    """Return the layers that neither compute in integers nor store their weights in int8."""
    in_int8 = {node.output[0] for node in int8_readers(graph)}
    return [node for node in heavy_nodes(graph)[1] if node.output[0] not in in_int8]


def float_reasons(graph: GraphProto, recipe: Recipe) -> dict[str, int]:
    """Count the float layers of the quantized `graph`, by the reason why they are float."""
    constants = {tensor.name for scope in walk.graphs(graph) for tensor in scope.initializer}
    constants -= {name for node in walk.nodes(graph) for name in node.output}  # Another branch may compute that name.
    top_level = {node.output[0] for node in graph.node}
    kept, op_types = {*recipe.at(Precision.FLOAT), *recipe.at(Precision.WEIGHTS_8)}, recipe.op_types

    def reason(node: NodeProto) -> str:
        if is_among(node, kept):
            return "kept float to meet the target"
        if is_among(node, recipe.exclude):
            return "excluded by name"
        if op_types and node.op_type not in op_types:
            return f"the recipe leaves out {node.op_type}"
        if (recipe.layers_only or not recipe.is_static) and node.input[1] not in constants:
            return "no constant weight"
        if recipe.weights_only or recipe.bits or (recipe.layers_only and node.op_type not in DENSE):
            return "its weight is too small to gain, or has other uses"
        return "left float by the quantizer; see any notes" if node.output[0] in top_level else "inside a subgraph"

    return dict(Counter(map(reason, float_layers(graph))))
