"""A Softmax stays float if its axis can have the length 1. It then gives 1, and the integer kernel gives 0."""

from __future__ import annotations

from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.qdq import EIGHT_BITS
from ortquant_fixes.patching.fix import Fix, Step


def _may_have_one_class(plan: Plan, node: NodeProto) -> bool:
    """A size that shape inference could not work out is not open for that. There, the samples decide."""
    dims = plan.softmax_dims(node) or [None]
    if any(isinstance(size, int) and size != 1 for size in dims):
        return False
    is_unknown = any(size is None or str(size).startswith("unk__") for size in dims)
    return not is_unknown or (plan.extremes(node.output[0]) or (0, 0))[1] >= 1


def _keep_float(plan: Plan) -> None:
    if plan.mode is not Mode.DYNAMIC and plan.request.activation_type in EIGHT_BITS:
        softmaxes = [node for node in plan.wanted if walk.is_op(node, "Softmax") and _may_have_one_class(plan, node)]
        plan.avoid_kernel(softmaxes, "the integer Softmax gives 0 over an axis of length 1")


def _probe() -> bool:
    source = probing.model("g (float[4, 1] x) => (float[4, 1] y) { y = Softmax(x) }")
    return probing.differs(source, probing.operators(source))


ONE_CLASS_SOFTMAX = Fix(
    name="one-class-softmax",
    fault="A quantized Softmax over an axis of length 1 gives 0 instead of 1.",
    releases=">=1.18,<1.32",
    probe=_probe,
    cure=(Step(PLAN, _keep_float),),
)
