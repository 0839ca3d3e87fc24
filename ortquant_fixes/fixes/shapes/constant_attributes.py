"""A Constant means the same whichever attribute holds it."""

from __future__ import annotations

from typing import Any

from onnx import NodeProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.shape_view import method
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import constant_tensor
from ortquant_fixes.graph.weights import is_external
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.runner import log_change


def _infer_constant(proceed: Any, inference: Any, node: NodeProto) -> None:
    tensor = constant_tensor(node)
    if node.attribute[0].name != "value":
        log_change(CONSTANT_ATTRIBUTES, [walk.describe(node)])
    if node.attribute[0].name == "sparse_value":  # onnxruntime takes it for a sparse tensor, against this annotation.
        node.attribute[0].CopyFrom(helper.make_attribute("value", tensor))
    inference.known_vi_[tensor.name].type.CopyFrom(helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
    if not is_external(tensor):
        proceed(inference, helper.make_node("Constant", [], node.output, node.name, value=tensor))


def _probe() -> bool:
    text = "g (float[6] x) => (float[A, B] y) { s = Constant<value_ints = [2, 3]>()  y = Reshape(x, s) }"
    return probing.inferred(probing.model(text))["y"] != [2, 3]


CONSTANT_ATTRIBUTES = Fix(
    name="constant-attributes",
    fault="Shape inference crashes on a Constant unless its attribute is `value`.",
    releases=">=1.16",
    probe=_probe,
    cure=(Patch(method("_infer_Constant"), _infer_constant),),
    report="microsoft/onnxruntime#22422",
)
