"""Read-only views of a graph and its subgraphs.

Loops over all nodes read `node.input[:]`: protobuf slices a short field three times as fast as it iterates one.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    defs,
    helper,
)

DEFAULT_DOMAINS = ("", "ai.onnx")


class _CanHaveAttribute(dict[tuple[str, str], bool]):
    """A cache, by domain and operator type, of whether the operator's schema has an attribute of one kind.

    Few operators hold graphs or tensors, so the attributes of most nodes need not be read. Unknown operators may.
    """

    def __init__(self, kind: str) -> None:
        self.kind = kind

    def __missing__(self, key: tuple[str, str]) -> bool:
        domain, op_type = key
        attributes = defs.get_schema(op_type, domain).attributes if defs.has(op_type, domain) else None
        self[key] = attributes is None or any(self.kind in str(each.type) for each in attributes.values())
        return self[key]

    def among(self, candidates: Iterable[NodeProto]) -> list[NodeProto]:
        return [node for node in candidates if self[node.domain, node.op_type]]


_WITH_GRAPHS, _WITH_TENSORS = _CanHaveAttribute("GRAPH"), _CanHaveAttribute("TENSOR")


def subgraphs(node: NodeProto) -> list[GraphProto]:
    if not _WITH_GRAPHS[node.domain, node.op_type]:
        return []
    found = []
    for attribute in node.attribute[:]:
        if attribute.type == AttributeProto.GRAPH:
            found.append(attribute.g)
        elif attribute.type == AttributeProto.GRAPHS:
            found.extend(attribute.graphs)
    return found


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield the graph itself, and then each graph that is nested in it."""
    yield graph
    for node in _WITH_GRAPHS.among(graph.node):
        for subgraph in subgraphs(node):
            yield from graphs(subgraph)


def nodes(body: GraphProto | FunctionProto) -> Iterator[NodeProto]:
    """Yield every node at any depth, each before the nodes of its subgraphs."""
    for node in body.node:
        yield node
        if _WITH_GRAPHS[node.domain, node.op_type]:  # Saves a call for each ordinary node.
            for subgraph in subgraphs(node):
                yield from nodes(subgraph)


def initializers(graph: GraphProto) -> Iterator[TensorProto]:
    """Yield the initializers of the graph and of all its subgraphs."""
    return (tensor for scope in graphs(graph) for tensor in scope.initializer)


def branches(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield the If branches at any depth, except inside loops. Each of them runs at most once per sample."""
    for node in graph.node:
        if is_op(node, "If"):
            for branch in subgraphs(node):
                yield branch
                yield from branches(branch)


def tensors(model: ModelProto, nested_only: bool = False) -> Iterator[tuple[TensorProto, bool]]:
    """Yield every dense tensor, and whether it is an initializer, in the order in which onnx writes external data.

    `nested_only` leaves out the main graph's initializers.
    """
    for graph in islice(graphs(model.graph), 1 if nested_only else 0, None):
        for tensor in graph.initializer:
            yield tensor, True
    bodies: list[GraphProto | FunctionProto] = [model.graph, *model.functions]
    for body in bodies:
        for node in _WITH_TENSORS.among(nodes(body)):
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t, False
                for tensor in attribute.tensors:
                    yield tensor, False


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Yield every tensor. Unlike `tensors`, this includes sparse ones, and the defaults and subgraphs of functions."""
    yield from _tensors_in(model.graph)
    for function in model.functions:
        yield from _tensors_in(GraphProto(), function.node, function.attribute_proto)


def _tensors_in(
    graph: GraphProto, more_nodes: Iterable[NodeProto] = (), more_attributes: Iterable[AttributeProto] = ()
) -> Iterator[TensorProto]:
    yield from graph.initializer
    sparse = list(graph.sparse_initializer)
    for attribute in (*more_attributes, *(a for node in (*graph.node, *more_nodes) for a in node.attribute[:])):
        yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
        sparse += [attribute.sparse_tensor] if attribute.HasField("sparse_tensor") else attribute.sparse_tensors
        for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
            yield from _tensors_in(subgraph)
    yield from (part for each in sparse for part in (each.values, each.indices))


def given_names(graph: GraphProto) -> set[str]:
    """Return the names of the graph's inputs and initializers."""
    return {
        *(value.name for value in graph.input),
        *(tensor.name for tensor in graph.initializer),
        *(sparse.values.name for sparse in graph.sparse_initializer),
    }


def defined_names(graph: GraphProto) -> set[str]:
    return given_names(graph) | {name for node in graph.node for name in node.output[:] if name}


def graph_captures(graph: GraphProto) -> list[str]:
    """Return the names that a subgraph reads from outer graphs, in order of first use."""
    local = defined_names(graph)
    read = [*(name for node in graph.node for name in reads(node)), *(value.name for value in graph.output)]
    return list(dict.fromkeys(name for name in read if name not in local))


def captures(node: NodeProto) -> list[str]:
    """Return the names that a node's subgraphs read from outer graphs."""
    return [name for graph in subgraphs(node) for name in graph_captures(graph)]


def reads(node: NodeProto) -> list[str]:
    """Return all names that a node depends on: its inputs, and what its subgraphs read from outer graphs."""
    names: list[str] = node.input[:]
    if "" in names:
        names = list(filter(None, names))
    return names + captures(node) if _WITH_GRAPHS[node.domain, node.op_type] else names


def read_names(graph: GraphProto) -> set[str]:
    """Return the names that a node or a subgraph reads, and those of the graph's outputs."""
    return {name for node in graph.node for name in reads(node)} | {value.name for value in graph.output}


def observed_names(graph: GraphProto) -> set[str]:
    """Return the names that are used without being a node's input here: graph outputs, and what subgraphs read."""
    return {value.name for value in graph.output} | {
        name for node in _WITH_GRAPHS.among(graph.node) for name in captures(node)
    }


def value_infos(graph: GraphProto) -> dict[str, ValueInfoProto]:
    return {value.name: value for group in (graph.value_info, graph.output, graph.input) for value in group}


def element_types(graph: GraphProto) -> dict[str, int]:
    """Return the element type of each annotated tensor, at any depth."""
    values = (value for scope in graphs(graph) for value in value_infos(scope).values())
    return {value.name: value.type.tensor_type.elem_type for value in values if value.type.tensor_type.elem_type}


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(found) for found in node.attribute[:] if found.name == name), default)


def operand(node: NodeProto, index: int) -> str:
    """Return the name of an optional input, or an empty string if it is absent."""
    return str(node.input[index]) if index < len(node.input) else ""


def is_op(node: NodeProto, *op_types: str) -> bool:
    return node.op_type in op_types and node.domain in DEFAULT_DOMAINS


def default_opset(model: ModelProto) -> int | None:
    return next((entry.version for entry in model.opset_import if entry.domain in DEFAULT_DOMAINS), None)


def describe(node: NodeProto) -> str:
    """Return the words by which a message refers to a node."""
    if node.name:
        return f"{node.op_type} node {node.name!r}"
    return f"{node.op_type} node that gives {next(filter(None, node.output[:]), '')!r}"
