"""With float8 or `BlockSize`, the QDQ nodes are the standard ones. Those of com.microsoft take neither."""

from __future__ import annotations

from onnx import TensorProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import Form, roles
from ortquant_fixes.patching.fix import Fix, Step


def _use_standard_operators(plan: Plan) -> None:
    if plan.mode is Mode.QDQ and plan.quantizer.qdq_op_domain:
        has_blocks = getattr(plan.quantizer, "block_size", 0) and any(
            role.form is Form.WEIGHT and len(plan.initializers[node.input[index]].dims) == 2
            for node in plan.wanted
            for index, role in roles(plan, node).items()
        )
        if has_blocks or plan.request.weight_type == TensorProto.FLOAT8E4M3FN:
            plan.quantizer.qdq_op_domain = None
            plan.note("Ignored, as those operators take neither float8 nor blocks", "UseQDQContribOps")


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", 19, 9, w=(4, 4))
    return probing.differs(source, probing.float8(source, extra_options={"UseQDQContribOps": True}))


CONTRIB_OPERATORS = Fix(
    name="contrib-operators",
    fault="`UseQDQContribOps` with float8 or `BlockSize` gives a model that does not load.",
    probe=_probe,
    cure=(Step(PLAN, _use_standard_operators),),
)
