"""Measure each layer's sensitivity: the damage to the outputs when it alone is quantized.

All layers are measured in one session of the float model, in which an If chooses between each layer and an imitation of
its quantized form. The number of runs is bounded, and no clock is read, so the ranking is repeatable.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from ortquant_fixes.accuracy.check import THOROUGH, ChangedModel, Check
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import copy_of, replace_nodes
from ortquant_fixes.graph.int8_weights import rounded_weight
from ortquant_fixes.graph.layers import channel_axis
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.opsets import fit_ir_version, upgraded
from ortquant_fixes.graph.qdq import FLOAT_RESULTS, Encoding, Pairs, activation_encodings
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.progress import progress

_FIRST_OPSET = 11  # With Round and DynamicQuantizeLinear.
_MOST_SCORE = 1e6  # A layer that alone ruins everything may have no finite one.
K = TypeVar("K", bound=Hashable)


class ValueGrid(NamedTuple):
    """The values that a quantized tensor can hold."""

    lowest: float
    highest: float
    steps: int


class Rounding(NamedTuple):
    """How one layer would be quantized. A tensor without levels stays float, unless the layer is dynamic."""

    largest_weight: int  # As an integer.
    per_channel: bool
    input: ValueGrid | None = None
    output: ValueGrid | None = None
    is_dynamic: bool = False


def _levels(encoding: Encoding | None) -> ValueGrid | None:
    if encoding is None:
        return None
    limits, scale, zero = np.iinfo(encoding.zero_point.dtype), encoding.scale.item(), encoding.zero_point.item()
    return ValueGrid((limits.min - zero) * scale, (limits.max - zero) * scale, limits.max - limits.min)


def roundings(
    original: ModelProto, quantized: ModelProto, layers: Iterable[NodeProto], of_weights: Rounding
) -> dict[str, Rounding]:
    """Read off the quantized model how it rounds the input and the result of each layer, by the layer's output."""
    nodes = list(walk.nodes(quantized.graph))
    small = (tensor for tensor in walk.initializers(quantized.graph) if math.prod(tensor.dims) == 1)
    encodings = activation_encodings(GraphProto(node=nodes, initializer=small, output=quantized.graph.output))
    dynamic = {node.input[0] for node in nodes if node.op_type == "DynamicQuantizeLinear"}
    clamped = {node.input[0]: node.output[0] for node in walk.nodes(original.graph) if walk.is_op(node, "Relu", "Clip")}
    fused = any(node.op_type in ("QLinearMatMul", "QGemm") for node in nodes)

    def rounding(layer: NodeProto) -> Rounding:
        result = encodings.get(layer.output[0]) or encodings.get(clamped.get(layer.output[0], ""))
        output = _levels(result) if fused or layer.op_type not in FLOAT_RESULTS else None
        is_dynamic = layer.input[0] in dynamic
        return of_weights._replace(input=_levels(encodings.get(layer.input[0])), output=output, is_dynamic=is_dynamic)

    return {layer.output[0]: rounding(layer) for layer in layers}


def weight_name(layer: NodeProto) -> str:
    return str(layer.input[0 if layer.op_type == "Gather" else 1])


