"""Fixes for Softmax: masked attention scores, small probabilities, and faults of the integer kernel."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN, PLANNER, root_plan
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import keep_tensors_float
from ortquant_fixes.graph import dataflow, walk, weights
from ortquant_fixes.graph.edit import set_attribute
from ortquant_fixes.graph.qdq import EIGHT_BITS
from ortquant_fixes.graph.types import FLOAT_TYPES, dims_of
from ortquant_fixes.patching.fix import Fix, Patch, Step

# --- masked-scores ---
# Attention scores stay float from the node that applies a mask up to the Softmax that reads them.
#
# A mask value of -10000 makes one quantization step larger than all real scores. If no calibration sample is padded,
# the range lacks the mask value instead, and the mask is then clipped away. So masks are found from the model's
# constants as well as from the samples.


_LEAST_MASK = 1000
_MASK_OPERATORS = dataflow.MOVERS | {
    "Add",
    "Sub",
    "Mul",
    "Neg",
    "Where",
    "Min",
    "Max",
    "Sum",
    "Concat",
    "Trilu",
    "Gather",
}


def _masks(plan: Plan, candidates: set[str], least: float) -> set[str]:
    """Return the constants and graph inputs among the candidates that hold a value of at least `least` in magnitude."""
    found = set()
    for name in filter(plan.is_float, candidates):
        if (values := plan.constant(name)) is not None and np.abs(values).max(initial=0) >= least:
            found.add(name)
    for node in plan.all_nodes:
        value = walk.attribute(node, "value") if walk.is_op(node, "ConstantOfShape") else None
        if value is not None and value.data_type in FLOAT_TYPES and abs(weights.to_array(value).item()) >= least:
            found.add(node.output[0])
    for value in plan.graph.input:
        if (extremes := plan.extremes(value.name)) and extremes[0] <= -least and extremes[1] < -extremes[0] / 100:
            found.add(value.name)
    return found & candidates


def _keep_masked_scores_float(plan: Plan) -> None:
    scores = [node.input[0] for node in plan.all_nodes if walk.is_op(node, "Softmax", "LogSoftmax")]
    if scores and (steps := plan.request.activation_steps):
        before = dataflow.upstream(plan.all_nodes, scores, _MASK_OPERATORS | {"Div"})
        masks = _masks(plan, before, max(_LEAST_MASK, steps))  # With 16 bits, the steps are fine enough for -10000.
        applied = dataflow.downstream(plan.all_nodes, masks, _MASK_OPERATORS)
        divided = (node.output[0] for node in plan.all_nodes if node.op_type == "Div" and node.input[0] in applied)
        masked = dataflow.downstream(plan.all_nodes, {*applied, *divided}, _MASK_OPERATORS) & before
        # Without padding in the samples, what the mask is computed from may have been all zeros too.
        masked |= {name for name in before if masks and plan.extremes(name) == (0, 0)}
        keep_tensors_float(plan, masked, "an attention mask would make all other scores round to one value")


def _probe_masked_scores() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { t = Add(x, mask)  y = Softmax(t) }"
    source = probing.model(text, mask=np.array([0, 0, 0, -10000], np.float32))
    return probing.differs(source, probing.static(source))


MASKED_SCORES = Fix(
    name="masked-scores",
    fault="An attention mask of -10000 or -1e9 rounds all real scores to one value.",
    probe=_probe_masked_scores,
    cure=(Step(PLAN, _keep_masked_scores_float),),
)


# --- small-probabilities ---
# Probabilities stay float where quantization would round the small ones to 0 and that matters.
#
# Upstream gives a Softmax's output steps of 1/255 whatever its values are. Over thousands of classes nearly all
# probabilities then round to 0, and a Log after it turns each 0 into minus infinity.


_BEFORE_A_LOG = dataflow.MOVERS | {"Add", "Clip", "Max"}  # As in log(p + 1e-9).
_LEAST_SIGNAL_TO_NOISE = 4  # A signal less than this many times its error is useless.


def _is_lost_in_noise(plan: Plan, node: NodeProto, step: float) -> bool:
    """Return whether rounding would destroy a Softmax's output.

    That is so if the mean probability is less than one step, and the rounding errors of a row together come near the
    largest probability in the samples.
    """
    if (extremes := plan.extremes(node.output[0])) is None or extremes[1] <= 0:
        return False
    known = [size for size in plan.softmax_dims(node) or () if isinstance(size, int)]
    length = max(math.prod(known), 1 / extremes[1])  # A dynamic axis has at least that length.
    return length * step > 1 and extremes[1] < _LEAST_SIGNAL_TO_NOISE * step * math.sqrt(length / 12)


def _rounds_to_zero(plan: Plan, name: str, steps: int) -> bool:
    extremes = plan.extremes(name)
    return extremes is not None and 0 <= extremes[0] < extremes[1] / steps


def _keep_small_probabilities_float(plan: Plan) -> None:
    if not (steps := plan.request.activation_steps):
        return
    long = [
        node.output[0]
        for node in plan.wanted
        if walk.is_op(node, "Softmax") and _is_lost_in_noise(plan, node, 1 / steps)
    ]
    keep_tensors_float(
        plan, dataflow.downstream(plan.all_nodes, long, dataflow.MOVERS), "most probabilities would round to 0"
    )
    logged = [node.input[0] for node in plan.all_nodes if walk.is_op(node, "Log")]
    # Where a constant lifts the values clear of 0, as in log(1 + x), rounding does no harm.
    logged = [name for name in logged if name not in plan.ranges or _rounds_to_zero(plan, name, steps)]
    at_risk = (
        name for name in dataflow.upstream(plan.all_nodes, logged, _BEFORE_A_LOG) if _rounds_to_zero(plan, name, steps)
    )
    keep_tensors_float(plan, at_risk, "a Log would get values that are rounded to 0")


def _probe_small_probabilities() -> bool:
    source = probing.model("g (float[2, 4000] x) => (float[2, 4000] y) { y = Softmax(x) }")
    return probing.differs(source, probing.static(source))


SMALL_PROBABILITIES = Fix(
    name="small-probabilities",
    fault="The probabilities of a long Softmax, or of one before a Log, round to 0.",
    probe=_probe_small_probabilities,
    cure=(Step(PLAN, _keep_small_probabilities_float),),
)


# --- one-class-softmax ---
# Over an axis of length 1 a Softmax gives 1, but the integer kernel gives 0. So a Softmax stays float if its axis can
# have that length.


def _may_have_one_class(plan: Plan, node: NodeProto) -> bool:
    """Return whether the Softmax's axis can have length 1. If shape inference found no size, the samples decide."""
    dims = plan.softmax_dims(node) or [None]
    if any(isinstance(size, int) and size != 1 for size in dims):
        return False
    is_unknown = any(size is None or str(size).startswith("unk__") for size in dims)
    return not is_unknown or (plan.extremes(node.output[0]) or (0, 0))[1] >= 1


