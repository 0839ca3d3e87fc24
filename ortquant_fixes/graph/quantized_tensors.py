"""Read off a quantized model, ours or not, which tensors and nodes it quantizes."""

from __future__ import annotations

from typing import Any, NamedTuple

from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, numpy_helper

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import constant_tensor
from ortquant_fixes.graph.weights import to_array

HEAVY = {"Conv", "ConvTranspose", "Gemm", "MatMul", "LSTM", "Attention"}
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
_SCALED = ("QuantizeLinear", "DequantizeLinear")


class Encoding(NamedTuple):
    """How one tensor is held as integers."""

    holder: str
    scale: NDArray[Any]
    zero_point: NDArray[Any]


def constants(graph: GraphProto) -> dict[str, Any]:
    made = {node.output[0]: constant_tensor(node) for node in graph.node if walk.is_op(node, "Constant")}
    return made | {tensor.name: tensor for tensor in graph.initializer}


def activation_encodings(graph: GraphProto) -> dict[str, Encoding]:
    """By the name that each activation has in the float model."""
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
    names = [node.input[1] for node in graph.node if node.op_type in _SCALED]
    names += [
        name for node in graph.node if node.op_type.startswith("Q") for name in node.input if name.endswith("_scale")
    ]
    return {name: to_array(known[name]) for name in dict.fromkeys(names) if name in known}


def heavy_nodes(graph: GraphProto) -> tuple[list[NodeProto], list[NodeProto]]:
    """The nodes that do the bulk of the work: those that are quantized, and those that are float."""
    nodes = list(walk.nodes(graph))
    dequantized = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    heavy = [node for node in nodes if node.op_type in HEAVY or node.op_type in INTEGER]
    is_quantized = [node.op_type in INTEGER or dequantized.issuperset(node.input[:2]) for node in heavy]
    return (
        [node for node, flag in zip(heavy, is_quantized, strict=True) if flag],
        [node for node, flag in zip(heavy, is_quantized, strict=True) if not flag],
    )
