"""How much of a model's size each float weight accounts for."""

from __future__ import annotations

from collections import Counter

from onnx import GraphProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.graph.weights import LARGE_BYTES, byte_size


def weight_sizes(graph: GraphProto) -> Counter[str]:
    """In bytes by name, in all scopes. Vectors, such as biases, are left out: they stay float or grow in any case."""
    made = (node for node in walk.nodes(graph) if walk.is_op(node, "Constant") and node.attribute[0].name == "value")
    tensors = [
        *((each.name, each) for each in walk.initializers(graph)),
        *((n.output[0], n.attribute[0].t) for n in made),
    ]
    sizes = Counter[str]()
    for name, tensor in tensors:  # Sibling branches may each have a weight of one name.
        if tensor.data_type in FLOAT_TYPES and len(tensor.dims) > 1 and byte_size(tensor) >= LARGE_BYTES:
            sizes[name] += byte_size(tensor)
    return sizes
