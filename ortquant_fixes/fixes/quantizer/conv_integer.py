"""These releases have ConvInteger for uint8 weights only, while `quantize_dynamic` defaults to int8."""

from __future__ import annotations

from onnx import TensorProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.patching.fix import Fix, Kind, Step


def _use_uint8(plan: Plan) -> None:
    if plan.mode is not Mode.DYNAMIC or plan.quantizer.weight_qType != TensorProto.INT8:
        return
    for node in list(plan.wanted):
        if node.op_type == "Conv" and plan.float_initializer(name := node.input[1]) and name not in plan.overrides:
            if plan.scope_of[name] is plan.graph:
                plan.override(name, [{"quant_type": probing.upstream().QuantType.QUInt8}])
                plan.note("Quantized to uint8, as this onnxruntime has no ConvInteger for int8", f"weight {name!r}")
            else:
                plan.keep_float(node, "this onnxruntime has no ConvInteger for int8 weights")


def _probe() -> bool:
    source = probing.model("g (float[1, 2, 3, 3] x) => (float[1, 2, 3, 3] y) { y = Conv(x, w) }", w=(2, 2, 1, 1))
    return probing.differs(source, probing.dynamic(source, weight_type=probing.upstream().QuantType.QInt8))


FIX = Fix(
    name="conv-integer",
    kind=Kind.CORRECTNESS,
    fault="Dynamic quantization with its default int8 weights writes a ConvInteger that no CPU kernel runs.",
    releases=">=1.18,<1.24",
    probe=_probe,
    cure=(Step(PLAN, _use_uint8),),
)
