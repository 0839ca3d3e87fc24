"""Move the constants of If branches to the main graph."""

from __future__ import annotations

from collections.abc import Container

from onnx import GraphProto, helper

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import constant_tensor
from ortquant_fixes.graph.edit import remove_where
from ortquant_fixes.graph.names import Names, rename_by_scope


def _branches(graph: GraphProto) -> list[GraphProto]:
    return [branch for node in walk.nodes(graph) if walk.is_op(node, "If") for branch in walk.subgraphs(node)]


def _constants(branch: GraphProto) -> list[str]:
    made = [node.output[0] for node in branch.node if walk.is_op(node, "Constant")]
    return [*(tensor.name for tensor in branch.initializer), *made]


def has_branch_constants(graph: GraphProto) -> bool:
    return any(map(_constants, _branches(graph)))


def hoist_branch_constants(graph: GraphProto) -> None:
    names, branches = Names.of_values(graph), _branches(graph)

    def choose(scope: GraphProto, _outer: Container[str]) -> dict[str, str]:
        kept = {name: name for name in walk.defined_names(scope)}
        moving = _constants(scope) if any(scope is branch for branch in branches) else []
        return kept | {name: names.fresh(name) for name in moving}

    rename_by_scope(graph, choose)
    for branch in branches:
        moved = set(_constants(branch))
        graph.initializer.extend(branch.initializer)
        graph.initializer.extend(constant_tensor(node) for node in branch.node if walk.is_op(node, "Constant"))
        branch.ClearField("initializer")
        remove_where(branch.node, lambda node: walk.is_op(node, "Constant"))
        remove_where(branch.value_info, lambda value, moved=moved: value.name in moved)  # type: ignore[misc]
        for output in branch.output:
            if output.name in moved:  # A branch must give its outputs itself.
                source, output.name = output.name, names.fresh(output.name)
                branch.node.append(helper.make_node("Identity", [source], [output.name]))
