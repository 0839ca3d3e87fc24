"""Small edits that many rewrites share. Each changes its first argument."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from itertools import groupby
from typing import Any, TypeVar

from google.protobuf.message import Message
from onnx import GraphProto, NodeProto, helper

from ortquant_fixes.graph import walk

M = TypeVar("M", bound=Message)
NodeTest = Callable[[NodeProto], bool]
Replacement = Callable[[NodeProto], list[NodeProto]]  # It may edit the node, and return it among others.


def copy_of(message: M) -> M:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def remove_where(field: Any, unwanted: Callable[[Any], bool]) -> None:
    """Delete by position: a repeated field's `remove` compares whole messages, weights included."""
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
    """Put other nodes in the place of each chosen one. Return whether any was chosen."""
    has_chosen = any(map(is_chosen, graph.node))
    if has_chosen:
        set_nodes(graph, (new for node in graph.node for new in (replacement(node) if is_chosen(node) else [node])))
    return has_chosen


def replace_nodes(graph: GraphProto, is_chosen: NodeTest, replacement: Replacement) -> None:
    """The same at any depth. Inner graphs go first, as setting a graph's nodes copies their subgraphs."""
    for scope in reversed(list(walk.graphs(graph))):
        replace_own_nodes(scope, is_chosen, replacement)


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    remove_where(node.attribute, lambda attribute: attribute.name == name)
    node.attribute.append(helper.make_attribute(name, value))
