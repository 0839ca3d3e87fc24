"""A Concat that joins very unequal ranges is reported. Its result has one scale, so the small input is lost.

That is why a quantized YOLO model detects nothing: its scores, from 0 to 1, are joined with boxes in pixels.
"""

from __future__ import annotations

import numpy as np
from onnx import NodeProto, TensorProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import CHECK, PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import Form, has_own_output_scale, roles
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES

_FEWEST_LEVELS = 8


def _step(plan: Plan, name: str) -> float | None:
    """The distance between the integer levels of a tensor."""
    params = (plan.quantizer.quantization_params or {}).get(name)
    params = getattr(params, "original", params)
    if params is None or params["quant_type"] == TensorProto.FLOAT8E4M3FN:
        return None
    return float(np.max(params["scale"]))


def _find(plan: Plan) -> None:
    found = plan.state[FIX.name] = []
    if plan.mode is Mode.DYNAMIC or not any(node.op_type == "Concat" for node in plan.graph.node):
        return
    # A tensor is quantized if any node that gives or reads it is.
    around: dict[str, list[NodeProto]] = {}
    for node in plan.wanted:
        rounded = [node.input[i] for i, role in roles(plan, node).items() if role.form is not Form.FOLLOWS]
        if has_own_output_scale(plan, node):
            rounded += node.output
        for name in rounded:
            around.setdefault(name, []).append(node)
    for node in plan.graph.node:
        if node.op_type == "Concat" and node.output[0] in around:
            ranges = {name: plan.ranges[name].range_value for name in node.input if name in plan.ranges}
            widths = {name: float(np.max(high) - np.min(low)) for name, (low, high) in ranges.items()}
            culprits = [each.name or walk.describe(each) for each in around[node.output[0]]]
            found.append((walk.describe(node), node.output[0], widths, culprits))


def _report(plan: Plan) -> None:
    for concat, output, widths, culprits in plan.state[FIX.name]:
        step = _step(plan, output)
        # Where all inputs have few levels the type is narrow, and the Concat is not to blame.
        if step and max(widths.values(), default=0) > 4 * _FEWEST_LEVELS * step:
            for name, width in widths.items():
                if 0 < width < _FEWEST_LEVELS * step:
                    plan.note(
                        "A Concat joins ranges so unequal that an input is all but lost",
                        f"{name!r} keeps {int(width / step) + 1} of the levels of the {concat}; "
                        f"pass nodes_to_exclude={culprits!r}",
                    )


def _probe() -> bool:
    text = """g (float[2, 4] x) => (float[2, 8] y) <float size = {640}> {
        scores = Sigmoid(x)  boxes = Mul(scores, size)  y = Concat<axis = 1>(boxes, scores) }"""
    return not probing.complains(lambda: probing.static(probing.model(text)), "scores")


FIX = Fix(
    name="unequal-concat",
    kind=Kind.DIAGNOSIS,
    fault="A Concat of very unequal ranges, such as boxes and scores, loses the small one in silence.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(
        Step(PLAN, _find),
        Step(CHECK, _report),
    ),
    report="microsoft/onnxruntime#14233",
)
