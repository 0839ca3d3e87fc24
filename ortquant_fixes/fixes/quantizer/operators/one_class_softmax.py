"""A Softmax over an axis of length 1 stays float. It always gives 1, and the integer kernel gives 0."""

from __future__ import annotations

from onnx import NodeProto, TensorProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.quantizer.operators.skipped_softmax import ALLOW_MISSING_RANGES
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.types import dims_of
from ortquant_fixes.patching.fix import Fix, Kind, Step


def _has_one_class(plan: Plan, node: NodeProto) -> bool:
    annotation = plan.quantizer.value_infos.get(node.input[0])
    dims = dims_of(annotation.type) if annotation else None
    if not dims:
        return False
    if plan.opset < 13:  # It takes all axes from `axis` on as one.
        return all(size == 1 for size in dims[walk.attribute(node, "axis", 1) :])
    return bool(dims[walk.attribute(node, "axis", -1)] == 1)


def _keep_float(plan: Plan) -> None:
    if plan.mode is Mode.DYNAMIC or plan.request.activation_type not in (TensorProto.INT8, TensorProto.UINT8):
        return
    for node in list(plan.wanted):
        if walk.is_op(node, "Softmax") and _has_one_class(plan, node):
            plan.keep_float(node, "the integer Softmax gives 0 over an axis of length 1")
            # Without a range, no other node can have the output quantized, which would make the session fuse it again.
            plan.own_ranges().pop(node.output[0], None)


def _probe() -> bool:
    source = probing.model("g (float[4, 1] x) => (float[4, 1] y) { y = Softmax(x) }")
    return probing.differs(source, probing.operators(source))


FIX = Fix(
    name="one-class-softmax",
    kind=Kind.CORRECTNESS,
    fault="A quantized Softmax over an axis of length 1 gives 0 instead of 1.",
    releases=">=1.18,<1.32",
    probe=_probe,
    cure=(Step(PLAN, _keep_float), ALLOW_MISSING_RANGES),
)
