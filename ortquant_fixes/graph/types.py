"""Read a tensor's annotation, and tell which ranges of values can become a quantization scale."""

from __future__ import annotations

from typing import Any

import numpy as np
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
    """Return whether the type and the rank are known. For a sequence, a map or an optional, the type is enough."""
    return is_typed(kind) and (kind.tensor_type.HasField("shape") or not kind.HasField("tensor_type"))


# Masks use a type's lowest value, or a fraction of it. No real activation comes near these.
_FLOAT32_LIMIT, _FLOAT16_LIMIT = 1e30, 6e4


def is_scalable(low: Any, high: Any) -> bool:
    """Return whether a range can give a scale. It cannot with NaN, infinities or values near their type's limit."""
    low, high = np.asarray(low), np.asarray(high)
    limit = _FLOAT16_LIMIT if low.dtype == np.float16 else _FLOAT32_LIMIT
    return all(abs(value) < limit for value in (*low.ravel().tolist(), *high.ravel().tolist()))
