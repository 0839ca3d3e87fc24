"""Small edits that many rewrites share. Each changes its first argument."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from itertools import groupby
from typing import Any, TypeVar

from google.protobuf.message import Message
from onnx import GraphProto, NodeProto, helper

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.names import Names

M = TypeVar("M", bound=Message)
NodeTest = Callable[[NodeProto], bool]
Replacement = Callable[[NodeProto], list[NodeProto]]  # It may edit the node, and return it among others.


def copy_of(message: M) -> M:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def remove_where(field: Any, unwanted: Callable[[Any], bool]) -> None:
    """Delete the unwanted items of a repeated field. Its own `remove` compares whole messages, weights included."""
    end = len(field)
    for is_unwanted, run in groupby(reversed([bool(unwanted(item)) for item in field])):
        start = end - len(list(run))
        if is_unwanted:
            del field[start:end]  # A run at a time, as each deletion moves all that follows.
        end = start


def remove_named(field: Any, names: Container[str]) -> None:
    remove_where(field, lambda item: item.name in names)


def set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    kept = list(nodes)
    graph.ClearField("node")
    graph.node.extend(kept)


def replace_own_nodes(graph: GraphProto, is_chosen: NodeTest, replacement: Replacement) -> bool:
    """Replace each chosen node of this graph, but not of its subgraphs. Return whether any was chosen."""
    has_chosen = any(map(is_chosen, graph.node))
    if has_chosen:
        set_nodes(graph, (new for node in graph.node for new in (replacement(node) if is_chosen(node) else [node])))
    return has_chosen


def replace_nodes(graph: GraphProto, is_chosen: NodeTest, replacement: Replacement) -> None:
    """Replace each chosen node at any depth. Inner graphs go first, as setting a graph's nodes copies them."""
    for scope in reversed(list(walk.graphs(graph))):
        replace_own_nodes(scope, is_chosen, replacement)


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    remove_where(node.attribute, lambda attribute: attribute.name == name)
    node.attribute.append(helper.make_attribute(name, value))


def remove_repeats(field: Any, key: Callable[[Any], Hashable | None]) -> list[Any]:
    """Keep the first item with each key, and all those whose key is None. Return the keys of the removed ones."""
    seen, repeated = set(), []

    def is_repeat(item: Any) -> bool:
        found = key(item)
        if found is not None and found in seen:
            repeated.append(found)
            return True
        seen.add(found)
        return False

    remove_where(field, is_repeat)
    return repeated


def as_max_and_min(node: NodeProto, bounds: Sequence[str], names: Names) -> list[NodeProto]:
    """Return Max and Min nodes that clamp like `node`. `bounds` names the two bounds; either may be empty."""
    nodes, source = [], node.input[0]
    for op_type, bound in zip(("Max", "Min"), bounds, strict=False):
        if bound:
            nodes.append(helper.make_node(op_type, [source, bound], [names.fresh(f"{node.output[0]}_{op_type}")]))
            source = nodes[-1].output[0]
    nodes = nodes or [helper.make_node("Identity", [source], [""])]
    nodes[-1].name, nodes[-1].output[0] = node.name, node.output[0]
    return nodes
