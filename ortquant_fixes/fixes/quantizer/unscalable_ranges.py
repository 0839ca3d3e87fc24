"""Infinite and near-limit values, as in attention masks, never become a scale. Nor does a missing range."""

from __future__ import annotations

import functools

import numpy as np

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.quantizer.plan import Plan
from ortquant_fixes.fixes.quantizer.planning import PLAN
from ortquant_fixes.fixes.quantizer.roles import Kind, has_own_output_scale, roles
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph import weights
from ortquant_fixes.graph.ranges import is_scalable
from ortquant_fixes.patching.fix import Fix, Step

_NOT_FINITE = "a tensor is infinite, NaN or near its type's limit, as a mask is"
_NOT_CALIBRATED = "a tensor has no calibrated range"


def _keep_float(plan: Plan) -> None:
    quantizer, ranges = plan.quantizer, plan.ranges
    is_static = getattr(quantizer, "static", True)
    already = {node.output[0] for node in plan.graph.node if node.op_type == "DequantizeLinear"}

    def is_overridden(name: str) -> bool:
        given = (quantizer.tensor_quant_overrides.overrides.get(name) or [{}])[0].keys()
        return bool(given >= {"scale", "zero_point"} or given >= {"rmin", "rmax"})

    unscalable = {
        name
        for name, entry in ranges.items()
        if hasattr(entry, "lowest") and not is_scalable(entry.lowest, entry.highest) and not is_overridden(name)
    }

    @functools.cache
    def fault(name: str) -> str | None:
        if name in plan.initializers:
            values = weights.to_array(plan.initializers[name])
            return (
                None
                if not values.size or is_scalable(values.min(), values.max()) or is_overridden(name)
                else _NOT_FINITE
            )
        if name in unscalable:
            return _NOT_FINITE
        return _NOT_CALIBRATED if is_static and name not in ranges and name not in already else None

    for node in list(plan.wanted):
        found = roles(plan, node)
        names = [node.input[index] for index, role in found.items() if role.kind is not Kind.FOLLOWS]
        if found and has_own_output_scale(plan, node):
            names += filter(plan.is_float, node.output[:])
        if culprit := next(filter(fault, names), None):
            plan.keep_float(node, str(fault(culprit)), culprit)
        elif node.op_type == "Softmax" and is_static and node.output[0] not in ranges:
            plan.float_nodes.add(plan.key(node))  # Not a float32 or float16 one, whose range upstream would still set.
    for name in unscalable:
        del ranges[name]


def _probe() -> bool:
    text = "g (float[2, 2] x) => (float[2, 2] y) { t = Add(x, mask)  y = Softmax(t) }"
    source = probing.model(text, mask=np.array([[0, -3.4e38], [0, 0]], np.float32))
    return probing.differs(source, probing.static(source))


FIX = Fix(
    name="unscalable-ranges",
    fault="An attention mask gives an infinite or absurd scale, and the model gives noise.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    steps=(Step(PLAN, _keep_float),),
)
