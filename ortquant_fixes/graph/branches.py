"""Rewrite If nodes: move their constants to the main graph, or replace them by the branch that they take."""

from __future__ import annotations

from collections.abc import Container, Mapping

from onnx import GraphProto, NodeProto, TensorProto, helper

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import constant_names
from ortquant_fixes.graph.edit import copy_of, remove_named, remove_where, set_nodes
from ortquant_fixes.graph.names import Names, rename_by_scope
from ortquant_fixes.graph.order import sort_nodes
from ortquant_fixes.graph.weights import byte_size

_MOST_INLINE_BYTES = 127  # A session moves the data of larger tensors out of the graph.


def _branch_constants(scope: GraphProto, outer: set[str]) -> list[tuple[GraphProto, set[str]]]:
    """Each If branch that defines constants, with their names. `outer` are those that the main graph has or gets."""
    found = []
    for node in scope.node:
        for subgraph in walk.subgraphs(node):
            own = constant_names(subgraph, outer) - outer if walk.is_op(node, "If") else set()
            if own:
                found.append((subgraph, own))
            found += _branch_constants(subgraph, outer | own)
    return found


def has_branch_constants(graph: GraphProto) -> bool:
    return any(map(walk.subgraphs, graph.node)) and bool(_branch_constants(graph, constant_names(graph)))


def hoist_branch_constants(graph: GraphProto) -> None:
    names, branches = Names.of_values(graph), _branch_constants(graph, constant_names(graph))
    moving = {id(branch): {name: names.fresh(name) for name in sorted(own - {""})} for branch, own in branches}

    def choose(scope: GraphProto, _around: Container[str]) -> dict[str, str]:
        return {name: name for name in walk.defined_names(scope)} | moving.get(id(scope), {})

    rename_by_scope(graph, choose)
    node_names = Names.of_nodes(graph)
    for branch, _ in reversed(branches):
        moved = set(moving[id(branch)].values())
        graph.initializer.extend(branch.initializer)
        branch.ClearField("initializer")
        for node in (copy_of(node) for node in branch.node if not moved.isdisjoint(node.output)):
            node.name = node_names.fresh(node.name or node.op_type)
            graph.node.append(node)
        remove_where(branch.node, lambda node, moved=moved: not moved.isdisjoint(node.output))  # type: ignore[misc]
        remove_named(branch.value_info, moved)
        for output in branch.output:
            if output.name in moved:
                # A branch must compute its outputs itself. The optimizer would fold an Identity into a constant of the
                # branch again, but it never folds a sequence. So the value goes into one and out again.
                source = output.name
                packed, first, output.name = names.fresh(source), names.fresh(source), names.fresh(source)
                graph.initializer.append(helper.make_tensor(first, TensorProto.INT64, [], [0]))
                branch.node.append(helper.make_node("SequenceConstruct", [source], [packed]))
                branch.node.append(helper.make_node("SequenceAt", [packed, first], [output.name]))
    sort_nodes(graph)


def hoist_large_initializers(graph: GraphProto) -> bool:
    """Move the branches' initializers that a session keeps outside the graph to the main one. Return whether any."""
    branches, names = list(walk.branches(graph)), Names.of_values(graph)
    moving = {}
    for branch in branches:
        large = {tensor.name for tensor in branch.initializer if byte_size(tensor) > _MOST_INLINE_BYTES}
        moving[id(branch)] = {name: names.fresh(name) for name in sorted(large - {v.name for v in branch.output})}
    if not any(moving.values()):
        return False
    rename_by_scope(graph, lambda scope, _: {n: n for n in walk.defined_names(scope)} | moving.get(id(scope), {}))
    for branch in branches:
        moved = set(moving[id(branch)].values())
        graph.initializer.extend(tensor for tensor in branch.initializer if tensor.name in moved)
        remove_named(branch.initializer, moved)
        remove_named(branch.value_info, moved)
    return True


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
