"""A layer's stored weight: which it is, where its output channels lie, its size, and how to drop it."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.dataflow import Array, Node, Value
from ortquant_fixes.graph.edit import remove_named, remove_where
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.graph.weights import LARGE_BYTES, byte_size, is_external, outline, to_array

VIEWS = ("Identity", "Transpose", "Cast")
_WEIGHT_SLOTS = {"Conv": 1, "ConvTranspose": 1, "Gemm": 1, "MatMul": 1, "Gather": 0}


class Weight(NamedTuple):
    """A stored tensor, as one input of a node sees it."""

    node: Node
    slot: int
    stored: Value
    tensor: TensorProto
    views: tuple[Node, ...]  # The Identity, Transpose and Cast nodes from the stored tensor to the node, in order.
    axes: tuple[int, ...]  # For each axis that the node sees, the stored tensor's axis.

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.dims[axis] for axis in self.axes)

    @property
    def last_cast(self) -> Node | None:
        """The Cast nearest to the node, if any. The optimizer adds one to compute a float16 layer in float32."""
        return next((view for view in reversed(self.views) if view.is_op("Cast")), None)

    @property
    def data_type(self) -> int:
        """The type in which the node gets the weight, which may differ from the stored one."""
        return int(cast.attribute("to") if (cast := self.last_cast) else self.tensor.data_type)

    def read(self) -> Array:
        """Return the values in their stored type, with the axes in the order in which the node sees them."""
        return to_array(self.tensor).transpose(self.axes)

    @property
    def channel_axis(self) -> int:
        """The axis of the stored tensor along which the node's output channels lie."""
        return self.axes[channel_axis(self.node.proto, len(self.axes), self.slot)]


def channel_axis(layer: NodeProto, rank: int, slot: int = 1) -> int:
    """Return the axis of a layer's weight that holds its output channels. For a Gather, it is the indexed axis."""
    if layer.op_type == "Gather":
        return int(walk.attribute(layer, "axis", 0)) % max(rank, 1)
    if layer.op_type == "MatMul":
        return rank - 1 if slot else max(rank - 2, 0)
    if layer.op_type == "Gemm" and not slot:
        return 1 if walk.attribute(layer, "transA", 0) else 0
    return 0 if layer.op_type in ("Conv", "QLinearConv", "ConvInteger") or walk.attribute(layer, "transB", 0) else 1


def fan_in(layer: NodeProto, shape: Sequence[int], slot: int = 1) -> int:
    """Return how many input values a Conv, Gemm or MatMul with a weight of this shape sums for each result."""
    if len(shape) < 2 or layer.op_type == "MatMul":
        return math.prod(shape) if len(shape) < 2 else shape[-2 if slot else -1]
    return math.prod(shape) // max(shape[channel_axis(layer, len(shape), slot)], 1)


def stored_at(node: Node, slot: int) -> Weight | None:
    """Return the initializer or Constant of any type behind one input of a node, or None if that input is computed."""
    value, views = node.inputs.get(slot), list[Node]()
    while value is not None and value.tensor is None:
        view = value.producer
        if view is None or not view.is_op(*VIEWS) or view.attribute("to", TensorProto.FLOAT) not in FLOAT_TYPES:
            return None
        views.insert(0, view)
        value = view.inputs.get(0)
    if value is None or value.tensor is None:
        return None
    axes = tuple(range(len(value.tensor.dims)))
    for view in views:
        if view.is_op("Transpose"):
            axes = tuple(axes[axis] for axis in view.attribute("perm", reversed(range(len(axes)))))
    return Weight(node, slot, value, value.tensor, tuple(views), axes)


def weight_at(node: Node, slot: int) -> Weight | None:
    """Return the float initializer or Constant behind one input of a node, or None if it has none."""
    found = stored_at(node, slot)
    return found if found and found.tensor.data_type in FLOAT_TYPES else None


def weight_of(node: Node) -> Weight | None:
    """Return the weight of a Conv, ConvTranspose, Gemm, MatMul or Gather. A product may have it on either side."""
    if not node.is_op(*_WEIGHT_SLOTS):
        return None
    found = weight_at(node, _WEIGHT_SLOTS[node.proto.op_type])
    return found or (weight_at(node, 0) if node.is_op("MatMul", "Gemm") else None)


def drop_unread(graph: GraphProto, names: Iterable[str]) -> None:
    """Remove those of the named constants that nothing reads, with the nodes and tensors that served only them."""
    candidates = set(names)
    for scope in reversed(list(walk.graphs(graph))):  # Inner graphs first, as they read from the outer ones.
        if not (pending := list(candidates & walk.defined_names(scope))):
            continue
        reads = Counter(name for node in scope.node for name in set(walk.reads(node)))
        reads.update(value.name for value in scope.output)
        makers = {node.output[0]: node for node in scope.node if walk.is_op(node, "Constant", *VIEWS)}
        removable, gone = {*makers, *(tensor.name for tensor in scope.initializer)}, set[str]()
        while pending:
            if (name := pending.pop()) in removable and name not in gone and not reads[name]:
                gone.add(name)
                sources = makers[name].input[:] if name in makers else []
                reads.subtract(sources)
                candidates.update(sources)
                pending += sources
        remove_where(scope.node, lambda node: not gone.isdisjoint(node.output))  # noqa: B023
        for field in (scope.initializer, scope.input, scope.value_info):
            remove_named(field, gone)


def stored_tensors(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    """Yield the initializers and the values of Constant nodes in all scopes, with the names that nodes read."""
    yield from ((tensor.name, tensor) for tensor in walk.initializers(graph))
    for node in walk.nodes(graph):
        if walk.is_op(node, "Constant") and node.attribute[0].name == "value":
            yield node.output[0], node.attribute[0].t


def stored_sizes(graph: GraphProto) -> Counter[str]:
    """Return the bytes of each stored tensor."""
    sizes = Counter[str]()
    for name, tensor in stored_tensors(graph):  # Sibling branches may each have a tensor of one name.
        sizes[name] += byte_size(tensor)
    return sizes


def weight_sizes(graph: GraphProto, types: Container[int] = FLOAT_TYPES) -> Counter[str]:
    """Return the bytes of each float weight. Vectors, such as biases, are left out: they stay float or grow anyway."""
    sizes = Counter[str]()
    for name, tensor in stored_tensors(graph):
        if tensor.data_type in types and len(tensor.dims) > 1 and byte_size(tensor) >= LARGE_BYTES:
            sizes[name] += byte_size(tensor)
    return sizes


def file_size(model: ModelProto) -> int:
    """Return the bytes that a model takes when it is saved, with its external data, without reading that data."""
    light = outline(model, "data")
    return int(light.ByteSize()) + sum(byte_size(tensor) for tensor, _ in walk.tensors(light) if is_external(tensor))
