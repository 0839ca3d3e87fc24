"""Fixes for Relu, Clip and Pad, whose bounds or fill value may not match the range of the quantized tensor."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, numpy_helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.context import StateKey
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN, PLANNER, VETO, root_plan
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.constants import constant_names
from ortquant_fixes.patching.fix import Fix, Patch, Step
from ortquant_fixes.patching.runner import log_change

# --- The values that a quantized tensor can hold ---
# The fixes below compare these with the bounds of a Clip or the fill value of a Pad.


class QuantizedRange(NamedTuple):
    """Holds the lowest and the highest value that a quantized tensor can represent, and the step between its values."""

    lowest: float
    highest: float
    step: float


def levels_of(scale: Any, zero_point: Any, element_type: int) -> QuantizedRange | None:
    """Return the levels of a scale and a zero point, or None for float8, whose values are not evenly spaced."""
    limits = seams.upstream("quantization.quant_utils").ONNX_INT_TYPE_RANGE.get(element_type)
    if limits is None:
        return None
    step, zero = float(np.asarray(scale).item()), int(np.asarray(zero_point).item())
    return QuantizedRange((int(limits[0]) - zero) * step, (int(limits[1]) - zero) * step, step)


def levels_so_far(quantizer: Any, name: str) -> QuantizedRange | None:
    """Return the levels of a tensor that an ONNXQuantizer has quantized, or None if it has no single constant scale."""
    value = quantizer.quantized_value_map[name]
    scale, zero_point = map(quantizer.model.get_initializer, (value.scale_name, value.zp_name))
    if scale is None or math.prod(scale.dims) != 1:
        return None
    return levels_of(numpy_helper.to_array(scale), numpy_helper.to_array(zero_point), zero_point.data_type)


# --- dropped-clamps ---
# A Relu or Clip is removed only if quantization itself clips to the same interval.
#
# Upstream removes these nodes because a quantized tensor cannot leave its range anyway. But that range always includes
# 0, may be symmetric, and may belong to another tensor, so it can be wider than the node's interval.


Interval = tuple[float, float]
_NEVER: Interval = (math.inf, -math.inf)  # No range fits into it, so the node is kept.


class _Clamps:
    """Holds the interval to which each Relu and Clip limits its input, by the name of its output."""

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


_CLAMPS = StateKey[_Clamps]()


def _clamps_alike(interval: Interval, levels: QuantizedRange | None) -> bool:
    """Return whether the quantized range lies within the interval, to within one step."""
    return (
        levels is not None
        and levels.lowest >= interval[0] - levels.step
        and levels.highest <= interval[1] + levels.step
    )


def _find_intervals(plan: Plan) -> None:
    plan.state[_CLAMPS] = _Clamps(plan)


def _remove_clamp_if_redundant(proceed: Any, quantizer: Any, upstream_output_name: str, output_name: str) -> bool:
    if plan := root_plan(quantizer):
        clamps, params = plan.state[_CLAMPS], quantizer.quantization_params.get(output_name)
        interval = clamps.intervals.get(plan.plain(output_name))
        if interval is not None and params is not None:
            is_quantized = {"Relu", "Clip"}.isdisjoint(quantizer.op_types_to_exclude_output_quantization)
            levels = levels_of(*(params.original[key] for key in ("scale", "zero_point", "quant_type")))
            # A subgraph reads a tensor before it is quantized, so it would get unclipped values.
            is_captured = not clamps.captured.isdisjoint(map(plan.plain, (upstream_output_name, output_name)))
            if is_captured or not is_quantized or not _clamps_alike(interval, levels):
                log_change(DROPPED_CLAMPS, [f"the node that gives {plan.plain(output_name)!r}"])
                return False
    return bool(proceed(quantizer, upstream_output_name, output_name))


def _veto_dropping_clamp(plan: Plan, quantizer: Any, node: NodeProto) -> str | None:
    """Return why a Relu or Clip must stay float. The QOperator format removes it whenever its input is quantized."""
    interval = plan.state[_CLAMPS].intervals.get(plan.key(node))
    if plan.mode is not Mode.OPERATORS or interval is None or node.op_type not in ("Relu", "Clip"):
        return None
    if node.input[0] not in quantizer.quantized_value_map or quantizer.is_activation_symmetric:
        return None
    if _clamps_alike(interval, levels_so_far(quantizer, node.input[0])):
        return None
    return "its bounds are narrower than the quantized range of its input"


def _probe_dropped_clamps() -> bool:
    text = """g (float[2, 4] x) => (float[2, 4] y) <float lo = {2}, float hi = {6}> {
        h = MatMul(x, w)  y = Clip(h, lo, hi) }"""
    source = probing.model(text, w=(4, 4))
    return probing.differs(source, probing.static(source))


DROPPED_CLAMPS = Fix(
    name="dropped-clamps",
    fault="A Relu or Clip is removed even though the quantized range is wider than its bounds.",
    probe=_probe_dropped_clamps,
    cure=(
        Step(PLAN, _find_intervals),
        Step(VETO, _veto_dropping_clamp),
        Patch(
            seams.qdq("try_replacing_upstream_output", "upstream_output_name output_name"), _remove_clamp_if_redundant
        ),
    ),
)


# --- clamped-outputs ---
# Upstream gives the input of a Relu or Clip the range of that node's output, which is right only if nothing else reads
# the input. So an input that is also a graph output, or that a subgraph reads, keeps its own range.


def _keep_unclamped_ranges(proceed: Any, quantizer: Any) -> None:
    plan = root_plan(quantizer)
    if plan is None:
        proceed(quantizer)
        return
    # In QDQ a subgraph reads the tensor before it is quantized.
    observed = {value.name for value in plan.graph.output} if plan.mode is Mode.QDQ else walk.observed_names(plan.graph)
    clamped = {node.input[0] for node in plan.wanted if node.op_type in ("Relu", "Clip")}
    kept = {name: plan.ranges[name] for name in observed & clamped if name in plan.ranges}
    proceed(quantizer)
    log_change(CLAMPED_OUTPUTS, (f"the range of {name!r}" for name in kept if plan.ranges[name] is not kept[name]))
    plan.ranges.update(kept)


def _probe_clamped_outputs() -> bool:
    source = probing.model(
        "g (float[2, 4] x) => (float[2, 4] h, float[2, 4] y) { h = MatMul(x, w)  y = Relu(h) }", w=(4, 4)
    )
    return probing.differs(source, probing.static(source))


CLAMPED_OUTPUTS = Fix(
    name="clamped-outputs",
    fault="A graph output that a Relu or Clip also reads gets that node's narrower range, and is clipped.",
    probe=_probe_clamped_outputs,
    cure=(
        PLANNER,
        Patch(seams.ADJUST_RANGES, _keep_unclamped_ranges),
    ),
)


# --- pad-values ---
# In the QOperator format, a Pad stays float if its fill value cannot be represented at the scale of its input.

# The fill value of each Pad, by the name of its output. It is None if nodes compute it.
_FILL_VALUES = StateKey[dict[str, NDArray[Any] | None]]()


def _find_pad_values(plan: Plan) -> None:
    pads = (node for node in plan.wanted if node.op_type == "Pad" and walk.operand(node, 2))
    plan.state[_FILL_VALUES] = {plan.key(node): plan.constant(node.input[2]) for node in pads}


def _veto_pad(plan: Plan, quantizer: Any, node: NodeProto) -> str | None:
    values, done = plan.state[_FILL_VALUES], quantizer.quantized_value_map
    if plan.mode is not Mode.OPERATORS or plan.key(node) not in values or node.input[0] not in done:
        return None
    if walk.attribute(node, "mode", b"constant") != b"constant":
        node.input[2] = ""  # This mode ignores the value, and upstream would leave it float beside integers.
        return None
    if node.input[2] in done and quantizer.model.get_initializer(node.input[2]) is None:
        return "its fill value is computed, and already quantized for another node"
    value, levels = values[plan.key(node)], levels_so_far(quantizer, node.input[0])
    if value is None and node.input[2] in (quantizer.tensors_range or ()):
        value = np.array(quantizer.tensors_range[node.input[2]].range_value)
    if levels is None or value is None:
        return "its fill value, or the scale of its input, is not known"
    fits = levels.lowest - levels.step <= value.min() and value.max() <= levels.highest + levels.step
    return None if fits else "its fill value lies outside the range of its input"


def _probe_pad_values() -> bool:
    text = """g (float[2, 4] x) => (float[2, 5] y) <int64[4] pads = {0, 0, 0, 1}, float value = {50}> {
        h = MatMul(x, w)  y = Pad(h, pads, value) }"""
    source = probing.model(text, w=(4, 4))
    return probing.differs(source, probing.operators(source))


PAD_VALUES = Fix(
    name="pad-values",
    fault="A quantized Pad's fill value is clipped to the range of its input, or has the wrong type.",
    probe=_probe_pad_values,
    cure=(
        Step(PLAN, _find_pad_values),
        Step(VETO, _veto_pad),
    ),
)
