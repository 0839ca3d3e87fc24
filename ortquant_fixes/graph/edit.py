"""Small edits that many rewrites share. Each changes its first argument."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import groupby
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
    end = len(field)
    for is_unwanted, run in groupby(reversed([bool(unwanted(item)) for item in field])):
        start = end - len(list(run))
        if is_unwanted:
            del field[start:end]  # A run at a time, as each deletion moves all that follows.
        end = start


def set_nodes(graph: GraphProto, nodes: Iterable[NodeProto]) -> None:
    kept = list(nodes)
    graph.ClearField("node")
    graph.node.extend(kept)


def set_attribute(node: NodeProto, name: str, value: Any) -> None:
    remove_where(node.attribute, lambda attribute: attribute.name == name)
    node.attribute.append(helper.make_attribute(name, value))
