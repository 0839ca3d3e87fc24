"""Read a tensor's annotation."""

from __future__ import annotations

from onnx import TensorProto, TypeProto

Dim = int | str | None
FLOAT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16)


def dims_of(kind: TypeProto) -> list[Dim] | None:
    if not kind.tensor_type.HasField("shape"):
        return None
    dims = kind.tensor_type.shape.dim[:]
    return [dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None for dim in dims]


def is_typed(kind: TypeProto) -> bool:
    return bool(kind.tensor_type.elem_type) or kind.WhichOneof("value") not in (None, "tensor_type")


def is_ranked(kind: TypeProto) -> bool:
    """Whether the type and the rank are known. Sequences, maps and optionals have no rank, so their type is enough."""
    return is_typed(kind) and (kind.tensor_type.HasField("shape") or not kind.HasField("tensor_type"))
