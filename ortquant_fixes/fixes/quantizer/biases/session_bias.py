"""A float bias that a default session would lose is added by a node of its own.

The file keeps a bias in float with `QuantizeBias=False`, or if a Constant node gives it. From 1.21 on, the session's
optimizer rounds it to int32 all the same, at the input's scale times the weight's, and does not check that it fits.
Some releases then also multiply it by a Gemm's `alpha`. The optimizer leaves an Add alone.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.quantizer.biases.int32_biases import INT32_MAX
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import remove_where, set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime.release import release_is

_LAYERS = ("Conv", "ConvTranspose", "Gemm")
_MISAPPLIES_ALPHA = "<1.28"


class _Layers:
    """The layers of a quantized graph, with the Q/DQ nodes around them."""

    def __init__(self, graph: GraphProto) -> None:
        self.tensors = {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if walk.is_op(node, "Constant") and node.attribute[0].name == "value":
                self.tensors[node.output[0]] = node.attribute[0].t
        self.dequantizers = {node.output[0]: node for node in graph.node if node.op_type == "DequantizeLinear"}
        self.sources = {node.output[0]: node.input[0] for node in graph.node if node.op_type == "QuantizeLinear"}
        self.quantized = set(self.sources.values())
        for node in graph.node:
            if walk.is_op(node, "Relu", "Clip") and node.output[0] in self.quantized:
                self.quantized.add(node.input[0])

    def _scale(self, name: str) -> NDArray[Any] | None:
        scale = self.tensors.get(self.dequantizers[name].input[1]) if name in self.dequantizers else None
        return None if scale is None else weights.to_array(scale)

    def spatial_rank(self, node: NodeProto) -> int:
        """Of a convolution, or 0 if it is unknown. With `AddQDQPairToWeight` the stored weight is float."""
        stored = self.dequantizers[node.input[1]].input[0]
        weight = self.tensors.get(self.sources.get(stored, stored))
        return len(walk.attribute(node, "kernel_shape", ()) if weight is None else weight.dims[2:])

    def _has_eight_bits(self, node: NodeProto) -> bool:
        zero_points = (self.tensors.get(walk.operand(self.dequantizers[name], 2)) for name in node.input[:2])
        return all(each and each.data_type in (TensorProto.INT8, TensorProto.UINT8) for each in zero_points)

    def loses_its_bias(self, node: NodeProto) -> bool:
        if not walk.is_op(node, *_LAYERS) or walk.operand(node, 2) not in self.tensors:
            return False
        if node.output[0] not in self.quantized and release_is(">=1.22"):
            return False
        input_scale, weight_scale = self._scale(node.input[0]), self._scale(node.input[1])
        bias = weights.to_array(self.tensors[node.input[2]])
        if input_scale is None or weight_scale is None or bias.ndim != 1 or weight_scale.size not in (1, bias.size):
            return False
        if node.op_type != "Gemm" and not self.spatial_rank(node):
            return False
        if walk.attribute(node, "alpha", 1.0) != 1 and release_is(_MISAPPLIES_ALPHA) and self._has_eight_bits(node):
            return True
        with np.errstate(all="ignore"):  # As the session computes it, in the model's own float type.
            steps = bias / (input_scale.ravel() * weight_scale.ravel())
        return not (np.abs(steps.astype(np.float64)) <= INT32_MAX).all()


def _with_separate_bias(graph: GraphProto, node: NodeProto, layers: _Layers, names: Names) -> list[NodeProto]:
    """Take the bias out of the node, and return the node with the Add that follows it."""
    bias = weights.to_array(layers.tensors[node.input[2]])
    if node.op_type == "Gemm":
        bias = bias * bias.dtype.type(walk.attribute(node, "beta", 1.0))
    else:
        bias = bias.reshape(-1, *[1] * layers.spatial_rank(node))
    added = names.fresh(f"{node.input[2]}_added")
    graph.initializer.append(weights.from_array(bias, added))
    result = node.output[0]
    node.output[0] = names.fresh(f"{result}_without_bias")
    del node.input[2]
    return [node, helper.make_node("Add", [node.output[0], added], [result])]


def _separate_biases(plan: Plan) -> None:
    if plan.mode is not Mode.QDQ:
        return
    if plan.quantizer.quantize_bias and not any(node.op_type == "Constant" for node in plan.graph.node):
        return
    graph, layers = plan.graph, _Layers(plan.graph)
    biases = {node.output[0]: node.input[2] for node in graph.node if layers.loses_its_bias(node)}
    if not biases:
        return
    names, nodes = Names.of_values(graph), []
    for node in graph.node:
        nodes += _with_separate_bias(graph, node, layers, names) if node.output[0] in biases else [node]
    set_nodes(graph, nodes)
    unread = set(biases.values()) - walk.read_names(graph) - {value.name for value in graph.input}
    remove_where(graph.initializer, lambda tensor: tensor.name in unread)
    remove_where(graph.node, lambda node: node.output[0] in unread)


def _probe() -> bool:
    text = "g (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) { y = Conv(x, w, b) }"
    source = probing.model(text, w=np.full((1, 1, 1, 1), 1e-9, np.float32), b=np.array([3], np.float32))
    unsigned = probing.upstream().QuantType.QUInt8  # For signed weights upstream widens the scale itself.
    result = probing.static(
        source, activation_type=unsigned, weight_type=unsigned, extra_options={"QuantizeBias": False}
    )
    return probing.differs(source, result, optimize=True)


FIX = Fix(
    name="session-bias",
    kind=Kind.CORRECTNESS,
    fault="A default session rounds a float bias to int32 itself, and loses it if it overflows.",
    releases=">=1.21",
    probe=_probe,
    cure=(Step(FINISH, _separate_biases),),
)
