"""A node stays float if one of its tensors has no range that a scale could be made from.

The range is missing, or holds values that are infinite, NaN or near the type's limit, as an attention mask does.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from onnx import NodeProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN, VETO
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import scaled_tensors
from ortquant_fixes.graph import weights
from ortquant_fixes.graph.types import is_scalable
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.patching.selection import current

_NOT_FINITE = "a tensor is infinite, NaN or near its type's limit, as a mask is"
_NOT_CALIBRATED = "a tensor has no calibrated range"
_SCALE_LOOKUPS = seams.QUANTIZER.only("_get_quantization_params", "_make_tensor_scale_zp_initializers")


def _keep_float(plan: Plan) -> None:
    def is_overridden(name: str) -> bool:
        given = (plan.overrides.get(name) or [{}])[0].keys()
        return bool(given >= {"scale", "zero_point"} or given >= {"rmin", "rmax"})

    unscalable = {
        name
        for name, entry in plan.ranges.items()
        if hasattr(entry, "lowest") and not is_scalable(entry.lowest, entry.highest) and not is_overridden(name)
    }

    @functools.cache
    def is_unscalable(name: str) -> bool:
        if name not in plan.initializers:
            return name in unscalable
        values = weights.to_array(plan.initializers[name])
        return bool(values.size) and not is_scalable(values.min(), values.max()) and not is_overridden(name)

    given = {
        *plan.ranges,
        *plan.initializers,
        *(n.output[0] for n in plan.graph.node if n.op_type == "DequantizeLinear"),
    }
    uncalibrated = plan.state[UNSCALABLE_RANGES.name] = {}
    for node in list(plan.wanted):
        names = scaled_tensors(plan, node)
        if culprit := next(filter(is_unscalable, names), None):
            plan.keep_float(node, _NOT_FINITE, culprit)
        elif plan.mode is not Mode.DYNAMIC and (missing := [name for name in names if name not in given]):
            uncalibrated[plan.key(node)] = missing
        if node.op_type == "Softmax" and plan.ranges and node.output[0] not in plan.ranges:
            plan.float_nodes.add(plan.key(node))  # Upstream would fail to set its range.
    # A subclass may quantize what we leave out, and then needs each range that upstream would accept.
    is_overruled = current().foreign_in(seams.QUANTIZER.only("should_quantize_node"))
    for name in unscalable:
        if not is_overruled or np.isnan(plan.ranges[name].range_value).any():
            del plan.own_ranges()[name]


def _veto_uncalibrated(plan: Plan, quantizer: Any, node: NodeProto) -> str | None:
    """Only now, as a caller may supply scales after the constructor."""
    missing = plan.state[UNSCALABLE_RANGES.name].get(plan.key(node))
    if not missing or current().foreign_in(_SCALE_LOOKUPS):
        return None
    supplied = quantizer.quantization_params or {}
    return None if all(name in supplied or plan.marked(name) in supplied for name in missing) else _NOT_CALIBRATED


def _probe() -> bool:
    text = "g (float[2, 2] x) => (float[2, 2] y) { t = Add(x, mask)  y = Tanh(t) }"
    source = probing.model(text, mask=np.array([[0, -3.4e38], [0, 0]], np.float32))
    return probing.differs(source, probing.static(source))


UNSCALABLE_RANGES = Fix(
    name="unscalable-ranges",
    fault="A mask near the type's limit gives an infinite or absurd scale, and the model gives noise.",
    probe=_probe,
    cure=(
        Step(PLAN, _keep_float),
        Step(VETO, _veto_uncalibrated),
    ),
)
