"""A Relu or Clip is dropped only when quantization itself clamps to the same interval.

Upstream drops these nodes, as a quantized tensor cannot leave its range anyway. But that range always holds 0, may be
symmetric, and may belong to another tensor, so it can be wider than the node's interval.
"""

from __future__ import annotations

import math
from typing import Any

from onnx import NodeProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN, VETO, root_plan
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.quantizer.ranges.levels import Levels, levels_of, levels_so_far
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import constant_names
from ortquant_fixes.patching.fix import Fix, Patch, Step
from ortquant_fixes.patching.runner import log_change

Interval = tuple[float, float]
_NEVER: Interval = (math.inf, -math.inf)  # No range fits into it, so the node is kept.


class _Clamps:
    """The interval of each Relu and Clip, by the name of its output."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.captured = {name for node in plan.graph.node for name in walk.captures(node)}
        self.fixed: set[str] | None = None
        self.intervals = {plan.key(n): self._interval(n) for n in plan.wanted if n.op_type in ("Relu", "Clip")}

    def _interval(self, node: NodeProto) -> Interval:
        if node.input[0] in self.plan.initializers:
            return _NEVER  # There is no producer to take over the output.
        if node.op_type == "Relu":
            return 0, math.inf
        bounds = [walk.attribute(node, "min", -math.inf), walk.attribute(node, "max", math.inf)]
        for side, name in enumerate(node.input[1:]):
            if name and (value := self.plan.constant(name)) is not None:
                bounds[side] = value.item()
            elif name:
                self.fixed = self.fixed or constant_names(self.plan.graph)
                if name not in self.fixed or node.output[0] not in self.plan.ranges:
                    return _NEVER
                # A computed but constant bound is at least as wide as what calibration saw.
                bounds[side] = self.plan.ranges[node.output[0]].range_value[side].item()
        return bounds[0], bounds[1]


def _clamps_alike(interval: Interval, levels: Levels | None) -> bool:
    return (
        levels is not None
        and levels.lowest >= interval[0] - levels.step
        and levels.highest <= interval[1] + levels.step
    )


def _find_intervals(plan: Plan) -> None:
    plan.state[DROPPED_CLAMPS.name] = _Clamps(plan)


def _remove_if_sound(proceed: Any, quantizer: Any, upstream_output_name: str, output_name: str) -> bool:
    if plan := root_plan(quantizer):
        clamps, params = plan.state[DROPPED_CLAMPS.name], quantizer.quantization_params.get(output_name)
        interval = clamps.intervals.get(plan.plain(output_name))
        if interval is not None and params is not None:
            is_quantized = {"Relu", "Clip"}.isdisjoint(quantizer.op_types_to_exclude_output_quantization)
            levels = levels_of(*(params.original[key] for key in ("scale", "zero_point", "quant_type")))
            # A subgraph reads a tensor before it is quantized, so for it nothing would clamp.
            is_captured = not clamps.captured.isdisjoint(map(plan.plain, (upstream_output_name, output_name)))
            if is_captured or not is_quantized or not _clamps_alike(interval, levels):
                log_change(DROPPED_CLAMPS, [f"the node that gives {plan.plain(output_name)!r}"])
                return False
    return bool(proceed(quantizer, upstream_output_name, output_name))


def _veto(plan: Plan, quantizer: Any, node: NodeProto) -> str | None:
    """The QOperator format drops these nodes whenever their input is quantized."""
    interval = plan.state[DROPPED_CLAMPS.name].intervals.get(plan.key(node))
    if plan.mode is not Mode.OPERATORS or interval is None or node.op_type not in ("Relu", "Clip"):
        return None
    if node.input[0] not in quantizer.quantized_value_map or quantizer.is_activation_symmetric:
        return None
    if _clamps_alike(interval, levels_so_far(quantizer, node.input[0])):
        return None
    return "quantization does not clamp as it does"


def _probe() -> bool:
    text = """g (float[2, 4] x) => (float[2, 4] y) <float lo = {2}, float hi = {6}> {
        h = MatMul(x, w)  y = Clip(h, lo, hi) }"""
    source = probing.model(text, w=(4, 4))
    return probing.differs(source, probing.static(source))


DROPPED_CLAMPS = Fix(
    name="dropped-clamps",
    fault="Relu and Clip are dropped where quantization does not clamp alike.",
    probe=_probe,
    cure=(
        Step(PLAN, _find_intervals),
        Step(VETO, _veto),
        Patch(seams.qdq("try_replacing_upstream_output", "upstream_output_name output_name"), _remove_if_sound),
    ),
)
