"""Fixes that keep a node in float because its integer kernel is missing, crashes or computes something else."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN, VETO
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import roles
from ortquant_fixes.fixes.hosts.sample_facts import (
    SAMPLE_FACTS,
    WATCH_SHORTCUTS,
    empty_tensors,
)
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.qdq import EIGHT_BITS
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.patching.foreign import is_foreign
from ortquant_fixes.runtime.release import release_is

# --- unsupported-nodes ---
# A node stays float if its quantized counterpart cannot express what it does.


_FUSED = ("Attention", "EmbedLayerNormalization")
_QATTENTION_ATTRIBUTES = {
    "num_heads",
    "unidirectional",
    "do_rotary",
    "past_present_share_buffer",
    "mask_filter_value",
    "scale",
}


def _uses_missing_feature(node: NodeProto) -> bool:
    """Return whether the node uses an input or an attribute that its quantized operator lacks."""
    op, attributes = node.op_type, {attribute.name for attribute in node.attribute}
    if op == "Attention":
        if "qkv_hidden_sizes" in attributes:
            return False  # Upstream itself leaves this one float.
        return not walk.operand(node, 2) or any(node.input[5:]) or not attributes <= _QATTENTION_ATTRIBUTES
    if op == "Resize":
        return bool(walk.attribute(node, "mode") == b"cubic")
    if op == "EmbedLayerNormalization":
        return any(node.input[8:])
    if op == "AveragePool":
        return "dilations" in attributes
    return op == "LSTM" and bool(walk.attribute(node, "layout", 0))


def _why_unsupported(plan: Plan, node: NodeProto) -> str | None:
    """Return the reason why a node cannot be quantized, or None if it can."""
    op, operator_class = node.op_type, plan.operator_class(node)
    if (operator_class and is_foreign(operator_class)) or not (onnx.defs.has(op) or op in _FUSED):
        return None  # The user has registered a class for it, which may support more.
    if plan.mode is Mode.QDQ:
        special = operator_class and not op.endswith("Normalization")
        return "it only shares its name with a standard operator" if special and not walk.is_op(node, op) else None
    has_expected_domain = node.domain == "com.microsoft" if op in _FUSED else walk.is_op(node, op)
    if not has_expected_domain:
        return "the quantizer takes it for another operator of that name"
    if not roles(plan, node):
        return None
    if _uses_missing_feature(node):
        return "the quantized operator lacks an input or attribute that it uses"
    if op == "Conv" and (bias := walk.operand(node, 2)):
        if plan.mode is Mode.DYNAMIC and node.input[1] not in plan.initializers:
            return "its weight is computed"
        if plan.mode is Mode.OPERATORS and bias not in plan.initializers:
            return "its bias is computed"
    return None


def _keep_unsupported_float(plan: Plan) -> None:
    for node in list(plan.wanted):
        if reason := _why_unsupported(plan, node):
            plan.keep_float(node, reason)


def _veto_computed_bias(plan: Plan, quantizer: Any, node: NodeProto) -> str | None:
    """Return why a Gemm with a computed bias must stay float, if other nodes share its inputs.

    Upstream leaves such a Gemm in float too, but only after it has recorded its inputs as quantized. The other nodes
    would then read integer tensors that do not exist.
    """
    if plan.mode is not Mode.OPERATORS or node.op_type != "Gemm" or is_foreign(plan.operator_class(node)):
        return None
    if not walk.operand(node, 2) or quantizer.is_input_a_initializer(node.input[2]):
        return None
    fresh = {
        name
        for name in node.input[:2]
        if name not in quantizer.quantized_value_map and plan.plain(name) not in plan.initializers
    }
    others = (other for other in plan.wanted if plan.key(other) != plan.key(node))
    return "its bias is computed" if fresh and any(not fresh.isdisjoint(other.input) for other in others) else None


def _veto_moved_activation(plan: Plan, quantizer: Any, node: NodeProto) -> str | None:
    """Return why a Transpose must stay float in dynamic quantization before 1.21.

    Those releases crash when they dequantize a tensor whose scale is computed at run time.
    """
    if plan.mode is not Mode.DYNAMIC or node.op_type != "Transpose" or release_is(">=1.21"):
        return None
    if node.input[0] not in quantizer.quantized_value_map or plan.plain(node.input[0]) in plan.initializers:
        return None
    name, wanted = plan.key(node), {plan.key(other) for other in plan.wanted}
    for reader in plan.all_nodes:
        takes_integers = plan.key(reader) in wanted and reader.op_type in ("MatMul", "Conv")
        if reader.op_type == "MatMul" and quantizer.q_matmul_const_b_only:
            takes_integers = takes_integers and plan.plain(reader.input[1]) in plan.initializers
        if not takes_integers and name in map(plan.plain, walk.reads(reader)):
            return "its result is read as floats"
    return "its result is read as floats" if name in (plan.plain(value.name) for value in plan.graph.output) else None


def _probe_unsupported_nodes() -> bool:
    text = "g (float[1, 1, 3, 3] x, float[1, 1, 1, 1] w) => (float[1, 1, 3, 3] y) { y = Conv(x, w, b) }"
    source = probing.model(text, b=(1,))
    return probing.differs(source, probing.dynamic(source))


UNSUPPORTED_NODES = Fix(
    name="unsupported-nodes",
    fault="A node without a quantized equivalent, such as a Conv with a computed weight, crashes the quantizer or "
    "gives wrong results.",
    probe=_probe_unsupported_nodes,
    cure=(Step(PLAN, _keep_unsupported_float), Step(VETO, _veto_computed_bias), Step(VETO, _veto_moved_activation)),
)


# --- empty-tensors ---
# An Add, Mul or Softmax stays float if its result can be empty.
#
# On two or more threads, QLinearAdd and QLinearMul crash the process on many empty tensors. Before 1.32, QLinearSoftmax
# fails on all of them.


_SELECTING = ("NonZero", "Compress", "NonMaxSuppression")  # They may find nothing, even if no sample shows it.
_KEEPS_EMPTY = (dataflow.ARITHMETIC - {"Concat"}) | {"Gather", "GatherND", "GatherElements", "Where", "Exp", "Log"}
_KEEPS_EMPTY |= {"Relu", "Sigmoid", "Tanh", "Sqrt", "Pow", "Softmax"}


def _maybe_empty(plan: Plan) -> set[str]:
    """Return the tensors that were empty in a sample, or that come from an operator that may select nothing."""
    seen = {*empty_tensors(plan), *(name for name in plan.ranges if 0 in (plan.dims(name) or ()))}
    selected = [node.output[0] for node in plan.all_nodes if walk.is_op(node, *_SELECTING)]
    found = dataflow.downstream(plan.all_nodes, seen, _KEEPS_EMPTY)
    found |= dataflow.downstream(plan.all_nodes, selected, _KEEPS_EMPTY | {"MatMul", "Gemm"})
    return {name for name in found if not all(isinstance(size, int) and size for size in plan.dims(name) or [None])}


def _has_faulty_kernel(plan: Plan, node: NodeProto) -> bool:
    if not walk.is_op(node, "Add", "Mul"):
        return walk.is_op(node, "Softmax") and release_is("<1.32")
    # The kernels work if both operands end in an axis of several elements, as with a bias.
    shapes = (plan.initializers[name].dims if name in plan.initializers else plan.dims(name) for name in node.input)
    return not all(dims and isinstance(dims[-1], int) and dims[-1] > 1 for dims in shapes)


def _keep_empty_results_float(plan: Plan) -> None:
    if plan.mode is Mode.DYNAMIC or plan.request.activation_type not in EIGHT_BITS or not (empty := _maybe_empty(plan)):
        return
    wanted = {plan.key(node) for node in plan.wanted}
    scaled = {name for node in plan.wanted for name in (*node.input, *node.output)}

    def gets_kernel(node: NodeProto) -> bool:
        """Return whether the node runs in integers. A session also fuses a float node with Q/DQ pairs all around it."""
        is_surrounded = plan.mode is Mode.QDQ and scaled.issuperset([*node.input, *node.output])
        return plan.is_float(node.output[0]) and (plan.key(node) in wanted or is_surrounded)

    nodes = [node for node in plan.all_nodes if node.output[0] in empty and _has_faulty_kernel(plan, node)]
    plan.avoid_kernel(list(filter(gets_kernel, nodes)), "its integer kernel crashes on an empty tensor")


def _probe_empty_tensors() -> bool:
    """Inspect the quantized graph instead of running it, which would crash the process."""
    text = """g (float[8] x) => (float[N] y) <float half = {0.5}> {
        keep = Greater(x, half)  found = Compress(x, keep)  y = Mul(found, half) }"""
    result = probing.operators(probing.model(text), feeds=[{"x": np.arange(8, dtype=np.float32)}])
    return not probing.lacks(result, "QLinearMul")


EMPTY_TENSORS = Fix(
    name="empty-tensors",
    fault="On an empty tensor, a quantized Add or Mul crashes the process, and a quantized Softmax fails.",
    probe=_probe_empty_tensors,
    cure=(SAMPLE_FACTS, WATCH_SHORTCUTS, Step(PLAN, _keep_empty_results_float)),
)


# --- short-windows ---
# An AveragePool stays float if it counts padding and `ceil_mode` makes its last window extend past the input. The float
# kernel divides that window's sum by the number of elements it covers, but the integer kernel by the whole window's
# size.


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


def _keep_overhanging_pools_float(plan: Plan) -> None:
    # At older opsets, releases before 1.29 have a float kernel that divides alike.
    kernels_differ = plan.opset >= 19 or release_is(">=1.29")
    if plan.mode is not Mode.DYNAMIC and plan.request.activation_type in EIGHT_BITS and kernels_differ:
        pools = (node for node in plan.all_nodes if walk.is_op(node, "AveragePool"))
        counting = (n for n in pools if walk.attribute(n, "ceil_mode") and walk.attribute(n, "count_include_pad"))
        overhanging = [node for node in counting if plan.request.wants(node) and _may_overhang(plan, node)]
        plan.avoid_kernel(overhanging, "the integer AveragePool divides a short last window wrongly")


def _probe_short_windows() -> bool:
    text = """g (float[1, 2, 3] x) => (float[1, 2, 2] y) { c = Conv(x, w)
        y = AveragePool<kernel_shape = [2], strides = [2], ceil_mode = 1, count_include_pad = 1>(c) }"""
    source = probing.model(text, 19, 9, w=(2, 2, 1))
    return probing.differs(source, probing.operators(source), optimize=True)


SHORT_WINDOWS = Fix(
    name="short-windows",
    fault="With `ceil_mode` and `count_include_pad`, a quantized AveragePool is wrong in its last window.",
    releases=">=1.21",
    probe=_probe_short_windows,
    cure=(Step(PLAN, _keep_overhanging_pools_float),),
)
