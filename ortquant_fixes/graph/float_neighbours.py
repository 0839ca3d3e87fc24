"""Undo the two ways in which a QDQ layer costs the float nodes around it their precision."""

from __future__ import annotations

from onnx import GraphProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.qdq import Pairs, keep_unfused

FLOAT_RESULTS = ("Gemm", "MatMul")  # Their integer kernels can give floats, which saves a rounding.


def read_before_rounding(graph: GraphProto) -> None:
    """Upstream gives the rounded input of a layer to all of its other readers too, such as a residual Add."""
    pairs, nodes = Pairs(graph), list(walk.nodes(graph))
    layers = [node for node in nodes if any(pairs.weight(name) is not None for name in node.input)]
    layer_inputs, layer_outputs = {node.input[0] for node in layers}, {node.output[0] for node in layers}
    fused_outputs = {node.output[0] for node in layers if node.op_type not in FLOAT_RESULTS}
    for node in nodes:
        for slot, name in enumerate(() if node.output[0] in layer_outputs else node.input):
            if name in layer_inputs and (source := pairs.source(name)) and source not in fused_outputs:
                node.input[slot] = source


def keep_weights_float(graph: GraphProto) -> None:
    """Between two quantized layers, a session would quantize a float layer's weight itself, with one scale."""
    pairs = Pairs(graph)
    weighted = (node for node in walk.nodes(graph) if node.op_type in ("Conv", "ConvTranspose", "Gemm"))
    floats = (node for node in weighted if all(pairs.weight(name) is None for name in node.input))
    between = [node for node in floats if node.input[0] in pairs.dequantizers and pairs.is_rounded_next(node)]
    keep_unfused(graph, {node.output[0]: 0 for node in between})
