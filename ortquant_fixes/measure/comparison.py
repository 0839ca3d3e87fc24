"""Compare a quantized model, or a folder of them, with the float one."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from onnx import ModelProto, shape_inference

from ortquant_fixes.accuracy.error import MOST_DECIBELS
from ortquant_fixes.accuracy.extremes import extremes
from ortquant_fixes.accuracy.tracing import FEEDS_TO_CHOOSE_FROM, Trace
from ortquant_fixes.errors import OrtQuantError, collecting, listing
from ortquant_fixes.graph import qdq, walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.names import Names, rename_values
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.graph.weights import Weights, scratch
from ortquant_fixes.measure import report, verdict
from ortquant_fixes.measure.advice import advise
from ortquant_fixes.measure.answers import Answers, Application, AppSource
from ortquant_fixes.measure.evaluation import Evaluation, Evaluator
from ortquant_fixes.measure.hardware import Hardware, hardware_named
from ortquant_fixes.measure.results import CompareResult, Comparison, ModelSummary
from ortquant_fixes.measure.targets import MetricSource, Target, parse_target
from ortquant_fixes.measure.timing import Loaded, Speed, time_against
from ortquant_fixes.measure.vnni import full_range_layers, harmed_elsewhere
from ortquant_fixes.runtime.optimizer import fused_graph
from ortquant_fixes.samples.inputs import Inputs
from ortquant_fixes.samples.recording import recording
from ortquant_fixes.samples.sources import Samples, read_samples
from ortquant_fixes.samples.split import distinct
from ortquant_fixes.storage.folders import ModelFolder

TIMING_SECONDS, TRACING_SECONDS = 3.0, 20.0
_WORST, _FEW_SAMPLES, _SATURATION_SAMPLES = 10, 20, 4
# With a step this large all ordinary values round to zero; an additive mask of -10000 already gives 39.
_ABSURD_SCALE = 1e4
_MOST_TRACED_VALUES = 2**26  # Of one sample, in all tensors together.
_SUFFIX = r"[._-](quant\w*|q?u?int8\w*|q\d\w*|fp16)\.onnx$"
_CLOSE, _NOTICEABLE = 0.99, 0.9  # Cosines.
_SATURATION = "That holds only for processors like this one, as full-range weights saturate on x86 without VNNI."


def _unfused(quantized: Loaded, weights: Weights) -> list[str]:
    """Return the layers that onnxruntime does not fuse into integer kernels, and so runs in float."""
    if not any(node.op_type == "DequantizeLinear" for node in walk.nodes(quantized.model.graph)):
        return []
    nodes = list(walk.nodes(fused_graph(quantized.path, weights)))
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    heavy = (node for node in nodes if node.op_type.removeprefix("Fused") in qdq.HEAVY)
    return [node.name or node.output[0] for node in heavy if dequantized.issuperset(node.input[:2])]


def describe(original: Loaded, quantized: Loaded, hardware: Hardware, weights: Weights) -> Comparison:
    """Return the facts that need no samples: sizes, node counts, absurd scales and broken rules."""
    in_integers, in_float = qdq.heavy_nodes(quantized.model.graph)
    facts = Comparison(original.size, quantized.size, len(in_integers), len(in_float), profile=hardware.name)
    for name, scale in qdq.scales(quantized.model.graph).items():
        if (absurd := scale[~((scale > 0) & (scale.astype(float) < _ABSURD_SCALE))]).size:
            facts.absurd_scales[name] = f"{absurd.flat[0]:.3g}"
    facts.broken_rules = hardware.check(quantized.model, binding=True)
    facts.notes = hardware.check(quantized.model, binding=False)
    if hardware.can_saturate and (layers := [walk.describe(n) for n, _ in full_range_layers(quantized.model.graph)]):
        facts.saturating_nodes = len(layers)
        facts.notes.append(
            f"Full-range int8 weights can saturate on x86 processors without VNNI: {listing(layers, 3)}. "
            "reduce_range=True prevents that."
        )
    if hardware.is_timed:
        facts.unfused_nodes = _unfused(quantized, weights)
    else:
        facts.measured_on = hardware.how_judged(quantized.model)
        facts.notes.append(f"{facts.measured_on} Speed on {hardware.name} is not judged.")
    return facts


def _add_scores(facts: Comparison, evaluation: Evaluation, speed: Speed | None) -> None:
    facts.samples, facts.agreement = evaluation.samples, evaluation.agreement
    facts.ruined_outputs = evaluation.ruined_anyway | evaluation.ruined
    if speed:
        facts.speedup, facts.speedup_interval = speed.ratio, [speed.low, speed.high]
    if evaluation.resized:
        facts.notes.append(verdict.resized_note(evaluation))
    if evaluation.samples < _FEW_SAMPLES and not math.isfinite(evaluation.bound):  # Otherwise the bound shows it.
        facts.notes.append(
            f"{evaluation.samples} samples are too few to trust these figures; judge on {_FEW_SAMPLES} or more."
        )


def add_measurements(facts: Comparison, evaluator: Evaluator, evaluation: Evaluation, speed: Speed | None) -> None:
    """Add what was measured on the samples, with notes on what that leaves out."""
    facts.assumptions = evaluator.layout.assumptions
    if state := [name for name in evaluation.guarded if name in evaluator.pairing.state]:
        facts.notes.append(
            f"Only checked for ruin, as state that is fed back as input: {listing(state, 3)}. Errors that add up over "
            "many steps are not seen."
        )
    if evaluator.target and (others := [name for name in evaluation.guarded if name not in evaluator.pairing.state]):
        facts.notes.append(f"Only checked for ruin, as {evaluator.target.name} does not fit: {listing(others, 3)}.")
    if evaluator.pairing.hid_padding:
        facts.notes.append("Positions that the attention mask hides are not judged.")
    _add_scores(facts, evaluation, speed)


def add_saturation(
    facts: Comparison, quantized: Loaded, samples: Samples, evaluator: Evaluator, weights: Weights
) -> None:
    if facts.saturating_nodes:
        feeds = samples.spread(_SATURATION_SAMPLES)
        facts.saturated_elsewhere = harmed_elsewhere(quantized.model, feeds, weights, evaluator.target)


def open_trace(models: Sequence[ModelProto], samples: Samples, evaluator: Evaluator, weights: Weights) -> Trace:
    """Prepare to trace the error from the float model to the quantized one, which `models` holds in that order.

    A trace holds several copies of each tensor that both models have. To bound the memory, the largest ones, such as
    the attention scores of a long input, get other names in the quantized model and so are not traced.
    """
    (original, quantized), feeds = models, list(samples.spread(FEEDS_TO_CHOOSE_FROM))
    outer = {name for node in original.graph.node for name in node.output} - {v.name for v in original.graph.output}
    types = walk.element_types(original.graph)
    with suppress(shape_inference.InferenceError):
        types |= walk.element_types(shape_inference.infer_shapes(original).graph)
    floats = {name for name, kind in types.items() if kind in FLOAT_TYPES}
    largest = max(feeds, key=lambda feed: sum(array.size for array in feed.values()))
    sizes = {name: each.sizes.max() for name, each in extremes(original, outer & floats, [largest], weights).items()}
    ordered = sorted(sizes, key=sizes.__getitem__)
    totals = accumulate(sizes[name] for name in ordered)
    if hidden := [name for name, total in zip(ordered, totals, strict=True) if total > _MOST_TRACED_VALUES]:
        quantized, names = copy_of(quantized), Names.of_values(quantized.graph)
        # A quantized tensor is also known by the names that the quantizer derives from its own.
        renamed = {name + end: names.fresh("untraced") for name in hidden for end in ("", "_quantized")}
        rename_values(quantized.graph, lambda name: renamed.get(name, name))
    return Trace(original, quantized, feeds, evaluator.reference, weights)


def add_trace(
    facts: Comparison,
    models: Sequence[ModelProto],
    samples: Samples,
    evaluator: Evaluator,
    weights: Weights,
    deadline: float,
) -> None:
    """Add each tensor's error and sensitivity. The verdict does not rest on these, so a failure is only a note."""
    try:
        trace = open_trace(models, samples, evaluator, weights)
        trace.run(deadline, every_tensor=True)
    except OrtQuantError as error:
        facts.notes.append(f"The error could not be traced through the network. {error}")
        return
    facts.tensors = trace.tensors()
    harmful = [each for each in facts.tensors if each.output_sqnr is not None and each.output_sqnr < MOST_DECIBELS]
    facts.worst_tensors = sorted(harmful, key=lambda each: each.output_sqnr or 0)[:_WORST]


