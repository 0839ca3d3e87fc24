"""How large a model is, and how much of that each weight accounts for."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterator

from onnx import GraphProto, ModelProto, TensorProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.graph.weights import LARGE_BYTES, byte_size, is_external, outline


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
