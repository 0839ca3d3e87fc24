"""An AveragePool stays float if it counts padding and `ceil_mode` makes its last window overhang.

The float kernel divides that window's sum by what it covers. The integer kernel divides by the whole window.
"""

from __future__ import annotations

from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.qdq import EIGHT_BITS
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime.release import release_is


def _may_overhang(plan: Plan, node: NodeProto) -> bool:
    kernel = walk.attribute(node, "kernel_shape")
    strides, pads = (
        walk.attribute(node, "strides", [1] * len(kernel)),
        walk.attribute(node, "pads", [0, 0] * len(kernel)),
    )
    sizes = (plan.dims(node.input[0]) or [None] * (len(kernel) + 2))[2:]
    return any(
        (size + sum(pads[axis :: len(kernel)]) - kernel[axis]) % stride if isinstance(size, int) else stride > 1
        for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True))
    )


def _keep_float(plan: Plan) -> None:
    # At older opsets, releases before 1.29 have a float kernel that divides alike.
    kernels_differ = plan.opset >= 19 or release_is(">=1.29")
    if plan.mode is not Mode.DYNAMIC and plan.request.activation_type in EIGHT_BITS and kernels_differ:
        pools = (node for node in plan.all_nodes if walk.is_op(node, "AveragePool"))
        counting = (n for n in pools if walk.attribute(n, "ceil_mode") and walk.attribute(n, "count_include_pad"))
        overhanging = [node for node in counting if plan.request.wants(node) and _may_overhang(plan, node)]
        plan.avoid_kernel(overhanging, "the integer AveragePool divides a short last window wrongly")


def _probe() -> bool:
    text = """g (float[1, 2, 3] x) => (float[1, 2, 2] y) { c = Conv(x, w)
        y = AveragePool<kernel_shape = [2], strides = [2], ceil_mode = 1, count_include_pad = 1>(c) }"""
    source = probing.model(text, 19, 9, w=(2, 2, 1))
    return probing.differs(source, probing.operators(source), optimize=True)


SHORT_WINDOWS = Fix(
    name="short-windows",
    fault="With `ceil_mode` and `count_include_pad`, a quantized AveragePool is wrong in its last window.",
    releases=">=1.21",
    probe=_probe,
    cure=(Step(PLAN, _keep_float),),
)