def judge_model(target: Target, evaluation: Evaluation, facts: Comparison, is_held_out: bool = True) -> verdict.Verdict:
    """Return the verdict on the accuracy, on ruined outputs, on saturation and on the profile's rules."""
    found = verdict.judge_accuracy(target, evaluation, is_held_out)
    if evaluation.has_no_bound and found.outcome == verdict.NOT_SHOWN:
        reasons = (
            f"{target.name} is {found.score:.4g}, and the target is {target.value:g}. The metric takes only all "
            "samples in their order, so it has no confidence bound. Let it take `labels` as an argument."
        )
        found = verdict.Verdict(verdict.NOT_SHOWN, reasons, found.score)
    if evaluation.ruined:
        found = found.also(verdict.MISSED, f"{verdict.ruin_note(evaluation.ruined)} --outputs chooses which count.")
    elif evaluation.ruined_anyway and found.outcome == verdict.MET:
        note = verdict.ruin_note(evaluation.ruined_anyway)
        found = found.also(verdict.MET, f"{note} So low a target allows that; a higher one would not.")
    if facts.saturated_elsewhere and found.outcome == verdict.MET:
        layers = listing([f"{name} ({db:.0f} dB)" for name, db in facts.saturated_elsewhere.items()], 3)
        reason = f"But on x86 processors without VNNI, full-range weights saturate in {layers}. Use reduce_range=True."
        found = found.also(verdict.NOT_SHOWN, reason)
    elif facts.saturating_nodes and found.outcome == verdict.MET:
        found = found.also(verdict.MET, _SATURATION)
    if facts.broken_rules:
        found = found.also(verdict.MISSED, f"It breaks {len(facts.broken_rules)} of the rules for {facts.profile}.")
    return found.also(verdict.MET, facts.measured_on) if facts.measured_on else found


