"""Float constants are put where upstream converts them: out of local functions, plain numbers and sparse tensors.

The scales of a Resize go the other way, into initializers that it leaves alone: rounded, they give another size.
"""

from __future__ import annotations

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools.fp16.conversion import PREPARE, Conversion, converted, is_unusable
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import constant_tensor, densify_initializers
from ortquant_fixes.graph.edit import remove_where
from ortquant_fixes.graph.functions import called_nodes, inline_functions
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _fixes_a_type(conversion: Conversion, node: NodeProto) -> bool:
    if walk.is_op(node, "Constant"):
        return bool(node.attribute[0].ref_attr_name) or constant_tensor(node).data_type == TensorProto.FLOAT
    return conversion.gets_casts(node) or walk.is_op(node, "Cast", "ConstantOfShape") or bool(walk.subgraphs(node))


def _keep_scales(scope: GraphProto, names: Names) -> bool:
    makers = {node.output[0]: node for node in scope.node if walk.is_op(node, "Constant")}
    replaced = set()
    for node in scope.node:
        slot = min(2, len(node.input) - 1)  # Before opset 11 there is no region before the scales.
        if walk.is_op(node, "Resize", "Upsample") and node.input[slot] in makers:
            scales = numpy_helper.to_array(constant_tensor(makers[node.input[slot]]))
            if not np.array_equal(scales, scales.astype(np.float16)):
                replaced.add(node.input[slot])
                node.input[slot] = names.fresh(node.input[slot])
                scope.initializer.append(numpy_helper.from_array(scales, node.input[slot]))
    if unread := replaced and replaced - walk.read_names(scope):
        remove_where(scope.node, lambda node: not unread.isdisjoint(node.output))
        remove_where(scope.value_info, lambda value: value.name in unread)
    return bool(replaced)


def _prepare(conversion: Conversion) -> None:
    model = conversion.model
    if any(_fixes_a_type(conversion, node) for node in called_nodes(model)):
        inline_functions(model)
        model.CopyFrom(onnx.shape_inference.infer_shapes(model))
    scopes, names = list(walk.graphs(model.graph)), Names.of_values(model.graph)
    if any(each.values.data_type == TensorProto.FLOAT for scope in scopes for each in scope.sparse_initializer):
        densify_initializers(model.graph)
    if [scope for scope in scopes if _keep_scales(scope, names)]:
        fit_ir_version(model)
    for node in walk.nodes(model.graph):
        is_overlooked = walk.is_op(node, "Constant") and node.attribute[0].name != "value"
        if is_overlooked and (tensor := constant_tensor(node)).data_type == TensorProto.FLOAT:
            node.attribute[0].CopyFrom(helper.make_attribute("value", tensor))


def _probe() -> bool:
    text = "g (float[2] x) => (float[2] y) { half = Constant<value_float = 0.5>()  y = Mul(x, half) }"
    result = converted(probing.model(text))
    return is_unusable(result) or not probing.lacks(result, "Cast")


FIX = Fix(
    name="fp16-constants",
    kind=Kind.CORRECTNESS,
    fault="The float16 converter misses plain, sparse and local functions' constants, and rounds Resize's scales.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Step(PREPARE, _prepare),),
)
