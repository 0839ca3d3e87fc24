"""Why each weighted layer of the result is still float."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from onnx import GraphProto, NodeProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.qdq import heavy_nodes
from ortquant_fixes.search.recipes import Precision, Recipe


def float_reasons(graph: GraphProto, recipe: Recipe, notes: Sequence[str]) -> dict[str, int]:
    """How many nodes of the quantized `graph` are float, by reason."""
    constants = {tensor.name for scope in walk.graphs(graph) for tensor in scope.initializer}
    constants -= {name for node in walk.nodes(graph) for name in node.output}  # Another branch may compute that name.
    top_level = {node.output[0] for node in graph.node}
    kept, op_types = (
        set(recipe.at(Precision.FLOAT)),
        ("MatMul", "LSTM", "Attention") if recipe.block_bits else recipe.op_types,
    )

    def reason(node: NodeProto) -> str:
        names = {node.name, node.name.removesuffix("_MatMul")}  # Dynamic quantization turns a Gemm into a MatMul.
        if names & kept:
            return "kept float to meet the target"
        if names.intersection(recipe.exclude):
            return "excluded by name"
        if op_types and node.op_type not in op_types:
            return f"the recipe leaves out {node.op_type}"
        if not recipe.is_static and node.input[1] not in constants:
            return "no constant weight"
        if any(repr(name) in note for note in notes for name in (*names, *node.input, *node.output) if name):
            return "cannot be quantized soundly; see the notes"
        return "onnxruntime's quantizer skips it" if node.output[0] in top_level else "inside a subgraph"

    return dict(Counter(map(reason, heavy_nodes(graph)[1])))