def result_of(target: Target, found: verdict.Verdict, facts: Comparison) -> CompareResult:
    return CompareResult(
        ok=found.outcome == verdict.MET,
        verdict=found.text,
        outcome=found.outcome,
        target=target.name,
        target_value=target.value,
        score=found.score,
        bound=found.bound,
        samples_needed=found.samples_needed,
        comparison=facts,
    )


def summary(facts: Comparison, evaluation: Evaluation | None) -> str:
    """Return the sentences that take the verdict's place when there is no target."""
    if evaluation is None:
        text = "Nothing was measured, as there are no samples."
    elif evaluation.resized:
        text = "The quantized model's outputs differ in length from float's."
    elif (worst := facts.worst_cosine) is not None:
        closeness = (
            "is far from"
            if facts.ruined_outputs
            else "is close to"
            if worst >= _CLOSE
            else "differs noticeably from"
            if worst >= _NOTICEABLE
            else "is far from"
        )
        text = f"The quantized model {closeness} float (cosine {worst:.4f})."
    elif facts.models:
        text = f"Against the float application's answers: {report.scores(next(iter(facts.agreement.values())))}."
    else:
        text = "The model has no float output to take a cosine of."
    if facts.ruined_outputs:
        text += f" {verdict.ruin_note(facts.ruined_outputs)}"
    if facts.speedup is not None:
        text += f" It runs at {facts.speedup:.2f}x its speed" + (", which is slower." if facts.speedup < 1 else ".")
    if facts.absurd_scales:
        text += f" It has {len(facts.absurd_scales)} absurd scales."
    if facts.broken_rules:
        text += f" It breaks {len(facts.broken_rules)} of the rules for {facts.profile}."
    return text