def _keep_one_class_float(plan: Plan) -> None:
    if plan.mode is not Mode.DYNAMIC and plan.request.activation_type in EIGHT_BITS:
        softmaxes = [node for node in plan.wanted if walk.is_op(node, "Softmax") and _may_have_one_class(plan, node)]
        plan.avoid_kernel(softmaxes, "the integer Softmax gives 0 over an axis of length 1")


def _probe_one_class_softmax() -> bool:
    source = probing.model("g (float[4, 1] x) => (float[4, 1] y) { y = Softmax(x) }")
    return probing.differs(source, probing.operators(source))


ONE_CLASS_SOFTMAX = Fix(
    name="one-class-softmax",
    fault="A quantized Softmax over an axis of length 1 gives 0 instead of 1.",
    releases=">=1.18,<1.32",
    probe=_probe_one_class_softmax,
    cure=(Step(PLAN, _keep_one_class_float),),
)


# --- sure-softmax ---
# The int8 kernel turns a probability of 1 into 0, so a Softmax whose output comes close to 1 stays float.


_CONFIDENT = 0.9  # Where the samples reach this, other inputs will come closer to 1.


def _keep_confident_softmax_float(plan: Plan) -> None:
    if plan.mode is Mode.OPERATORS and plan.request.activation_type == TensorProto.INT8:
        softmaxes = (node for node in plan.wanted if walk.is_op(node, "Softmax"))
        sure = [node for node in softmaxes if (plan.extremes(node.output[0]) or (0, 0))[1] > _CONFIDENT]
        plan.avoid_kernel(sure, "the int8 Softmax turns a probability of 1 into 0")


