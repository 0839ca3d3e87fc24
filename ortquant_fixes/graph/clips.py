"""Write a Clip as Max and Min, which compute the same and which onnxruntime's optimizer leaves alone."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import NodeProto, helper

from ortquant_fixes.graph.names import Names


def as_max_and_min(node: NodeProto, bounds: Sequence[str], names: Names) -> list[NodeProto]:
    """The nodes that take the place of `node`. `bounds` name the lower and the upper one; either may be absent."""
    nodes, source = [], node.input[0]
    for op_type, bound in zip(("Max", "Min"), bounds, strict=False):
        if bound:
            nodes.append(helper.make_node(op_type, [source, bound], [names.fresh(f"{node.output[0]}_{op_type}")]))
            source = nodes[-1].output[0]
    nodes = nodes or [helper.make_node("Identity", [source], [""])]
    nodes[-1].name, nodes[-1].output[0] = node.name, node.output[0]
    return nodes