def _require_same_interface(original: Loaded, quantized: Loaded) -> None:
    outputs = [[value.name for value in each.model.graph.output] for each in (original, quantized)]
    for kind, wanted, found in (
        ("input", Inputs(original.model).required, list(Inputs(quantized.model).types)),
        ("output", outputs[0], outputs[1]),
    ):
        if missing := [repr(name) for name in wanted if name not in found]:
            raise OrtQuantError(
                f"{quantized.label} lacks the {kind} {listing(missing)}. Is it made from {original.label}?"
            )


def is_application(model: Path, app: AppSource | None, data: Any, target: Target | None) -> bool:
    """Return whether the input is a folder of models. Refuse arguments that do not fit that."""
    is_folder = app is not None or (model.is_dir() and any(model.rglob("*.[oO][nN][nN][xX]")))
    if app is None and is_folder and (data is not None or target):
        raise OrtQuantError(
            f"'{model}' is a folder (directory), which is judged by the answers of an application. Name the function "
            "that loads it with --app, or give the path of one .onnx file."
        )
    if app is None and target and not target.own and target.name in ("wer", "equal"):
        raise OrtQuantError(
            f"The target {target.name} scores the answers of an application. Give the models' folder, and --app."
        )
    return is_folder


def joined(parts: Mapping[Path, Comparison]) -> Comparison:
    """Add up the facts about the models of a folder. What concerns one model gets its name."""
    facts = Comparison(0, 0, 0, 0)
    for path, part in parts.items():
        name, facts.profile = path.as_posix(), part.profile
        facts.models.append(ModelSummary(name, part.float_bytes, part.quantized_bytes))
        for count in ("float_bytes", "quantized_bytes", "quantized_nodes", "float_nodes", "saturating_nodes"):
            setattr(facts, count, getattr(facts, count) + getattr(part, count))
        for texts in ("notes", "broken_rules", "unfused_nodes"):
            getattr(facts, texts).extend(f"{name}: {text}" for text in getattr(part, texts))
        for table in ("absurd_scales", "saturated_elsewhere"):
            getattr(facts, table).update((f"{name}: {key}", value) for key, value in getattr(part, table).items())
    return facts


def add_answers(
    facts: Comparison, app: Application, actual: Answers, evaluation: Evaluation, speed: Speed | None
) -> None:
    """Add what was measured on an application's answers."""
    facts.assumptions, facts.changed_answers = app.assumptions, app.changed_answers(actual)
    facts.notes += app.notes
    _add_scores(facts, evaluation, speed)


def _counterpart(name: Path, folder: ModelFolder) -> Path | None:
    """Return a float model's quantized file. Optimum and others add a suffix to the name, as in `model_quantized`."""
    suffixed = [each for each in folder.models if each.with_name(re.sub(_SUFFIX, ".onnx", each.name)) == name]
    return name if name in folder.models else next(iter(suffixed), None)


