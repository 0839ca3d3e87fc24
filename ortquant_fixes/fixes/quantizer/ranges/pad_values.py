"""In the QOperator format a Pad stays float if its value cannot be held at the scale of its input."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN, VETO
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.quantizer.ranges.levels import levels_so_far
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Step


def _find_values(plan: Plan) -> None:
    pads = (node for node in plan.wanted if node.op_type == "Pad" and walk.operand(node, 2))
    plan.state[PAD_VALUES.name] = {plan.key(node): plan.constant(node.input[2]) for node in pads}


def _veto(plan: Plan, quantizer: Any, node: NodeProto) -> str | None:
    values, done = plan.state[PAD_VALUES.name], quantizer.quantized_value_map
    if plan.mode is not Mode.OPERATORS or plan.key(node) not in values or node.input[0] not in done:
        return None
    if walk.attribute(node, "mode", b"constant") != b"constant":
        node.input[2] = ""  # This mode ignores the value, and upstream would leave it float beside integers.
        return None
    if node.input[2] in done and quantizer.model.get_initializer(node.input[2]) is None:
        return "its value is computed, and already quantized for another node"
    value, levels = values[plan.key(node)], levels_so_far(quantizer, node.input[0])
    if value is None and node.input[2] in (quantizer.tensors_range or ()):
        value = np.array(quantizer.tensors_range[node.input[2]].range_value)
    if levels is None or value is None:
        return "its value, or the scale of its input, is not known"
    fits = levels.lowest - levels.step <= value.min() and value.max() <= levels.highest + levels.step
    return None if fits else "its value lies outside the range of its input"


def _probe() -> bool:
    text = """g (float[2, 4] x) => (float[2, 5] y) <int64[4] pads = {0, 0, 0, 1}, float value = {50}> {
        h = MatMul(x, w)  y = Pad(h, pads, value) }"""
    source = probing.model(text, w=(4, 4))
    return probing.differs(source, probing.operators(source))


PAD_VALUES = Fix(
    name="pad-values",
    fault="A quantized Pad gets a value that is cut to its input's range, or is of the wrong type.",
    probe=_probe,
    cure=(
        Step(PLAN, _find_values),
        Step(VETO, _veto),
    ),
)
