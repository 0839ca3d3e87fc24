"""An IR 3 model, which must list each initializer as an input, moves to IR 4 when initializers are added."""

from __future__ import annotations

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.patching.fix import Fix, Kind, Step


def _fit(plan: Plan) -> None:
    fit_ir_version(plan.model)


def _probe() -> bool:
    text = "g (float[2, 4] x, float[4, 4] w) => (float[2, 4] y) { y = MatMul(x, w) }"
    source = probing.model(text, opset=11, ir_version=3, w=(4, 4))
    return probing.differs(source, probing.static(source))


FIX = Fix(
    name="ir3-models",
    kind=Kind.CORRECTNESS,
    fault="An IR 3 model comes out invalid, as its new initializers are not inputs.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Step(FINISH, _fit),),
    split_from=("graph-form",),
)
