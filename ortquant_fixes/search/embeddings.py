"""Store embedding tables in 8 bits, with a scale per row. onnxruntime's quantizers give a whole table one scale."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection
from pathlib import Path

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import remove_where, set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.graph.weights import from_array, scratch, to_array
from ortquant_fixes.storage import saving
from ortquant_fixes.storage.loading import load
from ortquant_fixes.storage.overwrites import refuse_overwrites

_LEAST_WIDTH, _LEAST_VALUES, _ROWS_AT_ONCE, _LARGEST = 16, 4096, 4096, 127


def _is_lookup(node: NodeProto) -> bool:
    return walk.is_op(node, "Gather") and walk.attribute(node, "axis", 0) == 0


def tables(graph: GraphProto, exclude: Collection[str] = ()) -> dict[str, TensorProto]:
    """The float matrices from which rows are looked up, and that nothing else reads or can replace."""
    scopes = list(walk.graphs(graph))
    uses = Counter(name for node in walk.nodes(graph) for name in node.input)
    uses.update(value.name for scope in scopes for value in (*scope.input, *scope.output))
    lookups = Counter(node.input[0] for node in walk.nodes(graph) if _is_lookup(node) and node.name not in exclude)
    definitions = Counter(name for scope in scopes for name in walk.defined_names(scope))
    return {
        tensor.name: tensor
        for scope in scopes
        for tensor in scope.initializer
        if tensor.data_type in FLOAT_TYPES
        and len(tensor.dims) == 2
        and tensor.dims[1] >= _LEAST_WIDTH
        and tensor.dims[0] * tensor.dims[1] >= _LEAST_VALUES
        and uses[tensor.name] == lookups[tensor.name] > 0
        and definitions[tensor.name] == 1
    }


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


def _quantize_tables(graph: GraphProto, exclude: Collection[str]) -> int:
    names = Names.of_values(graph)
    stored = {name: pair for name, table in tables(graph, exclude).items() if (pair := _rounded(table, names))}
    for scope in reversed(list(walk.graphs(graph))):  # Inner ones first, as setting nodes copies their subgraphs.
        nodes: list[NodeProto] = []
        for node in scope.node:
            is_changed = _is_lookup(node) and node.input[0] in stored
            nodes += _lookup(node, *stored[node.input[0]], names) if is_changed else [node]
        set_nodes(scope, nodes)
        scope.initializer.extend([new for tensor in scope.initializer for new in stored.get(tensor.name, ())])
        for field in (scope.initializer, scope.value_info):
            remove_where(field, lambda entry: entry.name in stored)
    return len(stored)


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
    refuse_overwrites([Path(source)], output=Path(output))
    with scratch() as weights:
        model = weights.set_aside(load(source, weights))
        count = _quantize_tables(model.graph, exclude)
        fit_ir_version(model)
        saving.save(
            model, Path(output), weights, saving.External(attributes=True) if external_data else None, Path(source)
        )
    return count
