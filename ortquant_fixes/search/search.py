"""From a float model to a checked, accurate, faster one."""

from __future__ import annotations

import os
import time
from collections import Counter
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import ortquant_fixes
from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import release
from ortquant_fixes.graph import saving
from ortquant_fixes.graph.transaction import require_writable
from ortquant_fixes.graph.weights import scratch
from ortquant_fixes.measure import comparison, metrics
from ortquant_fixes.measure.conforming import Inputs
from ortquant_fixes.measure.quantized_tensors import heavy_nodes
from ortquant_fixes.measure.running import Runner
from ortquant_fixes.measure.samples import Samples, read_samples
from ortquant_fixes.search import recipes
from ortquant_fixes.search.building import Builder
from ortquant_fixes.search.candidates import Candidate, Search, build

_ENOUGH_CALIBRATION = 20
OPTIONS = {field.name for field in fields(recipes.Recipe)} - {"kept_float", "inputs_only"}


@dataclass
class Trial:
    recipe: str
    score: float | None
    speedup: float
    chosen: bool


@dataclass
class QuantizeResult:
    """What `quantize_to_target` wrote. docs/accuracy.md describes each field."""

    ok: bool
    verdict: str
    recipe: str
    target: str | None
    target_value: float | None
    score: float | None
    float_reasons: dict[str, int]
    script: str
    calibration_samples: list[int]
    candidates: list[Trial]
    comparison: comparison.Comparison


def _pinned(options: dict[str, Any]) -> dict[str, Any]:
    if unknown := sorted(options.keys() - OPTIONS):
        raise TypeError(f"Unknown option {unknown[0]!r}. The options are: {', '.join(sorted(OPTIONS))}.")
    given = {key: value for key, value in options.items() if value is not None}
    return {
        key: tuple(value) if isinstance(value, list) else getattr(value, "name", value) for key, value in given.items()
    }