class _SwitchableModel:
    """The float model with a bool input for each weight, which turns the rounding of that weight's layers on."""

    def __init__(self, model: ModelProto, layers: Mapping[str, Rounding]) -> None:
        is_old = (walk.default_opset(model) or 0) < _FIRST_OPSET
        self.model = upgraded(copy_of(model), _FIRST_OPSET) if is_old else copy_of(model)
        self.graph, self.switches = self.model.graph, dict[str, str]()
        self.names, self.layers = Names.of_values(self.graph), layers
        self.stored = Pairs(self.graph).constants
        self._rounded: dict[tuple[str, int | None], list[NodeProto]] = {}
        replace_nodes(self.graph, lambda node: node.output[0] in layers, self._switched)
        fit_ir_version(self.model)

    def _switch(self, weight: str) -> str:
        if weight not in self.switches:
            self.switches[weight] = self.names.fresh("switch")
            self.graph.input.append(helper.make_tensor_value_info(self.switches[weight], TensorProto.BOOL, []))
        return self.switches[weight]

    def _switched(self, node: NodeProto) -> list[NodeProto]:
        key, name = node.output[0], weight_name(node)
        rounding, weight, plain, imitation = self.layers[key], self.stored[name], copy_of(node), copy_of(node)
        plain.output[0], imitation.output[0] = self.names.fresh(key), self.names.fresh(key)
        axis = channel_axis(node, len(weight.dims)) if rounding.per_channel else None
        if (name, axis) not in self._rounded:
            self._rounded[name, axis] = rounded_weight(self.graph, weight, axis, self.names, rounding.largest_weight)
        nodes = list(self._rounded[name, axis])
        imitation.input[list(node.input).index(name)] = nodes[-1].output[0]
        if rounding.input:
            nodes += self._round(node.input[0], rounding.input, weight.data_type)
            imitation.input[0] = nodes[-1].output[0]
        elif rounding.is_dynamic:
            parts, imitation.input[0] = [self.names.fresh("part") for _ in range(3)], self.names.fresh("rounded")
            nodes.append(helper.make_node("DynamicQuantizeLinear", [node.input[0]], parts))
            nodes.append(helper.make_node("DequantizeLinear", parts, [imitation.input[0]]))
        nodes.append(imitation)
        if rounding.output:
            nodes += self._round(imitation.output[0], rounding.output, weight.data_type)
        on, off = _branch(nodes), _branch([plain])
        return [helper.make_node("If", [self._switch(name)], [key], then_branch=on, else_branch=off)]

    def _round(self, name: str, levels: ValueGrid, element_type: int) -> list[NodeProto]:
        step, nodes = (levels.highest - levels.lowest) / levels.steps or 1, []
        chain = ("Max", levels.lowest), ("Min", levels.highest), ("Div", step), ("Round", None), ("Mul", step)
        for op_type, number in chain:
            inputs = [name]
            if number is not None:
                inputs.append(self.names.fresh("number"))
                value = np.array(number, helper.tensor_dtype_to_np_dtype(element_type))
                self.graph.initializer.append(weights.from_array(value, inputs[-1]))
            nodes.append(helper.make_node(op_type, inputs, [name := self.names.fresh("rounded")]))
        return nodes


def _branch(nodes: Sequence[NodeProto]) -> GraphProto:
    return helper.make_graph(nodes, "branch", [], [ValueInfoProto(name=nodes[-1].output[0])])


def sensitivities(
    model: ModelProto, layers: Mapping[str, Rounding], check: Check, most_runs: int, group: int = 0
) -> dict[str, float]:
    """Return, by the name of each weight, the damage score when only its layers are rounded. The scores add up.

    `layers` is keyed by the layers' outputs. In a model with more weights than runs, neighbours are measured together
    and share their score. `group` is that of the samples to use.
    """
    with weights.using(check.weights):
        switchable = _SwitchableModel(model, layers)
    changed, names = ChangedModel(check, switchable.model, level=sessions.NONE), list(switchable.switches)
    size = math.ceil(len(names) / most_runs)
    batches, scores = [names[start : start + size] for start in range(0, len(names), size)], dict[str, float]()
    judge, samples = check.look(THOROUGH)[group]
    for batch in progress(batches, "Measuring the layers' sensitivity"):
        switches: dict[str, Any] = {switch: np.array(name in batch) for name, switch in switchable.switches.items()}
        damage = changed.damage_on(judge, samples[: most_runs // len(batches)], switches)
        scores.update(dict.fromkeys(batch, min(damage.score, _MOST_SCORE) / len(batch)))
    return scores


def most_sensitive_first(harms: Mapping[K, float], cost: Callable[[K], float]) -> list[K]:
    """Order the layers by how much harm is removed for the cost of giving each one more precision."""
    return sorted(harms, key=lambda key: harms[key] / cost(key), reverse=True)
