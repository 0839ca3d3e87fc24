"""Store weights in int8 for nodes that compute in float: a scale per row of a table, and per channel of a layer.

onnxruntime's quantizers give a whole table one scale, and have no such form for a layer.
"""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.edit import remove_named, replace_nodes, set_nodes
from ortquant_fixes.graph.int8_weights import channel_axis, rounded_weight
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.qdq import HEAVY
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.graph.weights import from_array, scratch, to_array
from ortquant_fixes.storage import saving
from ortquant_fixes.storage.loading import load
from ortquant_fixes.storage.overwrites import refuse_overwrites

_LEAST_WIDTH, _LEAST_VALUES = 16, 4096  # Per scale, and in all. With fewer there is little to save.
_ROWS_AT_ONCE, _LARGEST = 4096, 127
_RECURRENT = ("LSTM", "GRU")
# For one reader of a weight, the axis that gets the scales. None if it must stay float for that reader.
_AxisOf = Callable[[NodeProto, int, int], int | None]


def _table_axis(node: NodeProto, slot: int, rank: int) -> int | None:
    return 0 if walk.is_op(node, "Gather") and (slot, rank, walk.attribute(node, "axis", 0)) == (0, 2, 0) else None


def _layer_axis(node: NodeProto, slot: int, rank: int) -> int | None:
    is_weight = slot == 1 or (slot == 2 and node.op_type in _RECURRENT)
    return channel_axis(node, rank) if is_weight and rank > 1 and node.op_type in (*HEAVY, *_RECURRENT) else None


def _storable(graph: GraphProto, axis_of: _AxisOf, exclude: Collection[str]) -> dict[str, tuple[TensorProto, int]]:
    """The float weights whose readers all agree on an axis, and that nothing can see or replace."""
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
    """Dynamic quantization turns a Gemm into a MatMul, and renames it, also if it is excluded."""
    return node.name in names or node.name.removesuffix("_MatMul") in names


def has_storable_weights(graph: GraphProto, exclude: Collection[str]) -> bool:
    return any(_storable(graph, axis_of, exclude) for axis_of in (_table_axis, _layer_axis))


def int8_readers(graph: GraphProto) -> list[NodeProto]:
    """The lookups and layers that read what this module has stored."""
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


def _rounded(table: TensorProto, names: Names) -> tuple[TensorProto, TensorProto] | None:
    """The integers and the scales. None for a table with values that are not finite."""
    values = to_array(table)
    largest = np.maximum(values.max(1, keepdims=True), -values.min(1, keepdims=True))
    if not np.isfinite(largest).all():
        return None
    scales = np.maximum(largest / _LARGEST, np.finfo(values.dtype).tiny).astype(values.dtype)
    integers = np.empty(values.shape, np.int8)
    for start in range(0, len(values), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        integers[rows] = np.rint(values[rows] / scales[rows]).clip(-_LARGEST, _LARGEST)
    return from_array(integers, names.fresh(f"{table.name}_int8")), from_array(
        scales, names.fresh(f"{table.name}_scales")
    )


def _lookup(node: NodeProto, integers: TensorProto, scales: TensorProto, names: Names) -> list[NodeProto]:
    rows, widened, row_scales = (names.fresh(f"{node.output[0]}_{role}") for role in ("int8", "steps", "scales"))
    return [
        helper.make_node("Gather", [integers.name, node.input[1]], [rows], node.name),
        helper.make_node("Cast", [rows], [widened], to=scales.data_type),
        helper.make_node("Gather", [scales.name, node.input[1]], [row_scales]),
        helper.make_node("Mul", [widened, row_scales], node.output),
    ]


def store_tables(graph: GraphProto, exclude: Collection[str]) -> int:
    """Only the rows that are looked up become floats again, so a session's memory shrinks too."""
    names, tables = Names.of_values(graph), _storable(graph, _table_axis, exclude)
    stored = {name: pair for name, (table, _) in tables.items() if (pair := _rounded(table, names))}
    replace_nodes(graph, lambda n: walk.operand(n, 0) in stored, lambda n: _lookup(n, *stored[n.input[0]], names))
    for scope in walk.graphs(graph):
        scope.initializer.extend([new for tensor in scope.initializer for new in stored.get(tensor.name, ())])
        for field in (scope.initializer, scope.value_info):
            remove_named(field, stored)
    return len(stored)


def store_layers(graph: GraphProto, exclude: Collection[str]) -> None:
    """A session makes these weights floats again when it loads, and is then as fast as on the float model."""
    names, layers = Names.of_values(graph), _storable(graph, _layer_axis, exclude)
    axes = {name: axis for name, (weight, axis) in layers.items() if np.isfinite(to_array(weight)).all()}
    for scope in reversed(list(walk.graphs(graph))):  # Inner ones first, as setting nodes copies their subgraphs.
        restoring = []
        for weight in [tensor for tensor in scope.initializer if tensor.name in axes]:
            restoring += rounded_weight(scope, weight, axes[weight.name], names)
            restoring[-1].output[0] = weight.name
        remove_named(scope.initializer, axes)
        set_nodes(scope, [*restoring, *scope.node])


@contextmanager
def editing(
    source: str | os.PathLike[str], output: str | os.PathLike[str], external_data: bool
) -> Iterator[GraphProto]:
    """The graph of `source`, which is written to `output` afterwards."""
    refuse_overwrites([Path(source)], output=Path(output))
    with scratch() as weights:
        model = weights.set_aside(load(source, weights))
        yield model.graph
        fit_ir_version(model)
        external = saving.External(attributes=True) if external_data else None
        saving.save(model, Path(output), weights, external, Path(source))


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
    with editing(source, output, external_data) as graph:
        return store_tables(graph, [exclude] if isinstance(exclude, str) else exclude)