def _compare_folders(app: Application, quantized: Path, hardware: Hardware, weights: Weights) -> CompareResult:
    folders, parts = (ModelFolder.read(app.folder), ModelFolder.read(quantized)), {}
    app.run_float(app.numbers[:1], math.inf, 1)
    app.note_randomness(app.numbers[0])
    with collecting(), recording(weights.new_path(""), _SATURATION_SAMPLES) as recorder:
        app.run(quantized, app.numbers[:1])
    ran = replace(folders[1], models={n: d for n, d in folders[1].models.items() if recorder.samples_of(quantized / n)})
    for name in folders[0].models:
        if other := _counterpart(name, ran) or _counterpart(name, folders[1]):
            first, second = Loaded.of(app.folder / name, weights), Loaded.of(quantized / other, weights)
            parts[other] = part = describe(first, second, hardware, weights)
            if part.saturating_nodes and (recorded := recorder.samples_of(quantized / other)):
                feeds = read_samples(recorded, Inputs(second.model), weights.folder)
                part.saturated_elsewhere = harmed_elsewhere(second.model, feeds, weights, None)
    if not parts:
        raise OrtQuantError(f"'{quantized}' has none of the models in '{app.folder}'. Is it made from that folder?")
    actual, speed = app.run_in_turns(quantized, app.numbers, math.inf)
    facts, evaluation = joined(parts), app.evaluate(actual, weights, final=True)
    add_answers(facts, app, actual, evaluation, speed if hardware.is_timed else None)
    if app.target is None:
        return CompareResult(ok=True, verdict=summary(facts, evaluation), comparison=facts)
    return result_of(app.target, judge_model(app.target, evaluation, facts), facts)


def compare(
    model: str | os.PathLike[str],
    quantized: str | os.PathLike[str],
    data: Any = None,
    *,
    app: AppSource | None = None,
    target: str | float | None = None,
    metric: MetricSource | None = None,
    outputs: Sequence[str] | None = None,
    profile: str = "cpu",
    threads: int = 1,
) -> CompareResult:
    """Measure any quantized model against its float model, and with a `target` give a verdict on its accuracy.

    The arguments are those of `quantize_to_target`. Give samples that did not calibrate the model.
    """
    goal, hardware = parse_target(target, metric), hardware_named(profile)
    if is_application(Path(model), app, data, goal):
        if app is None:
            raise OrtQuantError("Folders are compared by the answers of an application. Give --app and --data.")
        with scratch() as weights:
            return _compare_folders(
                Application(app, data, Path(model), goal, outputs), Path(quantized), hardware, weights
            )
    if data is None and (goal or not hardware.rules):
        raise OrtQuantError("Comparing needs samples. Give them with --data.")
    with scratch() as weights:
        first, second = (Loaded.of(Path(path), weights) for path in (model, quantized))
        _require_same_interface(first, second)
        if data is None:
            facts = describe(first, second, hardware, weights)
            return CompareResult(ok=True, verdict=summary(facts, None), comparison=facts)
        inputs = Inputs(first.model)
        samples, notes = distinct(read_samples(data, inputs, weights.folder))
        evaluator, runner = (
            Evaluator.of(first, weights, goal, outputs, threads),
            hardware.open(second.path, second.label, threads),
        )
        evaluator.require_judgeable(samples)
        evaluator.probe_own_metric(samples)
        facts, evaluation = describe(first, second, hardware, weights), evaluator.evaluate(runner, samples, final=True)
        speed = time_against(evaluator.original, runner, samples, TIMING_SECONDS) if hardware.is_timed else None
        del runner
        facts.notes += [*inputs.notices, *notes]
        add_measurements(facts, evaluator, evaluation, speed)
        add_saturation(facts, second, samples, evaluator, weights)
        add_trace(facts, (first.model, second.model), samples, evaluator, weights, time.monotonic() + TRACING_SECONDS)
        if goal is None:
            result = CompareResult(ok=True, verdict=summary(facts, evaluation), comparison=facts)
        else:
            result = result_of(goal, judge_model(goal, evaluation, facts), facts)
        is_accurate = evaluation.loss <= goal.allowed_loss if goal else (facts.worst_cosine or 0) >= _CLOSE
        facts.advice = advise(first.model, second.model, facts, is_accurate and not evaluation.ruined, samples, weights)
        del evaluator  # Its sessions map files in the scratch folder, which Windows could then not delete.
    return result
