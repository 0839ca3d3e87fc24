"""Read the QuantizeLinear and DequantizeLinear nodes of a quantized graph, and keep nodes from fusing with them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.weights import to_array

# The operators that do the bulk of a network's work.
HEAVY = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "Attention"})
EIGHT_BITS = (TensorProto.INT8, TensorProto.UINT8)


class Pairs:
    """The Q/DQ nodes of a graph and its subgraphs. Most methods take the name of a DequantizeLinear's output."""

    def __init__(self, graph: GraphProto) -> None:
        nodes = list(walk.nodes(graph))
        self.constants = {tensor.name: tensor for scope in walk.graphs(graph) for tensor in scope.initializer}
        for node in nodes:
            if walk.is_op(node, "Constant") and node.attribute[0].name == "value":
                self.constants[node.output[0]] = node.attribute[0].t
        self.quantizers = {node.output[0]: node for node in nodes if node.op_type == "QuantizeLinear"}
        self.dequantizers = {node.output[0]: node for node in nodes if node.op_type == "DequantizeLinear"}
        self.quantized = {node.input[0] for node in self.quantizers.values()}
        # The optimizer merges a Relu or Clip into the QuantizeLinear after it.
        clamps = (node for node in nodes if node.op_type in ("Relu", "Clip") and node.output[0] in self.quantized)
        self._clamped = {node.input[0] for node in clamps}

    def source(self, name: str) -> str | None:
        """The float tensor that was rounded to give this one, or else the stored integers."""
        if name not in self.dequantizers:
            return None
        integers = self.dequantizers[name].input[0]
        return str(self.quantizers[integers].input[0] if integers in self.quantizers else integers)

    def weight(self, name: str) -> TensorProto | None:
        """With `AddQDQPairToWeight` the stored weight is float."""
        return self.constants.get(self.source(name) or "")

    def _operand(self, name: str, slot: int) -> TensorProto | None:
        return self.constants.get(walk.operand(self.dequantizers[name], slot)) if name in self.dequantizers else None

    def scale(self, name: str) -> NDArray[Any] | None:
        return None if (tensor := self._operand(name, 1)) is None else to_array(tensor)

    def zero_point(self, name: str) -> TensorProto | None:
        return self._operand(name, 2)

    def has_eight_bits(self, name: str) -> bool:
        return (zero_point := self.zero_point(name)) is not None and zero_point.data_type in EIGHT_BITS

    def is_rounded_next(self, node: NodeProto) -> bool:
        """Whether the optimizer finds a QuantizeLinear after this node."""
        return node.output[0] in self.quantized or node.output[0] in self._clamped


def keep_unfused(graph: GraphProto, slots: Mapping[str, int]) -> None:
    """Hide from the optimizer what gives one input of some nodes. `slots` has that input, by the node's first output.

    A Max with one input goes before it. That changes no value, and unlike an Identity it is not optimized away.
    """
    names = Names.of_values(graph) if slots else Names(())
    for scope in reversed(list(walk.graphs(graph))) if slots else ():
        nodes = []
        for node in scope.node:
            if (slot := slots.get(node.output[0])) is not None:
                nodes.append(helper.make_node("Max", [node.input[slot]], [names.fresh(node.input[slot])]))
                node.input[slot] = nodes[-1].output[0]
            nodes.append(node)
        if len(nodes) > len(scope.node):
            set_nodes(scope, nodes)
