"""Per-token scales for dynamic quantization: rewrite `MatMul(x, w)` as `MatMul(x / s, w) * s`.

`s` is the largest magnitude in each row of `x`. onnxruntime gives a whole tensor one range, so that one token with huge
values would leave the others few levels. The float results stay the same.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import NodeTest, replace_own_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.qdq import Pairs

_LEAST_SCALE = 1e-12  # For a row of zeros.
_AXES_AS_INPUT = 18  # The opset from which ReduceMax takes its axes so.


class _RowScaler:
    def __init__(self, model: ModelProto) -> None:
        self.graph, self.names = model.graph, Names.of_values(model.graph)
        self.least = self._constant("least_row_scale", np.array(_LEAST_SCALE, np.float32))
        has_axes_input = (walk.default_opset(model) or 0) >= _AXES_AS_INPUT
        self.axes = [self._constant("last_axis", np.array([-1], np.int64))] if has_axes_input else []

    def _constant(self, name: str, values: np.ndarray) -> str:
        self.graph.initializer.append(numpy_helper.from_array(values, self.names.fresh(name)))
        return str(self.graph.initializer[-1].name)

    def _node(self, scope: GraphProto, op_type: str, inputs: list[str], wanted: str) -> NodeProto:
        # The quantizer leaves a tensor without a type in float.
        scope.value_info.append(helper.make_tensor_value_info(self.names.fresh(wanted), TensorProto.FLOAT, None))
        axes = [-1] if op_type == "ReduceMax" and not self.axes else None
        return helper.make_node(op_type, inputs, [scope.value_info[-1].name], axes=axes)

    def replacement(self, scope: GraphProto) -> Callable[[NodeProto], list[NodeProto]]:
        """Return the function that rewrites one layer of this graph. Layers with the same input share its scales."""
        scaled: dict[str, tuple[str, str]] = {}

        def replace(layer: NodeProto) -> list[NodeProto]:
            source, result, nodes = layer.input[0], layer.output[0], []
            if source not in scaled:
                nodes.append(self._node(scope, "Abs", [source], f"{source}_magnitudes"))
                nodes.append(self._node(scope, "ReduceMax", [nodes[-1].output[0], *self.axes], f"{source}_peaks"))
                nodes.append(self._node(scope, "Max", [nodes[-1].output[0], self.least], f"{source}_row_scales"))
                nodes.append(self._node(scope, "Div", [source, nodes[-1].output[0]], f"{source}_scaled_rows"))
                scaled[source] = nodes[-1].output[0], nodes[-2].output[0]
            layer.input[0], scales = scaled[source]
            layer.output[0] = self._node(scope, layer.op_type, [], f"{result}_scaled_rows").output[0]
            if bias := walk.operand(layer, 2):
                del layer.input[2]
                product = self._node(scope, "Mul", [layer.output[0], scales], f"{result}_unbiased")
                return [*nodes, layer, product, helper.make_node("Add", [product.output[0], bias], [result])]
            return [*nodes, layer, helper.make_node("Mul", [layer.output[0], scales], [result])]

        return replace


def scale_rows(model: ModelProto, is_chosen: NodeTest) -> int:
    """Give the chosen MatMul and Gemm nodes with float32 weights a scale per row, in place. Return how many."""
    stored = Pairs(model.graph).constants

    def is_layer(node: NodeProto) -> bool:
        weight = stored.get(node.input[1]) if walk.is_op(node, "MatMul", "Gemm") else None
        is_plain = not walk.attribute(node, "transA", 0) and walk.attribute(node, "beta", 1) == 1
        is_matrix = weight is not None and weight.data_type == TensorProto.FLOAT and len(weight.dims) == 2
        return is_matrix and is_plain and is_chosen(node)

    count = sum(map(is_layer, walk.nodes(model.graph)))
    if count:
        rewrite = _RowScaler(model)
        for scope in reversed(list(walk.graphs(model.graph))):  # Setting a graph's nodes copies their subgraphs.
            replace_own_nodes(scope, is_layer, rewrite.replacement(scope))
        fit_ir_version(model)
    return count
