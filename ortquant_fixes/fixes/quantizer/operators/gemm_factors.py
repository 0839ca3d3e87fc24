"""Gemm's `alpha` and `beta` are folded into its constants, as quantization is right only when both are 1."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.roles import roles
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import set_attribute
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime.release import release_is


def _fold(plan: Plan, node: NodeProto, index: int, factor: str) -> None:
    name = node.input[index]
    values = weights.to_array(plan.initializers[name])
    scaled = np.asarray(values * walk.attribute(node, factor), values.dtype)
    node.input[index] = plan.add_variant(name, plan.names.fresh(f"{name}_{factor}"), scaled)
    set_attribute(node, factor, 1.0)


def _normalize(plan: Plan) -> None:
    for node in [node for node in plan.wanted if node.op_type == "Gemm"]:
        found = roles(plan, node)
        if 2 not in found or 1 not in found:
            continue
        # Upstream sets beta to 1, and divides the bias by it where it should multiply.
        beta = walk.attribute(node, "beta", 1.0)
        # Release 1.32 takes beta = 0 into account, if it quantizes the bias.
        is_zeroed = (
            release_is(">=1.32")
            and getattr(plan.quantizer, "quantize_bias", True)
            and not plan.request.extra.get("BlockSize")
        )
        if beta != 1 and not (beta == 0 and is_zeroed):
            _fold(plan, node, 2, "beta")
        # The integer kernel multiplies the bias by alpha too.
        if walk.attribute(node, "alpha", 1.0) != 1 and getattr(plan.quantizer, "quantize_bias", True):
            if node.input[1] not in plan.initializers:
                plan.keep_float(node, "the integer Gemm would apply alpha to the bias")
                continue
            _fold(plan, node, 1, "alpha")


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = Gemm<beta = 4.0>(x, w, b) }", w=(4, 4), b=(4,))
    return probing.differs(source, probing.static(source))


GEMM_FACTORS = Fix(
    name="gemm-factors",
    fault="A Gemm with `alpha` or `beta` gets a wrong bias.",
    probe=_probe,
    cure=(Step(PLAN, _normalize),),
    report="microsoft/onnxruntime#28130",
)
