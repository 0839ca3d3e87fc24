"""Fixes for tensors whose scale is missing, or whose calibrated range gives a scale that cannot hold their values."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from onnx import NodeProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.context import StateKey
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN, VETO
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import keep_tensors_float, scaled_tensors
from ortquant_fixes.graph import dataflow, walk, weights
from ortquant_fixes.graph.constants import constant_names
from ortquant_fixes.graph.qdq import HEAVY
from ortquant_fixes.graph.types import is_scalable
from ortquant_fixes.patching.fix import Fix, Patch, Step
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.patching.selection import current

# --- unscalable-ranges ---
# A node stays float if no scale can be computed for one of its tensors. Either the tensor has no calibrated range, or
# it holds values that are infinite, NaN or near the limit of its type, as an attention mask does.


_NOT_FINITE = "a tensor is infinite, NaN or near its type's limit, as a mask is"
_NOT_CALIBRATED = "a tensor has no calibrated range"
_SCALE_LOOKUPS = seams.QUANTIZER.only("_get_quantization_params", "_make_tensor_scale_zp_initializers")
# For each node, by the name of its output, the tensors that have no range.
_UNCALIBRATED = StateKey[dict[str, list[str]]]()


def _keep_unscalable_float(plan: Plan) -> None:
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
    uncalibrated = plan.state[_UNCALIBRATED] = {}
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
    """Return why a node without ranges must stay float. This runs late, as a caller may add scales after `__init__`."""
    missing = plan.state[_UNCALIBRATED].get(plan.key(node))
    if not missing or current().foreign_in(_SCALE_LOOKUPS):
        return None
    supplied = quantizer.quantization_params or {}
    return None if all(name in supplied or plan.marked(name) in supplied for name in missing) else _NOT_CALIBRATED


def _probe_unscalable_ranges() -> bool:
    text = "g (float[2, 2] x) => (float[2, 2] y) { t = Add(x, mask)  y = Tanh(t) }"
    source = probing.model(text, mask=np.array([[0, -3.4e38], [0, 0]], np.float32))
    return probing.differs(source, probing.static(source))


UNSCALABLE_RANGES = Fix(
    name="unscalable-ranges",
    fault="A mask value near the float limit gives an infinite or huge scale, and the model outputs noise.",
    probe=_probe_unscalable_ranges,
    cure=(
        Step(PLAN, _keep_unscalable_float),
        Step(VETO, _veto_uncalibrated),
    ),
)


# --- unequal-concat ---
# A graph output that concatenates very different ranges stays float, because one scale would round the small part to
# almost nothing.
#
# That is why a quantized YOLO model detects nothing: its scores, from 0 to 1, are concatenated with boxes in pixels.


_FEWEST_LEVELS = 4  # With fewer, the error is about as large as the part's own spread.
_HEAD = dataflow.AllBut({*HEAVY, "Shape"})


def _loses_a_part(plan: Plan, node: NodeProto, steps: int, constants: set[str]) -> bool:
    """Return whether the Concat's output scale leaves one input only a few levels, while another input gets many."""
    ranges = [extremes for name in node.input if name not in constants and (extremes := plan.extremes(name))]
    if (joined := plan.extremes(node.output[0])) is None or len(ranges) < 2:
        return False
    step, widths = (max(joined[1], 0) - min(joined[0], 0)) / steps, [high - low for low, high in ranges]
    # If all inputs get few levels, the cause is a narrow integer type and not the Concat.
    return max(widths) > 8 * _FEWEST_LEVELS * step and any(0 < width < _FEWEST_LEVELS * step for width in widths)


def _keep_unequal_concats_float(plan: Plan) -> None:
    concats = [node for node in plan.all_nodes if walk.is_op(node, "Concat")]
    if not concats or not (steps := plan.request.activation_steps):
        return
    head, constants = (
        dataflow.upstream(plan.all_nodes, (value.name for value in plan.graph.output), _HEAD),
        constant_names(plan.graph),
    )
    unequal = [n.output[0] for n in concats if n.output[0] in head and _loses_a_part(plan, n, steps, constants)]
    joined = dataflow.downstream(plan.all_nodes, unequal, dataflow.MOVERS | {"Concat"})
    keep_tensors_float(plan, joined & head, "a Concat joins ranges so unequal that one scale would lose a part")


def _probe_unequal_concat() -> bool:
    text = """g (float[2, 4] x) => (float[2, 8] y) <float size = {640}> {
        scores = Sigmoid(x)  boxes = Mul(scores, size)  y = Concat<axis = 1>(boxes, scores) }"""
    source = probing.model(text)
    wanted, got = (probing.run(model, probing.samples(source)[0])[0] for model in (source, probing.static(source)))
    return bool(np.abs(wanted - got)[:, 4:].max() > 0.1)


UNEQUAL_CONCAT = Fix(
    name="unequal-concat",
    fault="A Concat of very different ranges, such as boxes and scores, rounds the smaller values to 0.",
    probe=_probe_unequal_concat,
    cure=(Step(PLAN, _keep_unequal_concats_float),),
    report="microsoft/onnxruntime#14233",
)


# --- borrowed-scales ---
# Some tensors share the scale of another, as the output of a Transpose shares that of its input. If the other tensor
# never gets a scale, upstream waits for it in an endless loop. Such a tensor stays float here.


def _drop_tensors_without_scale(proceed: Any, quantizer: Any) -> None:
    provided = set(quantizer.quantized_value_map)
    for name, info in list(quantizer.tensors_to_quantize.items()):
        if info.quant_para_provider and info.quant_para_provider.input_name in provided:
            provided.add(name)
        else:
            del quantizer.tensors_to_quantize[name]
            log_change(BORROWED_SCALES, [f"tensor {name!r}"])
    proceed(quantizer)


def _probe_borrowed_scales() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { h = Gemm(x, w, b)  t = Transpose(b)  y = Sub(h, t) }"
    source = probing.model(text, w=(4, 4), b=(4,))
    probing.calls(lambda: probing.static(source), "copy", most=10_000)  # Upstream copies its table in each round.
    return False


BORROWED_SCALES = Fix(
    name="borrowed-scales",
    fault="The QDQ quantizer loops forever if a tensor is to share the scale of another that never gets one.",
    probe=_probe_borrowed_scales,
    cure=(Patch(seams.qdq("_quantize_sharing_param_tensors"), _drop_tensors_without_scale),),
)


# --- converted-outputs ---
# Upstream looks up the readers of a tensor that has a `convert` override, and fails if no quantized node reads it, as
# with a graph output. Such a tensor gets an empty list of readers.


def _allow_no_readers(proceed: Any, quantizer: Any, tensor_name: str, *args: Any, **kwargs: Any) -> Any:
    quantizer.tensor_to_its_receiving_nodes.setdefault(tensor_name, [])
    return proceed(quantizer, tensor_name, *args, **kwargs)


def _probe_converted_outputs() -> bool:
    source, types = (
        probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4)),
        seams.upstream().QuantType,
    )
    overrides = {"y": [{"quant_type": types.QUInt8, "convert": {"quant_type": types.QInt8}}]}
    return probing.differs(source, probing.static(source, extra_options={"TensorQuantOverrides": overrides}))


CONVERTED_OUTPUTS = Fix(
    name="converted-outputs",
    fault="A `convert` override on an output raises KeyError.",
    releases=">=1.18,<1.19",
    probe=_probe_converted_outputs,
    cure=(Patch(seams.qdq("_add_qdq_ops_for_converted_activation", "tensor_name"), _allow_no_readers),),
)
