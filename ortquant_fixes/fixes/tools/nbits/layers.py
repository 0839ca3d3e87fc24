"""The nodes that have a stored weight, however they get to it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import remove_where
from ortquant_fixes.graph.types import FLOAT_TYPES

_WEIGHT_SLOTS = {"MatMul": 1, "Gemm": 1, "Gather": 0}


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor as some node sees it. `route` has the nodes on the way, from the Constant that holds it, if any."""

    name: str
    tensor: TensorProto
    home: GraphProto
    route: tuple[NodeProto, ...] = ()

    def followed_by(self, node: NodeProto) -> Stored:
        return Stored(self.name, self.tensor, self.home, (*self.route, node))

    def read(self) -> NDArray[Any]:
        values: NDArray[Any] = numpy_helper.to_array(self.tensor)
        for node in self.route:
            if node.op_type == "Transpose":
                values = values.transpose(walk.attribute(node, "perm"))
            elif node.op_type == "Cast":
                values = values.astype(helper.tensor_dtype_to_np_dtype(walk.attribute(node, "to")))
        return values


@dataclass(frozen=True, eq=False)
class Layer:
    node: NodeProto
    scope: GraphProto
    weight: Stored

    @property
    def is_hidden(self) -> bool:
        """Whether upstream overlooks the weight."""
        return bool(self.weight.route) or self.node.op_type == "Gemm"

    def point_at(self, name: str) -> None:
        self.node.input[_WEIGHT_SLOTS[self.node.op_type]] = name

    def is_finite(self) -> bool:
        tensor = self.weight.tensor
        return tensor.data_type not in FLOAT_TYPES or bool(np.isfinite(numpy_helper.to_array(tensor)).all())


def _only_rearranges(node: NodeProto) -> bool:
    is_float_cast = walk.is_op(node, "Cast") and walk.attribute(node, "to") in FLOAT_TYPES
    return is_float_cast or walk.is_op(node, "Identity", "Transpose")


def _weight_inputs(node: NodeProto) -> list[str]:
    return [node.input[_WEIGHT_SLOTS[node.op_type]]] if walk.is_op(node, *_WEIGHT_SLOTS) else []


def layers(
    graph: GraphProto,
    inputs_of: Callable[[NodeProto], Iterable[str]] = _weight_inputs,
    outer: ChainMap[str, Stored | None] | None = None,
) -> Iterator[Layer]:
    """Yield a layer for each stored tensor among the `inputs_of` a node, at any depth.

    Like upstream, this takes an initializer for a weight also when it is listed as an input.
    """
    own: dict[str, Stored | None] = dict.fromkeys(walk.defined_names(graph))
    own.update({tensor.name: Stored(tensor.name, tensor, graph) for tensor in graph.initializer})
    known = outer.new_child(own) if outer else ChainMap(own)
    for node in graph.node:
        if walk.is_op(node, "Constant") and node.attribute[0].name == "value":
            own[node.output[0]] = Stored(node.output[0], node.attribute[0].t, graph, (node,))
        elif _only_rearranges(node) and (source := known.get(node.input[0])):
            own[node.output[0]] = source.followed_by(node)
    for node in graph.node:
        yield from (Layer(node, graph, weight) for name in inputs_of(node) if (weight := known.get(name)))
        for subgraph in walk.subgraphs(node):
            yield from layers(subgraph, inputs_of, known)


def drop_unread(graph: GraphProto, names: Collection[str]) -> list[str]:
    """Remove those of these initializers that nothing reads any more. Return their names."""
    dropped = []
    for scope in walk.graphs(graph) if names else ():
        unread = set(names) - walk.read_names(scope)
        gone = unread.intersection(tensor.name for tensor in scope.initializer)
        listed = unread if scope is graph else gone  # A loop's body may have an input of that name.
        remove_where(scope.initializer, lambda tensor, gone=gone: tensor.name in gone)  # type: ignore[misc]
        remove_where(scope.input, lambda value, listed=listed: value.name in listed)  # type: ignore[misc]
        dropped += sorted(gone)
    return dropped