def _split(samples: Samples) -> tuple[Samples, Samples]:
    """Ranges settle after a few samples, and a score does not, so most samples judge."""
    if len(samples) < 2:
        return samples, samples
    return samples.split(max(min(len(samples) // 2, _ENOUGH_CALIBRATION), len(samples) // 3))


def _float_reasons(chosen: Candidate, quantized: comparison.Loaded) -> dict[str, int]:
    recipe, reasons = chosen.recipe, Counter[str]()
    constants = {tensor.name for tensor in quantized.model.graph.initializer}
    top_level = {node.output[0] for node in quantized.model.graph.node}
    for node in heavy_nodes(quantized.model.graph)[1]:
        name = node.name.removesuffix("_MatMul")
        if node.name in recipe.kept_float:
            reasons["kept float to meet the target"] += 1
        elif node.name in recipe.exclude or name in recipe.exclude:
            reasons["excluded by name"] += 1
        elif node.output[0] not in top_level:
            reasons["inside a subgraph"] += 1
        elif recipe.op_types and node.op_type not in recipe.op_types:
            reasons[f"the recipe leaves out {node.op_type}"] += 1
        elif recipe.dynamic and node.input[1] not in constants:
            reasons["no constant weight"] += 1
        else:
            reasons["cannot be quantized soundly; see the notes"] += 1
    return dict(reasons)


def _verdict(chosen: Candidate, goal: metrics.Target | None, measured: bool, quantized_nodes: int) -> tuple[bool, str]:
    if not measured:
        return (
            True,
            "Quantized dynamically. Nothing was measured: give samples with --data to check accuracy and speed.",
        )
    is_slower = chosen.speedup < 1
    speed = f"It runs at {chosen.speedup:.2f}x the speed of float" + (
        ", so it is slower than float." if is_slower else "."
    )
    if goal is None:
        return True, f"Quantized. {speed}"
    outcome = f"{goal.name} is {chosen.score:.4g}, and the target is {goal.value:g}. {speed}"
    if not quantized_nodes:
        return False, f"No Conv, MatMul or Gemm could be quantized: {outcome}"
    return chosen.meets and not is_slower, f"Target {'met' if chosen.meets else 'missed'}: {outcome}"


def quantize_to_target(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    data: Any = None,
    *,
    target: str | float | None = None,
    metric: metrics.Metric | None = None,
    eval_data: Any = None,
    time_limit: float = 300,
    threads: int = 1,
    preprocess: bool = True,
    **options: Any,
) -> QuantizeResult:
    """Write the fastest quantized model that meets `target`, or else the most accurate one that was found.

    `data` and `eval_data` are paths, CalibrationDataReaders or iterables of feeds. `target` is "top1=0.98",
    "cosine=0.99" or "sqnr=30"; or a number that `metric(float_outputs, quantized_outputs)` must reach.
    This installs the fixes if none is on.
    """
    end, pinned = time.monotonic() + time_limit, _pinned(options)
    goal = None if target is None else metrics.Target.parse(target, metric)
    if data is None and (goal or eval_data is not None or pinned.keys() & recipes.STATIC_OPTIONS):
        raise OrtQuantError("A target, evaluation data and static options all need samples. Give them with --data.")
    if metric and not goal:
        raise OrtQuantError("A metric needs a target: the number that it must reach.")
    if not release.release_is(release.QUANTIZER_RELEASES):
        raise OrtQuantError(f"This needs onnxruntime 1.18 or later, not {release.version()}. Upgrade onnxruntime.")
    if not any(fix.active for fix in ortquant_fixes.status()):
        ortquant_fixes.install()
    source, destination = Path(model), Path(output)
    with scratch() as weights:
        original = comparison.Loaded.of(source, weights)
        require_writable(destination)
        inputs, notes = Inputs(original.model), []
        given = calibration = judging = None
        if data is not None:
            given = read_samples(data, inputs, weights.folder)
            calibration, judging = (
                _split(given) if eval_data is None else (given, read_samples(eval_data, inputs, weights.folder))
            )
        builder = Builder(source, weights, calibration, preprocess)
        if judging is None:
            chosen, tried = build(builder, recipes.dynamic_recipe(pinned)), []
        else:
            search = Search(builder, Runner(original.path, original.label, threads), judging, goal, threads, end)
            chosen, tried = search.run(recipes.whole_recipes(builder.model, pinned)), search.tried
            doubt = goal.doubt(search.expected) if goal else metrics.few_samples(len(judging))
            notes = [*search.failures, *filter(None, [doubt])]
            notes += ["The only sample both calibrated and judged."] * (calibration is judging)
            notes += ["The time limit ended the search; raise --time-limit to try more."] * search.ran_out
            del search
        quantized = comparison.Loaded.of(chosen.path, weights, "the quantized model")
        Runner(quantized.path, quantized.label)
        facts = comparison.describe(original, quantized, weights)
        if judging is not None:
            facts.samples, facts.agreement, facts.speedup = len(judging), chosen.agreement, chosen.speedup
            comparison.add_trace(facts, builder.model, quantized.model, judging, weights)
        facts.notes = [*inputs.notices, *chosen.notes, *notes]
        external = saving.External(attributes=True) if chosen.recipe.external_data else None
        saving.save(quantized.model, destination, weights, external, source)
    used = set(map(id, calibration.loaders)) if calibration and not chosen.recipe.dynamic else set()
    return QuantizeResult(
        *_verdict(chosen, goal, judging is not None, facts.quantized_nodes),
        recipe=chosen.recipe.title,
        target=goal.name if goal else None,
        target_value=goal.value if goal else None,
        score=chosen.score if goal else None,
        float_reasons=_float_reasons(chosen, quantized),
        script=recipes.script(
            chosen.recipe, str(source), str(destination), preprocess, builder.needs_names(chosen.recipe)
        ),
        calibration_samples=[index for index, load in enumerate(given.loaders if given else ()) if id(load) in used],
        candidates=[
            Trial(each.recipe.title, each.score if goal else None, each.speedup, each is chosen) for each in tried
        ],
        comparison=facts,
    )
