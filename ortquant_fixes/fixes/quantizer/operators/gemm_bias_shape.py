"""A Gemm's row or scalar bias becomes a vector, which is the one shape that per-channel scales fit."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.roles import Form, bias_meets_scales, roles, takes_row_biases
from ortquant_fixes.graph import weights
from ortquant_fixes.patching.fix import Fix, Step


def _flatten_bias(plan: Plan, node: NodeProto, axis: int) -> None:
    name, channels = node.input[2], plan.initializers[node.input[1]].dims[axis]
    dims = list(plan.initializers[name].dims)
    is_handled = dims == [channels] or (dims[-1:] == [channels] and takes_row_biases(plan))
    if not is_handled and channels > 1 and dims[:-1] in ([], [1]):
        row = np.broadcast_to(weights.to_array(plan.initializers[name]).ravel(), channels)
        node.input[2] = plan.add_variant(name, plan.names.fresh(f"{name}_row"), row)


def _flatten_biases(plan: Plan) -> None:
    if not bias_meets_scales(plan):
        return
    for node in plan.wanted:
        found = roles(plan, node) if node.op_type == "Gemm" else {}
        if 1 in found and 2 in found and found[1].form is Form.CHANNELS:
            _flatten_bias(plan, node, found[1].axis or 0)


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = Gemm(x, w, b) }", w=(4, 4), b=(1,))
    return probing.differs(source, probing.static(source, per_channel=True))


GEMM_BIAS_SHAPE = Fix(
    name="gemm-bias-shape",
    fault="A Gemm with a row or scalar bias breaks per-channel quantization.",
    probe=_probe,
    cure=(Step(PLAN, _flatten_biases),),
)
