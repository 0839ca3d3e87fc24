"""Why each weighted layer of the result is still float."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from onnx import GraphProto, NodeProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.qdq import heavy_nodes
from ortquant_fixes.search.int8_storage import int8_readers, is_among
from ortquant_fixes.search.recipes import DENSE, Precision, Recipe


def float_layers(graph: GraphProto) -> list[NodeProto]:
    """Those that are not quantized, not even in their stored weights."""
    in_int8 = {node.output[0] for node in int8_readers(graph)}
    return [node for node in heavy_nodes(graph)[1] if node.output[0] not in in_int8]


def float_reasons(graph: GraphProto, recipe: Recipe, notes: Sequence[str]) -> dict[str, int]:
    """How many nodes of the quantized `graph` are float, by reason."""
    constants = {tensor.name for scope in walk.graphs(graph) for tensor in scope.initializer}
    constants -= {name for node in walk.nodes(graph) for name in node.output}  # Another branch may compute that name.
    top_level = {node.output[0] for node in graph.node}
    kept, op_types = {*recipe.at(Precision.FLOAT), *recipe.at(Precision.WEIGHTS_8)}, recipe.op_types

    def reason(node: NodeProto) -> str:
        if is_among(node, kept):
            return "kept float to meet the target"
        if is_among(node, recipe.exclude):
            return "excluded by name"
        if op_types and node.op_type not in op_types:
            return f"the recipe leaves out {node.op_type}"
        if (recipe.layers_only or not recipe.is_static) and node.input[1] not in constants:
            return "no constant weight"
        names = node.name, node.name.removesuffix("_MatMul")
        if any(repr(name) in note for note in notes for name in (*names, *node.input, *node.output) if name):
            return "cannot be quantized soundly; see the notes"
        if recipe.weights_only or recipe.bits or (recipe.layers_only and node.op_type not in DENSE):
            return "its weight is too small to gain, or has other uses"
        return "onnxruntime's quantizer skips it" if node.output[0] in top_level else "inside a subgraph"

    return dict(Counter(map(reason, float_layers(graph))))
