"""Find out what a quantized graph quantizes and how, and keep chosen nodes from being fused with Q/DQ pairs."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import constant_tensor
from ortquant_fixes.graph.edit import replace_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.weights import to_array

# The operators that do the bulk of a network's work.
HEAVY = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "Attention"})
INTEGER = {
    "ConvInteger",
    "MatMulInteger",
    "QLinearConv",
    "QLinearMatMul",
    "QGemm",
    "QAttention",
    "DynamicQuantizeLSTM",
    "DynamicQuantizeMatMul",
    "MatMulIntegerToFloat",
    "MatMulNBits",
}
EIGHT_BITS = (TensorProto.INT8, TensorProto.UINT8)


class Pairs:
    """The Q/DQ nodes of a graph and its subgraphs. Most methods take the name of a DequantizeLinear's output."""

    def __init__(self, graph: GraphProto) -> None:
        nodes = list(walk.nodes(graph))
        self.constants = {tensor.name: tensor for tensor in walk.initializers(graph)}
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
        """Return the float tensor that was quantized and dequantized to give this one, or else the stored integers."""
        if name not in self.dequantizers:
            return None
        integers = self.dequantizers[name].input[0]
        return str(self.quantizers[integers].input[0] if integers in self.quantizers else integers)

    def weight(self, name: str) -> TensorProto | None:
        """Return the stored weight that is dequantized to give this tensor. With `AddQDQPairToWeight` it is float."""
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
        """Return whether a QuantizeLinear follows this node, directly or after a Relu or Clip."""
        return node.output[0] in self.quantized or node.output[0] in self._clamped


class Encoding(NamedTuple):
    """How an activation is quantized. `holder` names the tensor with its integers."""

    holder: str
    scale: NDArray[Any]
    zero_point: NDArray[Any]


def constants(graph: GraphProto) -> dict[str, Any]:
    made = {node.output[0]: constant_tensor(node) for node in graph.node if walk.is_op(node, "Constant")}
    return made | {tensor.name: tensor for tensor in graph.initializer}


def activation_encodings(graph: GraphProto) -> dict[str, Encoding]:
    """Return the encoding of each quantized activation, by the name that it has in the float model."""
    known, encodings = constants(graph), {}
    outputs = {value.name for value in graph.output}
    leaving = {
        n.input[0]: n.output[0] for n in graph.node if n.op_type == "DequantizeLinear" and n.output[0] in outputs
    }
    for node in graph.node:
        # The QOperator format has no QuantizeLinear between its operators, only names.
        named = [(o.removesuffix("_quantized"), o) for o in node.output if o.endswith("_quantized")]
        found = [(name, holder, f"{name}_scale", f"{name}_zero_point") for name, holder in named]
        if node.op_type == "QuantizeLinear" and node.input[0] not in known:
            found.append(
                (leaving.get(node.output[0], node.input[0]), node.output[0], node.input[1], walk.operand(node, 2))
            )
        for name, holder, scale, zero_point in found:
            if scale in known and zero_point in known and not any(d > 1 for d in known[scale].dims):
                encodings[name] = Encoding(holder, to_array(known[scale]), numpy_helper.to_array(known[zero_point]))
    return encodings


def scales(graph: GraphProto) -> dict[str, NDArray[Any]]:
    known = constants(graph)
    names = [node.input[1] for node in graph.node if node.op_type in ("QuantizeLinear", "DequantizeLinear")]
    names += [
        name for node in graph.node if node.op_type.startswith("Q") for name in node.input if name.endswith("_scale")
    ]
    return {name: to_array(known[name]) for name in dict.fromkeys(names) if name in known}


def heavy_nodes(graph: GraphProto) -> tuple[list[NodeProto], list[NodeProto]]:
    """Return the compute-heavy nodes, such as Conv and MatMul, in two lists: the quantized ones and the float ones."""
    dequantizers, in_integers, in_float = Pairs(graph).dequantizers, [], []
    for node in walk.nodes(graph):
        if node.op_type in INTEGER or (node.op_type in HEAVY and all(name in dequantizers for name in node.input[:2])):
            in_integers.append(node)
        elif node.op_type in HEAVY:
            in_float.append(node)
    return in_integers, in_float


def keep_unfused(graph: GraphProto, slots: Mapping[str, int], barrier: str = "Max") -> None:
    """Keep the optimizer from fusing nodes with the producer of one input. `slots` maps a node's output to that input.

    A `barrier` node with one input goes before it. That changes no value, and unlike an Identity it is not removed.
    """
    if not slots:
        return
    names = Names.of_values(graph)

    def behind_a_barrier(node: NodeProto) -> list[NodeProto]:
        slot = slots[node.output[0]]
        source, node.input[slot] = node.input[slot], names.fresh(node.input[slot])
        return [helper.make_node(barrier, [source], [node.input[slot]]), node]

    replace_nodes(graph, lambda node: node.output[0] in slots, behind_a_barrier)


FLOAT_RESULTS = ("Gemm", "MatMul")  # Their integer kernels can give floats, which saves a rounding.


def read_before_rounding(graph: GraphProto) -> None:
    """Make the other readers of a layer's input, such as a residual Add, read it before it is quantized."""
    pairs, nodes = Pairs(graph), list(walk.nodes(graph))
    layers = [node for node in nodes if any(pairs.weight(name) is not None for name in node.input)]
    layer_inputs, layer_outputs = {node.input[0] for node in layers}, {node.output[0] for node in layers}
    fused_outputs = {node.output[0] for node in layers if node.op_type not in FLOAT_RESULTS}
    for node in nodes:
        for slot, name in enumerate(() if node.output[0] in layer_outputs else node.input):
            if name in layer_inputs and (source := pairs.source(name)) and source not in fused_outputs:
                node.input[slot] = source


def keep_weights_float(graph: GraphProto) -> None:
    """Keep a session from quantizing the weight of a float layer that lies between two quantized ones."""
    pairs = Pairs(graph)
    weighted = (node for node in walk.nodes(graph) if node.op_type in ("Conv", "ConvTranspose", "Gemm"))
    floats = (node for node in weighted if all(pairs.weight(name) is None for name in node.input))
    between = [node for node in floats if node.input[0] in pairs.dequantizers and pairs.is_rounded_next(node)]
    # QNN takes no Max with one input. A Clip without bounds would change only infinities, and these inputs have none.
    keep_unfused(graph, {node.output[0]: 0 for node in between}, barrier="Clip")
