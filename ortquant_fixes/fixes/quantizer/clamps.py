"""A Relu or Clip is dropped only when quantization itself clamps to the same interval."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx import NodeProto, numpy_helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.quantizer.plan import Plan
from ortquant_fixes.fixes.quantizer.planning import PLAN, VETO, root_plan
from ortquant_fixes.fixes.quantizer.preparation import Mode
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import constant_names
from ortquant_fixes.patching.fix import Fix, Patch, Step

Interval = tuple[float, float]
_NEVER: Interval = (math.inf, -math.inf)


class _Clamps:
    """By the name of its output: each Relu's and Clip's interval, and each Pad's value."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.observed = plan, walk.observed_names(plan.graph)
        self.captured = {name for node in plan.graph.node for name in walk.captures(node)}
        self.fixed: set[str] | None = None
        self.intervals = {plan.key(n): self._interval(n) for n in plan.wanted if n.op_type in ("Relu", "Clip")}
        pads = (node for node in plan.wanted if node.op_type == "Pad" and walk.operand(node, 2))
        self.pad_values = {
            plan.key(n): plan.constant(n.input[2])
            for n in pads
            if walk.attribute(n, "mode", b"constant") == b"constant"
        }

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


def _representable(scale: Any, zero_point: Any, element_type: int) -> tuple[float, float, float] | None:
    """The lowest value, the highest, and the step. None for float8."""
    limits = probing.upstream("quantization.quant_utils").ONNX_INT_TYPE_RANGE.get(element_type)
    if limits is None:
        return None
    step, zero = float(np.asarray(scale).item()), int(np.asarray(zero_point).item())
    return (int(limits[0]) - zero) * step, (int(limits[1]) - zero) * step, step


def _clamps_alike(interval: Interval, grid: tuple[float, float, float] | None) -> bool:
    return grid is not None and grid[0] >= interval[0] - grid[2] and grid[1] <= interval[1] + grid[2]


def _survey(plan: Plan) -> None:
    if plan.mode is not Mode.DYNAMIC:
        plan.state[FIX.name] = _Clamps(plan)


def _keep_output_ranges(proceed: Any, quantizer: Any) -> None:
    """Upstream gives a Relu's input the range of its output, also when someone else reads that input."""
    plan = root_plan(quantizer)
    if plan is None or FIX.name not in plan.state:
        proceed(quantizer)
        return
    # In QDQ a subgraph reads the tensor before it is quantized.
    readers = {value.name for value in plan.graph.output} if plan.mode is Mode.QDQ else plan.state[FIX.name].observed
    clamped = {node.input[0] for node in plan.wanted if node.op_type in ("Relu", "Clip")}
    kept = {name: plan.ranges[name] for name in readers & clamped if name in plan.ranges}
    proceed(quantizer)
    plan.ranges.update(kept)


def _remove_if_sound(proceed: Any, quantizer: Any, upstream_output_name: str, output_name: str) -> bool:
    if plan := root_plan(quantizer):
        clamps, params = plan.state[FIX.name], quantizer.quantization_params.get(output_name)
        interval = clamps.intervals.get(plan.plain(output_name))
        if interval is not None and params is not None:
            is_quantized = {"Relu", "Clip"}.isdisjoint(quantizer.op_types_to_exclude_output_quantization)
            grid = _representable(*(params.original[key] for key in ("scale", "zero_point", "quant_type")))
            # A subgraph reads a tensor before it is quantized, so for it nothing would clamp.
            is_captured = not clamps.captured.isdisjoint(map(plan.plain, (upstream_output_name, output_name)))
            if is_captured or not is_quantized or not _clamps_alike(interval, grid):
                return False
    return bool(proceed(quantizer, upstream_output_name, output_name))


def _veto(plan: Plan, quantizer: Any, node: NodeProto) -> str | None:
    """The QOperator format drops these nodes, or quantizes the pad value, on the grid of their input."""
    if plan.mode is not Mode.OPERATORS or node.op_type not in ("Relu", "Clip", "Pad"):
        return None
    value, clamps = quantizer.quantized_value_map.get(node.input[0]), plan.state[FIX.name]
    if value is None or (quantizer.is_activation_symmetric and node.op_type != "Pad"):
        return None
    scale, zero_point = map(quantizer.model.get_initializer, (value.scale_name, value.zp_name))
    if scale is None or math.prod(scale.dims) != 1:
        return "its input has no single, constant scale"
    grid = _representable(numpy_helper.to_array(scale), numpy_helper.to_array(zero_point), zero_point.data_type)
    if node.op_type != "Pad":
        return (
            None if _clamps_alike(clamps.intervals[plan.key(node)], grid) else "quantization does not clamp as it does"
        )
    if plan.key(node) not in clamps.pad_values:
        return None
    if node.input[2] in quantizer.quantized_value_map and quantizer.model.get_initializer(node.input[2]) is None:
        return "its value is computed, and already quantized for another node"
    pad = clamps.pad_values[plan.key(node)]
    if pad is None and node.input[2] in (quantizer.tensors_range or ()):
        pad = np.array(quantizer.tensors_range[node.input[2]].range_value)
    fits = grid is not None and pad is not None and grid[0] - grid[2] <= pad.min() and pad.max() <= grid[1] + grid[2]
    return None if fits else "its value lies outside the range of its input"


def _probe() -> bool:
    text = """g (float[2, 4] x) => (float[2, 4] y) <float lo = {2}, float hi = {6}> {
        h = MatMul(x, w)  y = Clip(h, lo, hi) }"""
    source = probing.model(text, w=(4, 4))
    return probing.differs(source, probing.static(source))


FIX = Fix(
    name="clamps",
    fault="Relu and Clip are dropped where quantization does not clamp alike, or where others read their input.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    steps=(Step(PLAN, _survey), Step(VETO, _veto)),
    patches=(
        *(Patch(target, _keep_output_ranges) for target in seams.quantizers("adjust_tensor_ranges")),
        Patch(seams.qdq("try_replacing_upstream_output", "upstream_output_name output_name"), _remove_if_sound),
    ),
)
