"""Choose the tables and layers of a model file that are worth storing in int8, and store them.

A table gets a scale per row, and a layer one per channel. onnxruntime's quantizers give a whole table one scale, and
have no weight-only form for a layer.
"""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.layers import channel_axis, weight_at
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.qdq import HEAVY
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.passes.model_and_samples import opened
from ortquant_fixes.passes.weight_only import store_weights

_LEAST_WIDTH, _LEAST_VALUES = 16, 4096  # Per scale, and in all. With fewer there is little to save.
_File = str | os.PathLike[str]
_RECURRENT = ("LSTM", "GRU")
# For one reader of a weight, the axis that gets the scales. None if it must stay float for that reader.
_AxisOf = Callable[[NodeProto, int, int], int | None]


def _table_axis(node: NodeProto, slot: int, rank: int) -> int | None:
    return 0 if walk.is_op(node, "Gather") and (slot, rank, walk.attribute(node, "axis", 0)) == (0, 2, 0) else None


def _layer_axis(node: NodeProto, slot: int, rank: int) -> int | None:
    is_weight = slot == 1 or (slot == 2 and node.op_type in _RECURRENT)
    return channel_axis(node, rank) if is_weight and rank > 1 and node.op_type in (*HEAVY, *_RECURRENT) else None


def _storable(graph: GraphProto, axis_of: _AxisOf, exclude: Collection[str]) -> dict[str, tuple[TensorProto, int]]:
    """Return the float weights whose readers all agree on a channel axis, and that are no graph input or output."""
    scopes, readers = list(walk.graphs(graph)), dataflow.readers(walk.nodes(graph))
    shown = {value.name for scope in scopes for value in (*scope.input, *scope.output)}
    definitions, found = Counter(name for scope in scopes for name in walk.defined_names(scope)), {}
    for tensor in walk.initializers(graph):
        name, size = tensor.name, math.prod(tensor.dims)
        if tensor.data_type in FLOAT_TYPES and size >= _LEAST_VALUES and name not in shown and definitions[name] == 1:
            reads = readers.get(name, ())
            axes = {None if is_among(n, exclude) else axis_of(n, slot, len(tensor.dims)) for _, n, slot in reads}
            if len(axes) == 1 and (axis := axes.pop()) is not None and size >= _LEAST_WIDTH * tensor.dims[axis]:
                found[name] = tensor, axis
    return found


def is_among(node: NodeProto, names: Collection[str]) -> bool:
    """Return whether a node has one of the names, also after dynamic quantization has renamed a Gemm."""
    return node.name in names or node.name.removesuffix("_MatMul") in names


def has_storable_weights(graph: GraphProto, exclude: Collection[str]) -> bool:
    return any(_storable(graph, axis_of, exclude) for axis_of in (_table_axis, _layer_axis))


def int8_readers(graph: GraphProto) -> list[NodeProto]:
    """Return the Gather nodes and layers that read a weight-only int8 tensor."""
    stored, nodes = (
        {t.name for t in walk.initializers(graph) if t.data_type == TensorProto.INT8},
        list(walk.nodes(graph)),
    )
    restored = set(stored)
    for node in nodes:
        if node.op_type in ("Cast", "Mul") and node.input[0] in restored:
            restored.add(node.output[0])
    restored -= stored
    lookups = [node for node in nodes if node.op_type == "Gather" and node.input[0] in stored]
    return lookups + [n for n in nodes if n.op_type in (*HEAVY, *_RECURRENT) and n.input[1] in restored]


def _store(model: ModelProto, axis_of: _AxisOf, exclude: Collection[str]) -> int:
    axes = {name: axis for name, (_, axis) in _storable(model.graph, axis_of, exclude).items()}
    flow = dataflow.Dataflow(model)
    nodes = (node for scope in flow.scopes for node in scope.nodes)
    found = (weight_at(node, slot) for node in nodes for slot, value in node.inputs.items() if value.name in axes)
    return store_weights(flow, [(weight, axes[weight.stored.name]) for weight in found if weight]).count


@contextmanager
def editing(source: _File, output: _File, external_data: bool) -> Iterator[ModelProto]:
    """Yield the model in `source`, and write it to `output` once the block has edited it."""
    with opened(source, output, None, needs_samples=False) as files:
        yield files.model
        fit_ir_version(files.model)
        files.save(files.model, external_data, attributes=True)


def quantize_embeddings(
    source: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    exclude: Collection[str] = (),
    external_data: bool = False,
) -> int:
    """Write the model, float or quantized, with its embedding tables in int8. Return how many there were.

    A table stays as it is if one of its Gather nodes is named in `exclude`.
    """
    with editing(source, output, external_data) as model:
        return _store(model, _table_axis, [exclude] if isinstance(exclude, str) else exclude)


def store_tables_and_layers(source: _File, output: _File, exclude: Collection[str], external_data: bool) -> None:
    with editing(source, output, external_data) as model:
        _store(model, _table_axis, exclude)
        _store(model, _layer_axis, exclude)
