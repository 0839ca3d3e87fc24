"""Replace If nodes by the branch that they take, so that the tensors inside can be looked at."""

from __future__ import annotations

from collections.abc import Mapping

from onnx import GraphProto, NodeProto, helper

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import set_nodes


def inline_branches(graph: GraphProto, conditions: Mapping[str, bool]) -> None:
    """Inline the main graph's If nodes whose condition is in `conditions`.

    An If stays as it is when its branch defines a name that the main graph has already.
    """
    taken, nodes = walk.defined_names(graph), list[NodeProto]()
    for node in graph.node:
        if not walk.is_op(node, "If") or node.input[0] not in conditions:
            nodes.append(node)
            continue
        branch = walk.attribute(node, "then_branch" if conditions[node.input[0]] else "else_branch")
        own = walk.defined_names(branch)
        links = [(value.name, name) for value, name in zip(branch.output, node.output, strict=True)]
        if (own & taken) - {inner for inner, outer in links if inner == outer}:
            nodes.append(node)
            continue
        taken |= own
        graph.initializer.extend(branch.initializer)
        nodes += branch.node
        nodes += [helper.make_node("Identity", [inner], [outer]) for inner, outer in links if inner != outer]
    set_nodes(graph, nodes)
