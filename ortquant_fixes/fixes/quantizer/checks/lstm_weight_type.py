"""An LSTM's weights become int8 whatever `weight_type` says, and the user is told."""

from __future__ import annotations

from onnx import ModelProto, TensorProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import roles
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES


def _notice(plan: Plan) -> None:
    if plan.mode is Mode.DYNAMIC and plan.request.weight_type != TensorProto.INT8:
        for node in plan.wanted:
            if node.op_type == "LSTM" and roles(plan, node):
                plan.note(
                    "An LSTM ignores weight_type and gets int8 (without VNNI, pass reduce_range=True or exclude it)",
                    walk.describe(node),
                )


def _probe() -> bool:
    text = "g (float[2, 1, 4] x) => (float[2, 1, 1, 4] y) { y = LSTM<hidden_size = 4>(x, w, r) }"
    source, results = probing.model(text, w=(1, 16, 4), r=(1, 16, 4)), list[ModelProto]()
    is_told = probing.complains(lambda: results.append(probing.dynamic(source)), "weight_type")
    return not is_told and any(tensor.data_type == TensorProto.INT8 for tensor in results[0].graph.initializer)


FIX = Fix(
    name="lstm-weight-type",
    kind=Kind.DIAGNOSIS,
    fault="An LSTM ignores `weight_type` in silence.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Step(PLAN, _notice),),
)
