"""Which nodes write and read each tensor, and which tensors are computed from which.

`producers` and `readers` go by name, and so serve one graph, or several whose names are unique. `Dataflow` also tells
apart the tensors of sibling branches that share a name.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import constant_tensor

Array = NDArray[Any]
# Before this version every initializer is listed as an input. From it on, one that is listed can be overridden.
OVERRIDABLE_IR_VERSION = 4


class Read(NamedTuple):
    position: int  # The node's place among the given nodes.
    node: NodeProto
    slot: int


def producers(nodes: Iterable[NodeProto]) -> dict[str, NodeProto]:
    return {name: node for node in nodes for name in node.output[:] if name}


def readers(nodes: Iterable[NodeProto]) -> dict[str, list[Read]]:
    found: dict[str, list[Read]] = {}
    for position, node in enumerate(nodes):
        for slot, name in enumerate(node.input[:]):
            found.setdefault(name, []).append(Read(position, node, slot))
    return found


@dataclass(eq=False, slots=True)
class Scope:
    """A graph with its nodes. `owner` is the node that holds it, or None for the main graph."""

    graph: GraphProto
    owner: Node | None
    nodes: list[Node] = field(default_factory=list)


class NodeInput(NamedTuple):
    node: Node
    slot: int


@dataclass(eq=False, slots=True)
class Value:
    name: str
    scope: Scope
    producer: Node | None = None
    tensor: TensorProto | None = None  # If it is a constant.
    annotation: TypeProto | None = None
    uses: list[NodeInput] = field(default_factory=list)
    is_output: bool = False


@dataclass(eq=False, slots=True)
class Node:
    proto: NodeProto
    scope: Scope
    outputs: list[Value] = field(default_factory=list)
    inputs: dict[int, Value] = field(default_factory=dict)  # By slot; optional inputs may be absent.
    branches: list[Scope] = field(default_factory=list)

    def is_op(self, *op_types: str) -> bool:
        return walk.is_op(self.proto, *op_types)

    def attribute(self, name: str, default: Any = None) -> Any:
        return walk.attribute(self.proto, name, default)


class Dataflow:
    """The producers and readers of each tensor of a model. It refers to the model's own nodes, and copies nothing.

    An initializer that is also an input can be overridden, so it is no constant. With `overridable=False` it is one, as
    it is for onnxruntime's quantizers.
    """

    def __init__(self, model: ModelProto, overridable: bool = True) -> None:
        self.model = model
        self._overridable = overridable and model.ir_version >= OVERRIDABLE_IR_VERSION
        self.scopes: list[Scope] = []
        self.main = self._add_scope(model.graph, None, ChainMap())

    def _add_scope(self, graph: GraphProto, owner: Node | None, outer: ChainMap[str, Value]) -> Scope:
        scope = Scope(graph, owner)
        self.scopes.append(scope)
        own = self._define_values(scope)
        values = outer.new_child(own)
        for name, info in walk.value_infos(graph).items():
            if name in own:
                own[name].annotation = info.type
        for node in scope.nodes:
            for slot, name in enumerate(node.proto.input[:]):
                if name:
                    node.inputs[slot] = value = own.get(name) or values[name]  # A ChainMap is slow.
                    value.uses.append(NodeInput(node, slot))
            node.branches = [self._add_scope(subgraph, node, values) for subgraph in walk.subgraphs(node.proto)]
        for output in graph.output:
            values[output.name].is_output = True
        return scope

    def _define_values(self, scope: Scope) -> dict[str, Value]:
        values = {name: Value(name, scope) for name in walk.given_names(scope.graph)}
        fed = {value.name for value in scope.graph.input} if self._overridable else set()
        for tensor in scope.graph.initializer:
            if tensor.name not in fed:
                values[tensor.name].tensor = tensor
        for proto in scope.graph.node:
            node = Node(proto, scope)
            node.outputs = [Value(name, scope, node) for name in proto.output[:]]
            if node.is_op("Constant"):
                first = proto.attribute[0]
                node.outputs[0].tensor = first.t if first.name == "value" else constant_tensor(proto)
            values.update((value.name, value) for value in node.outputs)
            scope.nodes.append(node)
        return values


# These give the values of their first input, in another place or type.
MOVERS = frozenset(
    {"Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Expand", "Tile"}
)
# These compute each element from a few others, in a way that keeps the size of an error.
ARITHMETIC = MOVERS | {"Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sum", "Min", "Max", "Clip", "Concat"}
ARITHMETIC |= {"Floor", "Ceil", "Round"}


class AllBut(frozenset[str]):
    """A container that holds every operator type except the given ones."""

    def __contains__(self, op_type: object) -> bool:
        return not super().__contains__(op_type)


def downstream(nodes: Sequence[NodeProto], names: Iterable[str], through: Container[str]) -> set[str]:
    """Return these tensors, and all that are computed from them by nodes whose type is in `through`."""
    found = set(names)
    for node in nodes if found else ():
        if node.op_type in through and not found.isdisjoint(walk.reads(node)):
            found.update(node.output)
    return found - {""}


def upstream(nodes: Sequence[NodeProto], names: Iterable[str], through: Container[str]) -> set[str]:
    """Return these tensors, and all that they are computed from by nodes whose type is in `through`."""
    found = set(names) - {""}
    for node in reversed(nodes) if found else ():
        if node.op_type in through and not found.isdisjoint(node.output):
            found.update(walk.reads(node))
    return found


def constants(nodes: Sequence[NodeProto], stored: Iterable[str], also: Container[str] = ()) -> set[str]:
    """Return the stored tensors, the results of nodes whose type is in `also`, and all that depends only on those."""
    found = set(stored)
    for node in nodes:
        if node.op_type in also or (found.issuperset(walk.reads(node)) and not node.op_type.startswith("Random")):
            found.update(node.output)
    return found
