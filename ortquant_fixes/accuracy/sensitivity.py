"""Rank the layers with weights by the noise that each causes in the outputs, when it alone is quantized.

All are measured in one session of the float model, in which an If chooses between each layer and an imitation of its
quantized form. The number of runs is bounded, and no clock is read, so the ranking is repeatable.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from ortquant_fixes.accuracy.ruin import Trial, Yardstick
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import copy_of, replace_nodes
from ortquant_fixes.graph.int8_weights import channel_axis, rounded_weight
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.opsets import fit_ir_version, upgraded
from ortquant_fixes.graph.qdq import Pairs
from ortquant_fixes.runtime import sessions
from ortquant_fixes.runtime.progress import progress

_MOST_RUNS = 192
_FIRST_OPSET = 11  # With Round.


class Levels(NamedTuple):
    """The values that a quantized tensor can hold."""

    lowest: float
    highest: float
    steps: int


class Rounding(NamedTuple):
    """How one layer would be quantized. A tensor without levels stays float."""

    input: Levels | None
    output: Levels | None
    largest_weight: int  # As an integer.
    per_channel: bool


class _Switchboard:
    """The float model with a bool input per layer, which turns that layer's rounding on."""

    def __init__(self, model: ModelProto, layers: Mapping[str, Rounding]) -> None:
        is_old = (walk.default_opset(model) or 0) < _FIRST_OPSET
        self.model = upgraded(copy_of(model), _FIRST_OPSET) if is_old else copy_of(model)
        self.graph, self.switches = self.model.graph, dict[str, str]()
        self.names, self.layers = Names.of_values(self.graph), layers
        self.stored = Pairs(self.graph).constants
        replace_nodes(self.graph, lambda node: node.output[0] in layers, self._switched)
        fit_ir_version(self.model)

    def _switched(self, node: NodeProto) -> list[NodeProto]:
        key, slot = node.output[0], 0 if node.op_type == "Gather" else 1
        rounding = self.layers[key]
        plain, imitation, weight = copy_of(node), copy_of(node), self.stored[node.input[slot]]
        plain.output[0], imitation.output[0] = self.names.fresh(key), self.names.fresh(key)
        axis = channel_axis(node, len(weight.dims)) if rounding.per_channel else None
        nodes = rounded_weight(self.graph, weight, axis, self.names, rounding.largest_weight)
        imitation.input[slot] = nodes[-1].output[0]
        if rounding.input:
            nodes += self._round(node.input[0], rounding.input, weight.data_type)
            imitation.input[0] = nodes[-1].output[0]
        nodes.append(imitation)
        if rounding.output:
            nodes += self._round(imitation.output[0], rounding.output, weight.data_type)
        self.switches[key] = self.names.fresh("switch")
        self.graph.input.append(helper.make_tensor_value_info(self.switches[key], TensorProto.BOOL, []))
        on, off = _branch(nodes), _branch([plain])
        return [helper.make_node("If", [self.switches[key]], [key], then_branch=on, else_branch=off)]

    def _round(self, name: str, levels: Levels, element_type: int) -> list[NodeProto]:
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


def layer_noises(
    model: ModelProto, layers: Mapping[str, Rounding], yardstick: Yardstick, count: int
) -> dict[str, float]:
    """Each layer's noise as a share of the signal, on up to `count` feeds. Layers are known by their output's name.

    In a model with more layers than runs, neighbours are measured together and share their noise.
    """
    with weights.using(yardstick.weights):
        board = _Switchboard(model, layers)
    trial = Trial(yardstick, board.model, sessions.NONE)
    keys, size = list(layers), math.ceil(len(layers) / _MOST_RUNS)
    groups = [keys[start : start + size] for start in range(0, len(keys), size)]
    count, noises = min(count, _MOST_RUNS // len(groups)), dict[str, float]()
    for group in progress(groups, "Ranking the layers"):
        switches: dict[str, Any] = {name: np.array(key in group) for key, name in board.switches.items()}
        noise = yardstick.clarity(trial.noises(0, count, switches)).noise
        noises.update(dict.fromkeys(group, noise / len(group)))
    return noises
