"""Fixes that make shape inference respect what a model declares: its Constant values and its output sizes."""

from __future__ import annotations

import re
from typing import Any

from onnx import NodeProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.shape_view import View, method
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import constant_tensor
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.types import Dim, dims_of, is_ranked
from ortquant_fixes.graph.weights import is_external
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.runner import log_change

# --- constant-attributes ---
# Upstream's rule for Constant reads only the attribute `value`. Other forms, such as `value_ints`, are converted for
# it.


def _infer_constant(proceed: Any, inference: Any, node: NodeProto) -> None:
    tensor = constant_tensor(node)
    if node.attribute[0].name != "value":
        log_change(CONSTANT_ATTRIBUTES, [walk.describe(node)])
    if node.attribute[0].name == "sparse_value":  # onnxruntime takes it for a sparse tensor, against this annotation.
        node.attribute[0].CopyFrom(helper.make_attribute("value", tensor))
    inference.known_vi_[tensor.name].type.CopyFrom(helper.make_tensor_type_proto(tensor.data_type, tensor.dims))
    if not is_external(tensor):
        proceed(inference, helper.make_node("Constant", [], node.output, node.name, value=tensor))


def _probe_constant_attributes() -> bool:
    text = "g (float[6] x) => (float[A, B] y) { s = Constant<value_ints = [2, 3]>()  y = Reshape(x, s) }"
    return probing.inferred(probing.model(text))["y"] != [2, 3]


CONSTANT_ATTRIBUTES = Fix(
    name="constant-attributes",
    fault="Shape inference crashes on a Constant unless its attribute is `value`.",
    releases=">=1.16",
    probe=_probe_constant_attributes,
    cure=(Patch(method("_infer_Constant"), _infer_constant),),
    report="microsoft/onnxruntime#22422",
)


# --- declared-outputs ---
# Where inference finds no size for an axis of a graph output, the size that the model declares is kept.


_FRESH_SYMBOL = re.compile(r"\w+_\d+_o\d+__d\d+")


def _is_better(view: View, declared: Dim, inferred: Dim) -> bool:
    """Return whether a declared size says more than the inferred one, which is so only if inference found nothing."""
    if declared is None or not (inferred is None or _FRESH_SYMBOL.search(str(inferred))):
        return False
    return declared >= 0 if isinstance(declared, int) else view.shared.repaired


def _keep_declarations(proceed: Any, inference: Any) -> None:
    view, outputs = View(inference), inference.out_mp_.graph.output
    originals = [copy_of(value) for value in outputs]
    proceed(inference)
    for value, original in zip(outputs, originals, strict=True):
        kind = copy_of(value.type if is_ranked(value.type) or not is_ranked(original.type) else original.type)
        inferred, declared = dims_of(kind) or [], dims_of(original.type) or []
        if len(inferred) == len(declared):
            for axis in range(len(inferred)):
                if _is_better(view, declared[axis], inferred[axis]):
                    kind.tensor_type.shape.dim[axis].CopyFrom(original.type.tensor_type.shape.dim[axis])
        if kind.WhichOneof("value"):
            value.type.CopyFrom(kind)
        if value.name in inference.known_vi_:  # Its value_info entry must not disagree.
            view.type(value.name).CopyFrom(value.type)


def _probe_declared_outputs() -> bool:
    text = "g (float[6] x, int64[2] s) => (float[2, 3] y) { y = Reshape(x, s) }"
    return probing.inferred(probing.model(text))["y"] != [2, 3]


DECLARED_OUTPUTS = Fix(
    name="declared-outputs",
    fault="Shape inference erases the sizes that a model declares for its outputs.",
    releases=">=1.16",
    probe=_probe_declared_outputs,
    cure=(Patch(method("_update_output_from_vi", ""), _keep_declarations),),
)
