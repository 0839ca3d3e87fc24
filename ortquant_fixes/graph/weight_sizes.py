"""How much of a model's size each float weight accounts for."""

from __future__ import annotations

from onnx import GraphProto

from ortquant_fixes.graph.qdq import Pairs
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.graph.weights import LARGE_BYTES, byte_size


def weight_sizes(graph: GraphProto) -> dict[str, int]:
    """In bytes, in all scopes. Vectors, such as biases, are left out: they stay float or grow in any case."""
    tensors = Pairs(graph).constants
    found = {name: byte_size(t) for name, t in tensors.items() if t.data_type in FLOAT_TYPES and len(t.dims) > 1}
    return {name: size for name, size in found.items() if size >= LARGE_BYTES}
