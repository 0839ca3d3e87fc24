"""Before opset 13 a Softmax without `axis` means axis 1. QLinearSoftmax takes that for the last one."""

from __future__ import annotations

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import set_attribute
from ortquant_fixes.graph.types import dims_of
from ortquant_fixes.patching.fix import Fix, Step


def _spell_out(plan: Plan) -> None:
    if plan.mode is not Mode.OPERATORS or plan.opset >= 13:
        return
    for node in plan.wanted:
        if walk.is_op(node, "Softmax") and walk.attribute(node, "axis") is None:
            annotation = plan.quantizer.value_infos.get(node.input[0])
            if annotation is None or len(dims_of(annotation.type) or ()) != 2:
                set_attribute(node, "axis", 1)


def _probe() -> bool:
    source = probing.model("g (float[2, 2, 2] x) => (float[2, 2, 2] y) { y = Softmax(x) }", 12)
    return probing.differs(source, probing.operators(source))


SOFTMAX_AXIS = Fix(
    name="softmax-axis",
    fault="In the QOperator format a Softmax of opset 12 or older loses its default axis.",
    probe=_probe,
    cure=(Step(PLAN, _spell_out),),
)
