"""A model that was valid is not saved invalid."""

from __future__ import annotations

from typing import Any

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.files.whole_outputs import BEFORE_SAVE
from ortquant_fixes.fixes.job import JOB
from ortquant_fixes.fixes.quantizer.plan import Plan
from ortquant_fixes.fixes.quantizer.planning import PLAN
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph import verify
from ortquant_fixes.patching.fix import Fix, Step


def _remember(plan: Plan) -> None:
    job = JOB.get()
    plan.quantizer.model._ortquant_before = job.model if job else verify.stubbed(plan.model)


def _check(wrapper: Any) -> None:
    before = getattr(wrapper, "_ortquant_before", None)
    if before is not None and (fault := verify.new_fault(before, verify.stubbed(wrapper.model))):
        raise OrtQuantError(
            f"Quantization made the model invalid, so nothing was written: {fault} "
            "Leave that node out with nodes_to_exclude, and report this."
        )


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    module, unsigned = probing.upstream("quantization.onnx_quantizer"), probing.upstream().QuantType.QUInt8
    mode = module.QuantizationMode.IntegerOps
    quantizer = module.ONNXQuantizer(
        source, False, False, mode, False, unsigned, unsigned, None, [], [], ["MatMul"], {}
    )
    quantizer.quantize_model().graph.node[-1].op_type = "Tanh"
    with probing.saved(source) as (_, output):
        try:
            quantizer.model.save_model_to_file(output)
        except OrtQuantError:
            return False
    return True


FIX = Fix(
    name="last-check",
    fault="An invalid result is saved without a word.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    steps=(Step(PLAN, _remember), Step(BEFORE_SAVE, _check)),
    needs=("whole-outputs",),
)
