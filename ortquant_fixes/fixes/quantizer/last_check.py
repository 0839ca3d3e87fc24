"""A model that was valid is not saved invalid."""

from __future__ import annotations

from typing import Any

from ortquant_fixes.errors import OrtQuantError
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.quantizer.plan import Plan
from ortquant_fixes.fixes.quantizer.planning import PLAN
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph import verify
from ortquant_fixes.graph.order import require_wired, sort_nodes
from ortquant_fixes.patching.fix import Fix, Patch, Step


def _remember(plan: Plan) -> None:
    plan.quantizer.model._ortquant_before = verify.stubbed(plan.model)


def _check_then_save(proceed: Any, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    if (before := getattr(wrapper, "_ortquant_before", None)) is not None:
        after = verify.stubbed(wrapper.model)
        try:
            require_wired(after.graph)
            sort_nodes(after.graph)
            fault = verify.new_fault(before, after)
        except OrtQuantError as error:
            fault = str(error)
        if fault:
            raise OrtQuantError(
                f"Quantization made the model invalid, so nothing was written: {fault} "
                "Leave that node out with nodes_to_exclude, and report this."
            )
    proceed(wrapper, *args, **kwargs)


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    module, unsigned = probing.upstream("quantization.onnx_quantizer"), probing.upstream().QuantType.QUInt8
    mode = module.QuantizationMode.IntegerOps
    quantizer = module.ONNXQuantizer(source, False, False, mode, False, unsigned, unsigned, None, [], [], ["MatMul"], {})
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
    steps=(Step(PLAN, _remember),),
    patches=(Patch(seams.SAVE, _check_then_save),),
)
