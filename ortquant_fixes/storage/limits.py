"""The limits past which a model is refused, checked before anything is expanded."""

from __future__ import annotations

import math
from typing import NamedTuple

from onnx import FunctionProto, GraphProto, ModelProto, SparseTensorProto, helper

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.functions import FunctionKey, called_key, local_functions

MOST_SUBGRAPH_DEPTH = 30
MOST_CALL_DEPTH = 64
MOST_INLINED_NODES = 1_000_000
MOST_SPARSE_BYTES = 2**30


class _Size(NamedTuple):
    """What a graph or a function would amount to, with its functions inlined and its sparse tensors made dense."""

    nodes: int
    sparse_bytes: int
    depth: int  # Of nested subgraphs.


def _dense_bytes(sparse: SparseTensorProto) -> int:
    return math.prod(sparse.dims) * helper.tensor_dtype_to_np_dtype(sparse.values.data_type).itemsize


def require_within_limits(model: ModelProto) -> None:
    functions = local_functions(model)
    measured: dict[FunctionKey, _Size] = {}

    def measure(body: GraphProto | FunctionProto, calls: tuple[FunctionKey, ...], level: int) -> _Size:
        count = depth = 0
        sparse = sum(map(_dense_bytes, getattr(body, "sparse_initializer", ())))
        for node in body.node:
            count += 1
            sparse += sum(_dense_bytes(a.sparse_tensor) for a in node.attribute[:] if a.HasField("sparse_tensor"))
            for graph in walk.subgraphs(node):
                inner = measure(graph, calls, level + 1) if level <= MOST_SUBGRAPH_DEPTH else _Size(0, 0, 0)
                count, sparse, depth = count + inner.nodes, sparse + inner.sparse_bytes, max(depth, inner.depth + 1)
            if functions and (key := called_key(node)) in functions:
                if key in calls or len(calls) >= MOST_CALL_DEPTH:
                    raise OrtQuantError(
                        f"The function {node.op_type!r} calls itself, or is nested past the limit of "
                        f"{MOST_CALL_DEPTH} calls. Export the model without functions."
                    )
                if key not in measured:
                    measured[key] = measure(functions[key], (*calls, key), level)
                inner = measured[key]
                count, sparse, depth = count + inner.nodes, sparse + inner.sparse_bytes, max(depth, inner.depth)
        return _Size(count, sparse, depth)

    count, sparse, depth = measure(model.graph, (), 0)
    if depth > MOST_SUBGRAPH_DEPTH:
        raise OrtQuantError(f"Subgraphs are nested past the limit of {MOST_SUBGRAPH_DEPTH} levels. Flatten them.")
    if measured and count > MOST_INLINED_NODES:
        raise OrtQuantError(
            f"The model's functions expand to {count:,} nodes; the limit is {MOST_INLINED_NODES:,}. Use a Loop."
        )
    if sparse > MOST_SPARSE_BYTES:
        raise OrtQuantError(
            f"The model's sparse constants expand to {sparse:,} bytes; the limit is {MOST_SPARSE_BYTES:,}. "
            "Store them as dense external data."
        )
