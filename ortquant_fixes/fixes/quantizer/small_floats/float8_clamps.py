"""A Relu or Clip before a float8 QuantizeLinear is written as Max and Min.

onnxruntime's optimizer takes such a node for needless, as it is before integers. It drops a Relu, and fails on a Clip.
"""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import as_max_and_min, set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.patching.fix import Fix, Step


def _as_max_and_min(plan: Plan, node: NodeProto, names: Names, element_type: int) -> list[NodeProto]:
    if node.op_type != "Relu":
        return as_max_and_min(node, node.input[1:], names)
    zero, name = np.zeros((), helper.tensor_dtype_to_np_dtype(element_type)), names.fresh(f"{node.output[0]}_zero")
    plan.graph.initializer.append(numpy_helper.from_array(zero, name))
    return as_max_and_min(node, [name], names)


def _rewrite(plan: Plan) -> None:
    if plan.request.activation_type != TensorProto.FLOAT8E4M3FN:
        return
    names = Names.of_values(plan.graph)
    types = {tensor.name: tensor.data_type for tensor in walk.initializers(plan.graph)}
    for scope in reversed(list(walk.graphs(plan.graph))):
        # By the name of each quantized tensor, the type of its scale, which is its own.
        quantized = {
            node.input[0]: types[node.input[1]]
            for node in scope.node
            if node.op_type == "QuantizeLinear" and types.get(walk.operand(node, 2)) == TensorProto.FLOAT8E4M3FN
        }
        nodes = []
        for node in scope.node:
            is_clamp = walk.is_op(node, "Relu", "Clip") and node.output[0] in quantized
            nodes += _as_max_and_min(plan, node, names, quantized[node.output[0]]) if is_clamp else [node]
        set_nodes(scope, nodes)


def _probe() -> bool:
    source = probing.model("g (float[8, 8] x) => (float[8, 8] y) { r = Relu(x)  y = Sub(r, x) }", 19, 9)
    return probing.differs(source, probing.float8(source, op_types_to_quantize=["Sub"]), optimize=True)


FLOAT8_CLAMPS = Fix(
    name="float8-clamps",
    fault="In a default session, a float8 model loses its Relu, and does not load with a Clip.",
    probe=_probe,
    cure=(Step(FINISH, _rewrite),),
)
