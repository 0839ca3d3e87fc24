"""Find the weight matrices of MatMul and Gemm nodes, and replace those nodes with MatMulNBits.

A Gather that reads the same values as an embedding table is rewritten to read the same blocks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from ortquant_fixes.graph.dataflow import Array, Dataflow, Node
from ortquant_fixes.graph.edit import set_nodes
from ortquant_fixes.graph.layers import Weight, drop_unread, weight_at
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.weights import from_array
from ortquant_fixes.passes.blocks.formats import Blocks, Format
from ortquant_fixes.passes.blocks.kernel_faults import avoid_kernel_faults
from ortquant_fixes.passes.layer_groups import BIAS, WEIGHT


@dataclass(eq=False)
class Matrix:
    """A weight with the nodes that read it. `weight` has a row per input channel, however it is stored."""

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
    """Return whether the weight is the transposed table. Values are compared, as exporters often store a copy."""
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


_DOMAIN = "com.microsoft"


class Rewriter:
    """Collects edits to the model of `flow`. The model is valid again only after `finish`."""

    def __init__(self, flow: Dataflow, accuracy_level: int) -> None:
        self._flow, self._accuracy_level = flow, accuracy_level
        self._names = Names.of_values(flow.model.graph)
        self._replacements: dict[Node, list[NodeProto]] = defaultdict(list)
        self._released: set[str] = set()
        self._constants: dict[tuple[str, bytes], str] = {}

    def replace(
        self, matrix: Matrix, layers: Sequence[Node], lookups: Sequence[Node], form: Format, blocks: Blocks
    ) -> None:
        """Store the blocks of one matrix, and make these layers and embedding lookups read them."""
        name = f"{matrix.weight.stored.name}_{form.bits}bit"
        stored = [self._store(blocks.levels, f"{name}_levels"), self._store(blocks.scales, f"{name}_scales")]
        zero_points = [] if blocks.zero_points is None else [self._store(blocks.zero_points, f"{name}_zero_points")]
        for node in layers:
            self._multiply(node, matrix, form, stored + zero_points)
        for node in lookups:
            self._look_up(node, matrix, form, stored)

    def finish(self) -> None:
        model = self._flow.model
        for scope in reversed(self._flow.scopes):  # Inner graphs first: rebuilding a graph copies its nodes.
            set_nodes(scope.graph, (new for node in scope.nodes for new in self._replacements.get(node, [node.proto])))
        drop_unread(model.graph, self._released)
        if self._replacements and all(entry.domain != _DOMAIN for entry in model.opset_import):
            model.opset_import.append(helper.make_opsetid(_DOMAIN, 1))
        avoid_kernel_faults(model.graph, on_any_release=True)
        fit_ir_version(model)

    def _multiply(self, node: Node, matrix: Matrix, form: Format, stored: list[str]) -> None:
        (rows, columns), dtype = matrix.weight.shape, helper.tensor_dtype_to_np_dtype(matrix.weight.data_type)
        source = node.proto.input[0]
        if node.attribute("transA"):
            source = self._add(node, "Transpose", source)
        if form.in_halves:
            twice = self._add(node, "Gather", source, np.arange(rows, dtype=np.int64).repeat(2), axis=-1)
            source = self._add(node, "Mul", twice, np.tile(np.array([1 / 16, 1], dtype), rows))
        attributes = {**form.attributes(rows, columns), "accuracy_level": self._accuracy_level}
        result = self._add(node, "MatMulNBits", source, *stored, domain=_DOMAIN, name=node.proto.name, **attributes)
        result = self._times(node, result, node.attribute("alpha", 1), dtype)
        if BIAS in node.inputs:
            self._add(node, "Add", result, self._times(node, node.proto.input[BIAS], node.attribute("beta", 1), dtype))
        self._hand_over(node, WEIGHT)

    def _look_up(self, node: Node, matrix: Matrix, form: Format, stored: list[str]) -> None:
        (levels, scales), indexes = stored, node.proto.input[1]
        width, dtype = matrix.weight.shape[0], helper.tensor_dtype_to_np_dtype(matrix.weight.data_type)
        blocks = self._add(node, "Gather", levels, indexes, name=node.proto.name)
        blocks = self._add(node, "Cast", blocks, to=matrix.weight.data_type)
        blocks = self._add(node, "Sub", blocks, np.array(form.default_zero_point, dtype))
        blocks = self._times(node, blocks, 1 / form.scale_factor, dtype)
        shape, count = self._add(node, "Shape", indexes), form.block_count(width)

        def reshaped(source: str, *last_sizes: int) -> str:
            sizes = self._add(node, "Concat", shape, np.array(last_sizes, np.int64), axis=0)
            return self._add(node, "Reshape", source, sizes)

        blocks = self._add(node, "Mul", blocks, reshaped(self._add(node, "Gather", scales, indexes), count, 1))
        rows = reshaped(blocks, count * form.block_size)
        if width % form.block_size:
            rows = self._add(node, "Gather", rows, np.arange(width, dtype=np.int64), axis=-1)
        if (table := weight_at(node, 0)) and table.data_type != matrix.weight.data_type:
            self._add(node, "Cast", rows, to=table.data_type)
        self._hand_over(node, 0)

    def _times(self, node: Node, source: str, factor: float, dtype: np.dtype[Any]) -> str:
        return source if factor == 1 else self._add(node, "Mul", source, np.array(factor, dtype))

    def _add(self, replaced: Node, op_type: str, *inputs: str | Array, **attributes: Any) -> str:
        """Append a node to those that take the place of `replaced`, and return the name of its output."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        output = self._names.fresh(f"{replaced.proto.output[0]}_{op_type}")
        self._replacements[replaced].append(helper.make_node(op_type, names, [output], **attributes))
        return output

    def _constant(self, array: Array) -> str:
        key = f"{array.dtype}{array.shape}", array.tobytes()
        if key not in self._constants:
            self._constants[key] = self._store(array, "blocks_constant")
        return self._constants[key]

    def _store(self, array: Array, wanted: str) -> str:
        """Add an initializer to the main graph, where every branch sees it."""
        name = self._names.fresh(wanted)
        self._flow.main.graph.initializer.append(from_array(array, name))
        return name

    def _hand_over(self, node: Node, weight_slot: int) -> None:
        """Give the last new node the replaced node's output name, and note that the float weight has lost a reader."""
        self._replacements[node][-1].output[0] = node.proto.output[0]
        self._released.add(node.proto.input[weight_slot])
