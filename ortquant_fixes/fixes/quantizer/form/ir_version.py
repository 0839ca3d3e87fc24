"""The IR version is raised with what the quantizer adds.

IR 3 must list each initializer as an input, float8 came with IR 9, and the 4-bit types with IR 10.
"""

from __future__ import annotations

from onnx import TensorProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH
from ortquant_fixes.graph import verify, walk
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES

_FIRST_IR_VERSION = {"FLOAT8E4M3FN": 9, "INT4": 10, "UINT4": 10}


def _fit(plan: Plan) -> None:
    fit_ir_version(plan.model)
    types = {tensor.data_type for tensor in walk.initializers(plan.graph)}
    needed = max((_FIRST_IR_VERSION.get(TensorProto.DataType.Name(each), 0) for each in types), default=0)
    if needed <= plan.model.ir_version:
        return
    # onnxruntime runs the model either way, and so upstream's bytes stand where the installed onnx accepts them too.
    fault = verify.structure_fault(verify.sorted_stub(plan.model))
    if fault and "IR version" in fault:
        plan.model.ir_version = needed


def _probe() -> bool:
    text = "g (float[2, 4] x, float[4, 4] w) => (float[2, 4] y) { y = MatMul(x, w) }"
    source = probing.model(text, opset=11, ir_version=3, w=(4, 4))
    return probing.differs(source, probing.static(source))


FIX = Fix(
    name="ir-version",
    kind=Kind.CORRECTNESS,
    fault="The IR version stays too old for the new initializers, or for their float8 or 4-bit types.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Step(FINISH, _fit),),
)
