"""These releases have ConvInteger for uint8 weights only, while `quantize_dynamic` defaults to int8."""

from __future__ import annotations

from typing import Any

from onnx import TensorProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN, plan_of
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.patching.fix import Fix, Patch, Step


def _find_weights(plan: Plan) -> None:
    found = plan.state[CONV_INTEGER.name] = set()
    if plan.mode is Mode.DYNAMIC and plan.quantizer.weight_qType == TensorProto.INT8:
        for name in (node.input[1] for node in plan.wanted if node.op_type == "Conv"):
            if plan.float_initializer(name) and name not in plan.overrides:
                found.add(name)
                plan.note("Quantized to uint8, as this onnxruntime has no ConvInteger for int8", f"weight {name!r}")


def _use_uint8(proceed: Any, quantizer: Any, weight: TensorProto, qType: int, *args: Any, **kwargs: Any) -> Any:
    plan = plan_of(quantizer)
    is_for_conv = plan and plan.plain(weight.name) in plan.state[CONV_INTEGER.name]
    return proceed(quantizer, weight, TensorProto.UINT8 if is_for_conv else qType, *args, **kwargs)


def _probe() -> bool:
    source = probing.model("g (float[1, 2, 3, 3] x) => (float[1, 2, 3, 3] y) { y = Conv(x, w) }", w=(2, 2, 1, 1))
    return probing.differs(source, probing.dynamic(source, weight_type=seams.upstream().QuantType.QInt8))


CONV_INTEGER = Fix(
    name="conv-integer",
    fault="Dynamic quantization with its default int8 weights writes a ConvInteger that no CPU kernel runs.",
    releases=">=1.18,<1.24",
    probe=_probe,
    cure=(Step(PLAN, _find_weights), Patch(seams.operators("quantize_initializer", "weight qType"), _use_uint8)),
    report="microsoft/onnxruntime#15888",
)
