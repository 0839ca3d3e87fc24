"""Hold any quantized model against its float model."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto

from ortquant_fixes.errors import OrtQuantError, listing
from ortquant_fixes.fixes.hosts import sessions
from ortquant_fixes.fixes.hosts.optimizer import run_optimizer
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.loading import label, load
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.graph.weights import Weights, byte_size, is_external, scratch
from ortquant_fixes.measure import metrics, quantized_tensors
from ortquant_fixes.measure.conforming import Inputs
from ortquant_fixes.measure.progress import progress
from ortquant_fixes.measure.running import Runner, speedup
from ortquant_fixes.measure.samples import Samples, read_samples

_TRACED_SAMPLES, _WORST = 4, 10
# With a step this large all ordinary values round to zero; an additive mask of -10000 already gives 39.
_ABSURD_SCALE = 1e4


@dataclass
class TensorError:
    name: str
    op_type: str
    sqnr: float
    lost: float  # Decibels below the worst of its inputs.


@dataclass
class Comparison:
    float_bytes: int
    quantized_bytes: int
    quantized_nodes: int
    float_nodes: int
    samples: int = 0
    agreement: dict[str, dict[str, float | None]] = field(default_factory=dict)
    speedup: float | None = None
    tensors: list[TensorError] = field(default_factory=list)  # In the order of the network.
    worst_tensors: list[TensorError] = field(default_factory=list)
    absurd_scales: dict[str, str] = field(default_factory=dict)
    unfused_nodes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class Loaded:
    """A model without its weights, and a file of it that onnxruntime can open."""

    model: ModelProto
    path: Path
    label: str
    size: int

    @classmethod
    def of(cls, path: Path, weights: Weights, name: str | None = None) -> Loaded:
        model = load(path, weights)
        size = path.stat().st_size + sum(byte_size(tensor) for tensor, _ in walk.tensors(model) if is_external(tensor))
        model = weights.set_aside(model)
        return cls(model, weights.stage(model), name or label(path), size)


def _exposing(model: ModelProto, names: list[str], weights: Weights) -> Runner:
    model, outputs = copy_of(model), {value.name for value in model.graph.output}
    for name in dict.fromkeys(names).keys() - outputs:
        model.graph.output.add(name=name)
    return Runner(weights.stage(model), "the model", threads=0, level=sessions.NONE)


def _trace(original: ModelProto, quantized: ModelProto, samples: Samples, weights: Weights) -> list[TensorError]:
    """The error of each tensor that both models have, found by name."""
    infos = walk.value_infos(onnx.shape_inference.infer_shapes(original).graph)
    grids = quantized_tensors.activation_grids(quantized.graph)
    made = {name for node in quantized.graph.node for name in node.output}
    producers = {name: node for node in original.graph.node if node.input for name in node.output}
    shared = [
        name for name in (*(value.name for value in original.graph.input), *producers) if name in grids or name in made
    ]
    names = [
        name
        for name in shared
        if name in grids or name not in infos or infos[name].type.tensor_type.elem_type in FLOAT_TYPES
    ]
    holders = {name: grids[name].holder if name in grids else name for name in names}
    first, second = _exposing(original, names, weights), _exposing(quantized, list(holders.values()), weights)
    totals: dict[str, Any] = {}
    for feed in progress(samples.spread(_TRACED_SAMPLES), "Tracing the error"):
        expected, actual = first.run(feed), second.run(feed)
        for name, holder in holders.items():
            if (
                isinstance(value := actual[holder], np.ndarray)
                and getattr(expected[name], "dtype", np.dtype(int)).kind == "f"
            ):
                if name in grids:
                    value = (value.astype(np.float64) - grids[name].zero_point) * grids[name].scale
                totals[name] = totals.get(name, 0) + np.array(metrics.energies(expected[name], value))
    # A tensor that is not traced passes the error of its inputs on.
    level = {name: metrics.decibels(*total) for name, total in totals.items()}
    clean = max((value for value in level.values() if value < metrics.MOST_DECIBELS), default=0)
    errors = [
        TensorError(name, "input", level[name], max(clean - level[name], 0)) for name in level if name not in producers
    ]
    for name, node in producers.items():
        before = min([clean, *(level[source] for source in node.input if source in level)])
        if name in totals:
            errors.append(TensorError(name, node.op_type, level[name], max(before - level[name], 0)))
        level.setdefault(name, before)
    return errors


def _unfused(quantized: Loaded, weights: Weights) -> list[str]:
    """The heavy nodes that onnxruntime still runs in float, between conversions, after its optimizations."""
    nodes = list(walk.nodes(run_optimizer(quantized.path, weights, external=True, level=sessions.EXTENDED).graph))
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    heavy = (node for node in nodes if node.op_type.removeprefix("Fused") in quantized_tensors.HEAVY)
    return [node.name or node.output[0] for node in heavy if dequantized.issuperset(node.input[:2])]


def describe(original: Loaded, quantized: Loaded, weights: Weights) -> Comparison:
    """What can be said without samples."""
    counts = map(len, quantized_tensors.heavy_nodes(quantized.model.graph))
    result = Comparison(original.size, quantized.size, *counts)  # type: ignore[arg-type]
    for name, scale in quantized_tensors.scales(quantized.model.graph).items():
        if (absurd := scale[~((scale > 0) & (scale.astype(np.float64) < _ABSURD_SCALE))]).size:
            result.absurd_scales[name] = f"{absurd.flat[0]:.3g}"
    result.unfused_nodes = _unfused(quantized, weights)
    return result


def add_trace(
    result: Comparison, original: ModelProto, quantized: ModelProto, samples: Samples, weights: Weights
) -> None:
    result.tensors = _trace(original, quantized, samples, weights)
    result.worst_tensors = sorted((each for each in result.tensors if each.lost), key=lambda each: -each.lost)[:_WORST]


def compare(
    float_path: str | os.PathLike[str], quantized_path: str | os.PathLike[str], data: Any, threads: int = 1
) -> Comparison:
    with scratch() as weights:
        original, quantized = (Loaded.of(Path(path), weights) for path in (float_path, quantized_path))
        inputs = Inputs(original.model)
        for kind, wanted, found in (
            ("input", inputs.required, Inputs(quantized.model).types),
            (
                "output",
                [value.name for value in original.model.graph.output],
                {v.name for v in quantized.model.graph.output},
            ),
        ):
            if missing := [repr(name) for name in wanted if name not in found]:
                raise OrtQuantError(
                    f"{quantized.label} lacks the {kind} {listing(missing)}. Is it made from {original.label}?"
                )
        samples = read_samples(data, inputs, weights.folder)
        first, second = (Runner(each.path, each.label, threads) for each in (original, quantized))
        result = describe(original, quantized, weights)
        result.samples, result.agreement = (
            len(samples),
            metrics.agreement(first.outputs(samples), second.outputs(samples)),
        )
        result.speedup = speedup(first, second, samples)
        del first, second
        add_trace(result, original.model, quantized.model, samples, weights)
        result.notes = [*inputs.notices, *filter(None, [metrics.few_samples(len(samples))])]
    return result
