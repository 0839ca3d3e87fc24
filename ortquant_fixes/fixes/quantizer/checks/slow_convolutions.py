"""A result with ConvInteger nodes says that it is slow, and what is faster."""

from __future__ import annotations

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import CHECK
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Kind, Step


def _report(plan: Plan) -> None:
    if any(node.op_type == "ConvInteger" for node in walk.nodes(plan.graph)):
        plan.note(
            "On a CPU, the result's ConvInteger nodes can be several times slower than Conv",
            "for speed, use quantize_static, or leave Conv out of op_types_to_quantize",
        )


def _probe() -> bool:
    source = probing.model("g (float[1, 2, 3] x) => (float[1, 2, 3] y) { y = Conv(x, w) }", w=(2, 2, 1))
    return not probing.complains(lambda: probing.dynamic(source), "slow")


SLOW_CONVOLUTIONS = Fix(
    name="slow-convolutions",
    kind=Kind.DIAGNOSIS,
    fault="Dynamic quantization makes convolutions slower than float, without a word.",
    probe=_probe,
    cure=(Step(CHECK, _report),),
)
