"""Small edits that many rewrites share. Each changes its first argument."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from google.protobuf.message import Message
from onnx import GraphProto, NodeProto, helper

M = TypeVar("M", bound=Message)


def copy_of(message: M) -> M:
    copy = type(message)()
    copy.CopyFrom(message)
    return copy


def remove_where(field: Any, unwanted: Callable[[Any], bool]) -> None:
    """Delete by position: a repeated field's `remove` compares whole messages, weights included."""
    for index in reversed([index for index, item in enumerate(field) if unwanted(item)]):
        del field[index]


def set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    kept = list(nodes)
    graph.ClearField("node")
    graph.node.extend(kept)


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    remove_where(node.attribute, lambda attribute: attribute.name == name)
    node.attribute.append(helper.make_attribute(name, value))
