"""Find the weight matrices of MatMul and Gemm nodes, with the lookups that read the same values as a table."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field

import numpy as np

from ortquant_fixes.graph.dataflow import Array, Dataflow, Node
from ortquant_fixes.graph.layers import Weight, weight_at
from ortquant_fixes.passes.layers import WEIGHT


@dataclass(eq=False)
class Matrix:
    """`weight` has a row per input channel, however it is stored. `data_type` is the one that its layers compute in."""

    number: int
    weight: Weight
    layers: list[Node] = field(default_factory=list)
    lookups: list[Node] = field(default_factory=list)  # Gather nodes that take its columns, as embeddings.


def _weight(node: Node) -> Weight | None:
    weight = weight_at(node, WEIGHT) if node.is_op("MatMul", "Gemm") else None
    if weight is None or len(weight.shape) != 2 or 0 in weight.shape:
        return None
    return weight._replace(axes=weight.axes[::-1]) if node.attribute("transB") else weight


def _table(node: Node) -> Weight | None:
    table = weight_at(node, 0) if node.is_op("Gather") and node.attribute("axis", 0) in (0, -2) else None
    return table if table and len(table.shape) == 2 else None


def _is_tied(table: Array, weight: Array) -> bool:
    """By value: exporters and onnxruntime's optimizer store the head as a transposed copy of the table."""
    return np.array_equal(table[0], weight[:, 0]) and np.array_equal(table.T, weight)


def find_matrices(flow: Dataflow) -> list[Matrix]:
    nodes = [node for scope in flow.scopes for node in scope.nodes]
    matrices: dict[Hashable, Matrix] = {}
    for node in nodes:
        if weight := _weight(node):
            key = weight.stored, weight.axes, weight.data_type
            matrices.setdefault(key, Matrix(len(matrices), weight)).layers.append(node)
    for node in nodes:
        if table := _table(node):
            alike = (matrix for matrix in matrices.values() if matrix.weight.shape == table.shape[::-1])
            if head := next((matrix for matrix in alike if _is_tied(table.read(), matrix.weight.read())), None):
                head.lookups.append(node)
    return list(matrices.values())
