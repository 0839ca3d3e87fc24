"""Find the causes of a quantized model's error or slowness, and say how to cure each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from ortquant_fixes.accuracy.tracing import ScaleGroup, TensorError, scale_groups, with_nested
from ortquant_fixes.errors import OrtQuantError, collecting, listing
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.layers import channel_axis
from ortquant_fixes.graph.qdq import HEAVY, Pairs, activation_encodings
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.measure.results import Advice, Comparison
from ortquant_fixes.measure.rules import integer_weights
from ortquant_fixes.passes.equalization.equalize import equalized
from ortquant_fixes.runtime.release import release_is
from ortquant_fixes.samples.sources import Samples

_LEAST_SPREAD = 8  # Of the widest channel over the median one, which then has lost 3 of its bits.
_HARM_TO_REMOVE = 0.9
_EQUALIZING_SAMPLES, _LEAST_GAIN_DB = 16, 3  # That gain halves the noise.


def _layers(count: int) -> str:
    return "1 layer" if count == 1 else f"{count} layers"


def _uneven_channels(original: GraphProto, quantized: GraphProto) -> Iterator[Advice]:
    """Yield advice for weights that need a scale per channel.

    With such scales every channel fills the integer range, so channels that use little of it show a shared scale.
    """
    spreads, convolutions = [], []
    named = {node.name for node in walk.nodes(original)}
    for node, values in integer_weights(quantized):
        is_conv = "Conv" in node.op_type and node.op_type != "ConvTranspose"
        axis = 0 if is_conv else values.ndim - 1 if "MatMul" in node.op_type else channel_axis(node, values.ndim)
        if values.ndim < 2 or not values.size or "LSTM" in node.op_type:
            continue
        rows = np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1)
        zero = 0 if values.dtype.kind == "i" else float(np.median(rows[:: len(rows) // 64 + 1]))
        ranges = np.maximum(rows.max(1).astype(float) - zero, zero - rows.min(1).astype(float))
        if (spread := ranges.max() / max(np.median(ranges), 1)) < _LEAST_SPREAD:
            continue
        if node.op_type != "ConvInteger":
            spreads.append(spread)
        elif (name := node.name.removesuffix("_quant")) in named:
            convolutions.append(name)
    cause = "One scale serves all channels of a weight, though in {} the widest is {} times the median one."
    if spreads:
        cause_here = cause.format(_layers(len(spreads)), f"up to {max(spreads):.0f}")
        yield Advice(cause_here, "Pass per_channel=True.", {"per_channel": True})
    if convolutions:
        cause_here = cause.format(_layers(len(convolutions)), f"over {_LEAST_SPREAD}")
        cure = f"A dynamic Conv has only one scale, so pass nodes_to_exclude={convolutions}."
        yield Advice(cause_here, cure, {"nodes_to_exclude": convolutions})


def _harms(tensors: Sequence[TensorError]) -> dict[str, float]:
    return {each.name: 10 ** (-each.output_sqnr / 10) for each in tensors if each.output_sqnr is not None}


def _outlier_channels(
    original: ModelProto, tensors: Sequence[TensorError], samples: Samples, weights: Weights
) -> Iterator[Advice]:
    """Equalize the inputs of the layers where most of the error arises, and advise that if it is measured to help."""
    harms, layers, total = _harms(tensors), set[str](), 0.0
    heavy = [node for node in walk.nodes(original.graph) if node.op_type in HEAVY]
    for name in sorted(harms, key=lambda name: -harms[name]):
        if total < _HARM_TO_REMOVE * sum(harms.values()):
            layers.update(node.output[0] for node in heavy if name in (node.input[0], node.output[0]))
            total += harms[name]
    with collecting(), suppress(OrtQuantError):  # The verdict does not rest on this.
        report = equalized(original, samples.spread(_EQUALIZING_SAMPLES), weights, layers)[1]
        if report.changed and report.gain_db >= _LEAST_GAIN_DB:
            cause = (
                f"Outlier channels take up the range in the inputs of the most sensitive layers. Equalizing "
                f"{report.changed} of those inputs lowers their layers' error by a median of {report.gain_db:.0f} dB."
            )
            cure = "Equalize the float model with `ortquant-fixes preprocess --equalize`, and quantize the result."
            yield Advice(cause, cure, {})


def _harmful_tensors(original: GraphProto, quantized: GraphProto, tensors: Sequence[TensorError]) -> Iterator[Advice]:
    """Yield advice to exclude the nodes around the most sensitive tensors.

    A tensor stays float only if all nodes that write or read it, or share its scale, are excluded.
    """
    harms = _harms(tensors)
    ranked = sorted(harms, key=lambda name: -harms[name])
    sums = np.cumsum([harms[name] for name in ranked])
    if not ranked:
        return
    worst = ranked[: int(np.searchsorted(sums, _HARM_TO_REMOVE * sums[-1])) + 1]
    if len(worst) > max(len(ranked) // 4, 3):
        cause = (
            f"The error is spread over {len(worst)} of {len(ranked)} tensors, so excluding a few nodes will not help."
        )
        yield Advice(cause, "Let `ortquant-fixes quantize --target` search among other recipes.", {})
        return
    nodes, groups = [], dict[str, ScaleGroup]()
    rounded = {name for scope in walk.graphs(quantized) for name in activation_encodings(scope)}.intersection(worst)
    for scope in walk.graphs(original):
        groups |= {name: group for name, group in scale_groups(scope, rounded).items() if group.nodes}
    producers = dataflow.producers(walk.nodes(original))
    for name in worst:
        nodes += groups[name].nodes if name in groups else with_nested(producers[name]) if name in producers else []
    cause = f"Most of the error arises at {listing([repr(name) for name in worst], 3)}."
    if nodes and all(node.name for node in nodes):
        names = list(dict.fromkeys(node.name for node in nodes))
        yield Advice(cause, f"Pass nodes_to_exclude={names}, and compare again.", {"nodes_to_exclude": names})
    else:
        cure = "Only named nodes can be excluded. Name them, or let `ortquant-fixes quantize --target` do both."
        yield Advice(cause, cure, {})


def advise(
    original: ModelProto,
    quantized: ModelProto,
    facts: Comparison,
    is_accurate: bool,
    samples: Samples,
    weights: Weights,
) -> list[Advice]:
    """Return the causes of error with their cures, and after them the causes of slowness."""
    found: list[Advice] = []
    if not is_accurate:
        found += _uneven_channels(original.graph, quantized.graph)
        found += _outlier_channels(original, facts.tensors, samples, weights)
        for each in _harmful_tensors(original.graph, quantized.graph, facts.tensors):
            cure = f"If the above is not enough, {each.cure[0].lower()}{each.cure[1:]}" if found else each.cure
            found.append(replace(each, cure=cure))
    if facts.saturated_elsewhere or (facts.saturating_nodes and not is_accurate):
        cause = f"Full-range weights in {_layers(facts.saturating_nodes)} can saturate on x86 processors without VNNI."
        # Older releases ignore reduce_range for a weight with one scale in the QDQ format.
        names = ["reduce_range", "per_channel"] if release_is("<1.20") else ["reduce_range"]
        cure = f"Pass {' and '.join(f'{name}=True' for name in names)}."
        found.append(Advice(cause, cure, dict.fromkeys(names, True)))
    pairs = Pairs(quantized.graph)
    points = (pairs.zero_point(name) for name in pairs.dequantizers if pairs.weight(name) is None)
    if facts.unfused_nodes and any(point is not None and point.data_type == TensorProto.INT8 for point in points):
        cause = f"With int8 activations onnxruntime runs {_layers(len(facts.unfused_nodes))} in float, which is slow."
        found.append(Advice(cause, "Pass activation_type=QuantType.QUInt8.", {"activation_type": "QUInt8"}))
    return found
