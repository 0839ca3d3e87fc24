"""A valid model that quantization has made invalid is refused, with the checker's reason."""

from __future__ import annotations

import numpy as np

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.job import JOB, RUNNING_JOB
from ortquant_fixes.fixes.hosts.plan import Plan, result_is_final
from ortquant_fixes.fixes.hosts.planner import CHECK, PLAN
from ortquant_fixes.graph import verify
from ortquant_fixes.patching.fix import Fix, Kind, Step


def _remember(plan: Plan) -> None:
    job = RUNNING_JOB.get()
    plan.state[LAST_CHECK.name] = job.model if job else verify.stubbed(plan.model)


def _check(plan: Plan) -> None:
    after = verify.sorted_stub(plan.model)  # Upstream sorts only when it saves.
    if fault := verify.new_fault(plan.state[LAST_CHECK.name], after):
        advice = f"{fault} Leave that node out with nodes_to_exclude, and report this."
        if result_is_final():
            raise OrtQuantError(f"Quantization made the model invalid, so nothing was written: {advice}")
        plan.note("The quantized model fails onnx's checker", advice)


def _probe() -> bool:
    """The quantizer is told to remove a node whose result is an output."""
    text = "g (float[2, 4] x) => (float[2, 4] y, float[2, 4] z) { h = MatMul(x, w)  z = Abs(h)  y = Neg(h) }"
    source = probing.model(text, w=(4, 4))
    tools, calibrate = seams.upstream(), seams.upstream("quantization.calibrate")
    bounds = (np.float32(-1), np.float32(1))
    ranges = calibrate.TensorsData(tools.CalibrationMethod.MinMax, {"x": bounds, "h": bounds})
    signed = tools.QuantType.QInt8
    quantizer = tools.QDQQuantizer(source, False, False, signed, signed, ranges, [], [], ["MatMul"], {})
    quantizer.remove_node(next(node for node in quantizer.model.nodes() if node.op_type == "Neg"))
    return not probing.complains(quantizer.quantize_model, "'y'")


LAST_CHECK = Fix(
    name="last-check",
    kind=Kind.DIAGNOSIS,
    fault="An invalid result is saved without a word.",
    probe=_probe,
    cure=(
        JOB,
        Step(PLAN, _remember),
        Step(CHECK, _check),
    ),
)
