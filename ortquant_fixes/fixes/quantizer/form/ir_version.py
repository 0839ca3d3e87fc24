"""The IR version is raised with what the quantizer adds."""

from __future__ import annotations

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH
from ortquant_fixes.graph.opsets import admit_new_types, fit_ir_version
from ortquant_fixes.patching.fix import Fix, Step


def _fit(plan: Plan) -> None:
    fit_ir_version(plan.model)
    admit_new_types(plan.model)


def _probe() -> bool:
    text = "g (float[2, 4] x, float[4, 4] w) => (float[2, 4] y) { y = MatMul(x, w) }"
    source = probing.model(text, opset=11, ir_version=3, w=(4, 4))
    return probing.differs(source, probing.static(source))


IR_VERSION = Fix(
    name="ir-version",
    fault="The IR version stays too old for the new initializers, or for their float8 or 4-bit types.",
    probe=_probe,
    cure=(Step(FINISH, _fit),),
)
