"""Gemm's `alpha` and `beta`, and the shapes that its bias may have, in the one form that quantization gets right."""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer.plan import Plan
from ortquant_fixes.fixes.quantizer.planning import PLAN
from ortquant_fixes.fixes.quantizer.preparation import Mode
from ortquant_fixes.fixes.quantizer.roles import Kind, roles
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES, release_is
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import set_attribute
from ortquant_fixes.patching.fix import Fix, Step


def _fold(plan: Plan, node: NodeProto, index: int, factor: str) -> None:
    name = node.input[index]
    values = weights.to_array(plan.initializers[name])
    scaled = np.asarray(values * walk.attribute(node, factor), values.dtype)
    node.input[index] = plan.add_variant(name, plan.names.fresh(f"{name}_{factor}"), scaled)
    set_attribute(node, factor, 1.0)


def _flatten_bias(plan: Plan, node: NodeProto, axis: int) -> None:
    name, channels = node.input[2], plan.initializers[node.input[1]].dims[axis]
    dims = list(plan.initializers[name].dims)
    is_handled = dims == [channels] or (plan.mode is Mode.OPERATORS and dims[-1:] == [channels] and release_is("<1.23"))
    if not is_handled and channels > 1 and dims[:-1] in ([], [1]):
        row = np.broadcast_to(weights.to_array(plan.initializers[name]).ravel(), channels)
        node.input[2] = plan.add_variant(name, plan.names.fresh(f"{name}_row"), row)


def _normalize(plan: Plan) -> None:
    for node in [node for node in plan.wanted if node.op_type == "Gemm"]:
        found = roles(plan, node)
        if 2 not in found or 1 not in found:
            continue
        # Upstream sets beta to 1, and divides the bias by it where it should multiply.
        beta = walk.attribute(node, "beta", 1.0)
        if beta != 1 and (beta != 0 or release_is("<1.32")):
            _fold(plan, node, 2, "beta")
        # The integer kernel multiplies the bias by alpha too.
        if walk.attribute(node, "alpha", 1.0) != 1:
            if node.input[1] not in plan.initializers:
                plan.keep_float(node, "the integer Gemm would apply alpha to the bias")
                continue
            _fold(plan, node, 1, "alpha")
        if found[1].kind is Kind.CHANNELS:
            _flatten_bias(plan, node, found[1].axis or 0)


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = Gemm<beta = 4.0>(x, w, b) }", w=(4, 4), b=(4,))
    return probing.differs(source, probing.static(source))


FIX = Fix(
    name="gemm-operands",
    fault="Gemm with `alpha` or `beta` gets a wrong bias, and a row or scalar bias breaks per-channel quantization.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    steps=(Step(PLAN, _normalize),),
)
