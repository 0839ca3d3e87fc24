"""With a scale per channel, static quantization can give a weight int8 where uint8 was asked for, and the user is told.

People ask for uint8 because full-range int8 weights saturate the kernels of x86 processors without VNNI.
"""

from __future__ import annotations

from onnx import ModelProto, TensorProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import CHECK, PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _find_weights(plan: Plan) -> None:
    request = plan.request
    can_saturate = request.weight_type == TensorProto.UINT8 and request.per_channel and not request.reduce_range
    layers = (node for node in plan.wanted if node.op_type in ("Conv", "Gemm", "MatMul"))
    weights = [node.input[1] for node in layers] if can_saturate and plan.mode is not Mode.DYNAMIC else []
    plan.state[FIX.name] = [name for name in weights if name not in plan.overrides]


def _report(plan: Plan) -> None:
    tensors = (tensor for scope in walk.graphs(plan.graph) for tensor in scope.initializer)
    signed = {plan.plain(tensor.name) for tensor in tensors if tensor.data_type == TensorProto.INT8}
    for name in plan.state[FIX.name]:
        if f"{name}_zero_point" in signed:
            plan.note(
                "With per_channel, weight_type is ignored and weights get int8 (without VNNI, pass reduce_range=True)",
                f"weight {name!r}",
            )


def _probe() -> bool:
    source = probing.model("g (float[2, 4, 3] x) => (float[2, 4, 1] y) { y = Conv(x, w) }", w=(4, 4, 3))
    unsigned, results = probing.upstream().QuantType.QUInt8, list[ModelProto]()
    options = {"activation_type": unsigned, "weight_type": unsigned, "per_channel": True}
    is_told = probing.complains(lambda: results.append(probing.operators(source, **options)), "weight_type")
    return not is_told and any(tensor.data_type == TensorProto.INT8 for tensor in results[0].graph.initializer)


FIX = Fix(
    name="channel-weight-type",
    kind=Kind.DIAGNOSIS,
    fault="With `per_channel`, uint8 weights become int8 in silence, which saturates processors without VNNI.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Step(PLAN, _find_weights), Step(CHECK, _report)),
)
