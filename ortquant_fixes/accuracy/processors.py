"""Make a dynamically quantized model compute, on this processor, what it would on another.

The kernels for x86 without VNNI add each two neighbouring products of a uint8 activation and an int8 weight in an
int16, which saturates. Weights of 7 bits, and uint8 weights, are safe.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper

from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import replace_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.qdq import Pairs
from ortquant_fixes.runtime import sessions

INT16 = np.iinfo(np.int16)
_LARGEST_SAFE_SUM = INT16.max // 255  # Of two neighbouring weights.
_FIRST_OPSET = 11  # With CumSum, and with DynamicQuantizeLinear.


@functools.cache
def saturates_here() -> bool:
    """Return whether this processor's kernels saturate."""
    weight = helper.make_tensor("w", TensorProto.INT8, [16, 16], [127] * 256)
    x = helper.make_tensor_value_info("x", TensorProto.UINT8, [16, 16])
    y = helper.make_tensor_value_info("y", TensorProto.INT32, [16, 16])
    graph = helper.make_graph([helper.make_node("MatMulInteger", ["x", "w"], ["y"])], "probe", [x], [y], [weight])
    model = helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 13)])
    session = sessions.Session(model.SerializeToString(), sessions.for_few_runs(sessions.NONE))
    return bool(session.run(["y"], {"x": np.full((16, 16), 255, np.uint8)})[0][0, 0] != 16 * 255 * 127)


def _risky_pairs(matrix: NDArray[np.int8]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the first row and the column of each two weights whose products can saturate, sorted by column."""
    even = len(matrix) // 2 * 2
    sums = matrix[:even:2].astype(np.int16)
    sums += matrix[1:even:2]
    pairs, columns = np.divmod(np.flatnonzero(np.abs(sums, out=sums) > _LARGEST_SAFE_SUM), matrix.shape[1])
    order = np.argsort(columns, kind="stable")
    return 2 * pairs[order], columns[order]


class _Imitation:
    def __init__(self, model: ModelProto, matrices: dict[str, TensorProto]) -> None:
        self.graph, self.names, self.matrices = model.graph, Names.of_values(model.graph), matrices
        self.nodes: list[NodeProto] = []

    def _add(self, op_type: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """Add a node whose inputs are names or constants, and return its output."""
        names = [each if isinstance(each, str) else self.names.fresh("constant") for each in inputs]
        arrays = ((name, each) for name, each in zip(names, inputs, strict=True) if not isinstance(each, str))
        self.graph.initializer.extend(weights.from_array(array, name) for name, array in arrays)
        self.nodes.append(helper.make_node(op_type, names, [self.names.fresh("imitated")], **attributes))
        return str(self.nodes[-1].output[0])

    def unsigned(self, layer: NodeProto) -> list[NodeProto]:
        """Add 128 to the weight and to its zero point, which gives the same sums from the kernel for uint8."""
        self.nodes = []
        for slot in (1, 3):
            shifted = self._add(
                "Add", self._add("Cast", layer.input[slot], to=TensorProto.INT32), np.array(128, np.int32)
            )
            layer.input[slot] = self._add("Cast", shifted, to=TensorProto.UINT8)
        return [*self.nodes, layer]

    def saturating(self, layer: NodeProto) -> list[NodeProto]:
        """Add to the layer's sums what saturation takes from them. Few pairs of weights are large enough for that."""
        matrix, self.nodes = weights.to_array(self.matrices[layer.input[1]]), []
        rows, columns = _risky_pairs(matrix)
        flat = self._add("Reshape", layer.input[0], np.array([-1, len(matrix)], np.int64))
        inputs = self._add("Cast", self._add("Transpose", flat), to=TensorProto.FLOAT)
        first, second = (
            self._add("Mul", self._add("Gather", inputs, each), matrix[each, columns].astype(np.float32)[:, None])
            for each in (rows, rows + 1)
        )
        sums = self._add("Add", first, second)
        clipped = self._add("Clip", sums, np.array(INT16.min, np.float32), np.array(INT16.max, np.float32))
        # A column's loss is the difference of the running sum at the two ends of its pairs.
        losses = self._add("Pad", self._add("Sub", clipped, sums), np.array([1, 0, 0, 0], np.int64))
        running = self._add("CumSum", self._add("Cast", losses, to=TensorProto.INT64), np.array(0, np.int64))
        ends = np.searchsorted(columns, np.arange(matrix.shape[1] + 1)).astype(np.int64)
        by_column = self._add("Sub", self._add("Gather", running, ends[1:]), self._add("Gather", running, ends[:-1]))
        lost = self._add("Transpose", self._add("Cast", by_column, to=TensorProto.INT32))
        result, layer.output[0] = layer.output[0], self.names.fresh("exact")
        self.nodes.append(layer)
        self._add("Add", layer.output[0], self._add("Reshape", lost, self._add("Shape", layer.output[0])))
        self.nodes[-1].output[0] = result
        return self.nodes


def risky_matrices(model: ModelProto) -> dict[str, TensorProto]:
    """Return the int8 weights of MatMulInteger nodes that can saturate, by name."""
    stored = Pairs(model.graph).constants
    layers = (node for node in walk.nodes(model.graph) if walk.is_op(node, "MatMulInteger") and walk.operand(node, 3))
    signed = {n.input[1]: stored[n.input[1]] for n in layers if n.input[1] in stored}
    signed = {name: each for name, each in signed.items() if each.data_type == TensorProto.INT8 and len(each.dims) == 2}
    return {name: each for name, each in signed.items() if _risky_pairs(weights.to_array(each))[0].size}


def as_on_processor(model: ModelProto, store: weights.Weights, saturates: bool) -> ModelProto:
    """Return a model that computes here what `model` does on a processor that saturates, or on one that does not.

    That is `model` itself if it makes no difference.
    """
    with weights.using(store):
        if saturates == saturates_here() or (walk.default_opset(model) or 0) < _FIRST_OPSET:
            return model
        if not (matrices := risky_matrices(model)):
            return model
        rewrite = _Imitation(model := store.set_aside(model), matrices)
        replace_nodes(
            model.graph,
            lambda node: walk.is_op(node, "MatMulInteger") and node.input[1] in matrices,
            rewrite.saturating if saturates else rewrite.unsigned,
        )
    fit_ir_version(model)
    return model
