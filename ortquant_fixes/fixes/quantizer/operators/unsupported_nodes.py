"""A node that its quantized counterpart cannot express stays float."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN, VETO
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import roles
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.patching.foreign import is_foreign
from ortquant_fixes.runtime.release import release_is

_FUSED = ("Attention", "EmbedLayerNormalization")
_QATTENTION_ATTRIBUTES = {
    "num_heads",
    "unidirectional",
    "do_rotary",
    "past_present_share_buffer",
    "mask_filter_value",
    "scale",
}


def _loses_something(node: NodeProto) -> bool:
    """Whether the quantized operator lacks an input or attribute that the node uses."""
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


def _reason(plan: Plan, node: NodeProto) -> str | None:
    op, operator_class = node.op_type, plan.operator_class(node)
    if (operator_class and is_foreign(operator_class)) or not (onnx.defs.has(op) or op in _FUSED):
        return None  # Whoever registered a class for it knows what that can do.
    if plan.mode is Mode.QDQ:
        special = operator_class and not op.endswith("Normalization")
        return "it only shares its name with a standard operator" if special and not walk.is_op(node, op) else None
    has_expected_domain = node.domain == "com.microsoft" if op in _FUSED else walk.is_op(node, op)
    if not has_expected_domain:
        return "the quantizer takes it for another operator of that name"
    if not roles(plan, node):
        return None
    if _loses_something(node):
        return "the quantized operator lacks an input or attribute that it uses"
    if op == "Conv" and (bias := walk.operand(node, 2)):
        if plan.mode is Mode.DYNAMIC and node.input[1] not in plan.initializers:
            return "its weight is computed"
        if plan.mode is Mode.OPERATORS and bias not in plan.initializers:
            return "its bias is computed"
    return None


def _keep_float(plan: Plan) -> None:
    for node in list(plan.wanted):
        if reason := _reason(plan, node):
            plan.keep_float(node, reason)


def _veto_computed_bias(plan: Plan, quantizer: Any, node: NodeProto) -> str | None:
    """Upstream leaves such a Gemm in float too, but only after it has promised its operands' other readers integers."""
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
    """Old releases crash when they turn a tensor with a computed scale back into floats."""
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


def _probe() -> bool:
    text = "g (float[1, 1, 3, 3] x, float[1, 1, 1, 1] w) => (float[1, 1, 3, 3] y) { y = Conv(x, w, b) }"
    source = probing.model(text, b=(1,))
    return probing.differs(source, probing.dynamic(source))


UNSUPPORTED_NODES = Fix(
    name="unsupported-nodes",
    fault="A node that has no quantized form, such as a Conv with a computed operand, crashes it or comes out wrong.",
    probe=_probe,
    cure=(Step(PLAN, _keep_float), Step(VETO, _veto_computed_bias), Step(VETO, _veto_moved_activation)),
)