def _probe_sure_softmax() -> bool:
    source = probing.model(
        "g (float[2, 2] x) => (float[2, 2] y) { t = Add(x, b)  y = Softmax(t) }", b=np.array([20, 0], np.float32)
    )
    signed = seams.upstream().QuantType.QInt8
    return probing.differs(source, probing.operators(source, activation_type=signed, weight_type=signed))


SURE_SOFTMAX = Fix(
    name="sure-softmax",
    fault="In the QOperator format, an int8 Softmax turns a probability of 1 into 0.",
    releases=">=1.18,<1.29",
    probe=_probe_sure_softmax,
    cure=(Step(PLAN, _keep_confident_softmax_float),),
)


# --- softmax-axis ---
# Before opset 13 the default `axis` of a Softmax is 1, but that of QLinearSoftmax is the last axis. So the attribute is
# set explicitly.


def _set_default_axis(plan: Plan) -> None:
    if plan.mode is not Mode.OPERATORS or plan.opset >= 13:
        return
    for node in plan.wanted:
        if walk.is_op(node, "Softmax") and walk.attribute(node, "axis") is None:
            annotation = plan.quantizer.value_infos.get(node.input[0])
            if annotation is None or len(dims_of(annotation.type) or ()) != 2:
                set_attribute(node, "axis", 1)


def _probe_softmax_axis() -> bool:
    source = probing.model("g (float[2, 2, 2] x) => (float[2, 2, 2] y) { y = Softmax(x) }", 12)
    return probing.differs(source, probing.operators(source))


SOFTMAX_AXIS = Fix(
    name="softmax-axis",
    fault="In the QOperator format a Softmax of opset 12 or older loses its default axis.",
    probe=_probe_softmax_axis,
    cure=(Step(PLAN, _set_default_axis),),
)


# --- skipped-softmax ---
# Upstream sets the range of every Softmax to [0, 1], and before 1.20 it raises if one of them was not calibrated. So
# each of those gets a placeholder range while upstream does that.


def _with_placeholder_ranges(proceed: Any, quantizer: Any) -> None:
    plan = root_plan(quantizer)
    if plan is None or quantizer.tensors_range is None:
        proceed(quantizer)
        return
    missing = {node.output[0] for node in plan.graph.node if node.op_type == "Softmax"} - plan.ranges.keys()
    plan.ranges.update(dict.fromkeys(missing))
    try:
        proceed(quantizer)
    finally:
        for name in missing:
            del plan.ranges[name]


def _probe_skipped_softmax() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { h = MatMul(x, w)  y = Softmax(h) }"
    source = probing.model(text, w=(4, 4))
    return probing.differs(source, probing.static(source, op_types_to_quantize=["MatMul"]))


SKIPPED_SOFTMAX = Fix(
    name="skipped-softmax",
    fault="Static quantization crashes on a Softmax that `op_types_to_quantize` leaves out.",
    releases=">=1.18,<1.20",
    probe=_probe_skipped_softmax,
    cure=(PLANNER, Patch(seams.ADJUST_RANGES, _with_placeholder_ranges)),
)
