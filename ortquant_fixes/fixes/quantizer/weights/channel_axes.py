"""A weight gets one scale where its kernel cannot take a scale per channel."""

from __future__ import annotations

from typing import Any

from onnx import NodeProto, TensorProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN, plan_of
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import Form, Role, bias_meets_scales, roles, takes_row_biases
from ortquant_fixes.patching.fix import Fix, Patch, Step
from ortquant_fixes.runtime.release import release_is


def _runs_in_integers(plan: Plan, index: int, rank: int) -> bool:
    """Whether a MatMul with such a weight meets an integer kernel. In QDQ it does only if a session fuses it."""
    if plan.mode is not Mode.QDQ:
        return True
    types = {plan.request.activation_type, plan.request.weight_type}
    if index == 0:
        return types == {TensorProto.UINT8} and release_is(">=1.20,<1.32")
    return rank > 2 and types <= {TensorProto.UINT8, TensorProto.INT8} and release_is("<1.32")


def _bias_fits(plan: Plan, node: NodeProto, channels: int) -> bool:
    """Whether upstream can combine the node's bias with that many scales."""
    dims = list(plan.initializers[node.input[2]].dims)
    if not bias_meets_scales(plan):
        return True
    takes_rows = takes_row_biases(plan) and dims[-1:] == [channels]
    return dims == [channels] or takes_rows or (channels == 1 and dims[:1] == [1])


def _obstacle(plan: Plan, node: NodeProto, index: int, found: dict[int, Role]) -> str | None:
    """Why the node's input `index` cannot have a scale per channel, or None if it can. `found` has the node's roles."""
    dims, quantizer = plan.initializers[node.input[index]].dims, plan.quantizer
    if plan.mode is Mode.QDQ and plan.opset < 13 and not quantizer.qdq_op_domain:
        return "the opset is older than 13"
    if plan.request.weight_type == TensorProto.FLOAT8E4M3FN and release_is("<1.20"):
        return "this release cannot write float8 channels"
    if node.op_type == "MatMul" and (index == 0 or len(dims) != 2):
        is_chosen = node.op_type in getattr(quantizer, "qdq_op_type_per_channel_support_to_axis", ())
        is_single = dims[found[index].axis or 0] == 1
        if not (is_chosen or is_single) and _runs_in_integers(plan, index, len(dims)):
            return "the kernel takes channels only in a matrix on the right"
    is_asymmetric = plan.mode is Mode.OPERATORS and plan.request.extra.get("WeightSymmetric") is False
    if node.op_type == "Conv" and is_asymmetric and release_is(">=1.20,<1.27"):
        return "QLinearConv takes only one zero point in this release"
    if 2 in found and not _bias_fits(plan, node, dims[found[index].axis or 0]):
        return "the bias does not have one value per channel of the weight"
    return None


def _choose(plan: Plan) -> None:
    if not plan.quantizer.per_channel:
        return
    for node in plan.wanted:
        found = roles(plan, node)
        for index, role in found.items():
            if role.form is Form.CHANNELS and (reason := _obstacle(plan, node, index, found)):
                plan.per_tensor_slots.add((plan.key(node), index))
                plan.state.setdefault(CHANNEL_AXES.name, []).append((node, index))
                plan.note(f"Quantized per tensor, not per channel, as {reason}", f"weight {node.input[index]!r}")


def _is_per_tensor(quantizer: Any, name: str) -> bool:
    plan = plan_of(quantizer)
    if plan is None or CHANNEL_AXES.name not in plan.state:
        return False
    slots = plan.state[CHANNEL_AXES.name]
    if isinstance(slots, list):  # The names are read only now, as later steps may give a node a copy of its weight.
        plan.state[CHANNEL_AXES.name] = {plan.plain(node.input[index]) for node, index in slots}
    return plan.plain(name) in plan.state[CHANNEL_AXES.name]


def _qdq_axis(proceed: Any, quantizer: Any, tensor_name: str, *args: Any, **kwargs: Any) -> Any:
    return (False, None) if _is_per_tensor(quantizer, tensor_name) else proceed(quantizer, tensor_name, *args, **kwargs)


def _operator_weight(
    proceed: Any, quantizer: Any, weight_name: str, weight_qType: int, channel_axis: int, *args: Any, **kwargs: Any
) -> Any:
    if _is_per_tensor(quantizer, weight_name):
        return quantizer.quantize_initializer(quantizer.model.get_initializer(weight_name), weight_qType, True)
    return proceed(quantizer, weight_name, weight_qType, channel_axis, *args, **kwargs)


def _probe() -> bool:
    source = probing.model("g (float[3, 2, 4] x) => (float[3, 2, 5] y) { y = MatMul(x, w) }", w=(3, 4, 5))
    return probing.differs(source, probing.dynamic(source, per_channel=True))


CHANNEL_AXES = Fix(
    name="channel-axes",
    fault="A batched MatMul or a grouped ConvTranspose gets per-channel scales that its kernel or bias cannot take.",
    probe=_probe,
    cure=(
        Step(PLAN, _choose),
        Patch(seams.qdq("is_tensor_per_channel", "tensor_name default_axis"), _qdq_axis),
        Patch(
            seams.operators("quantize_weight_per_channel", "weight_name weight_qType channel_axis"), _operator_weight
        ),
    ),
    report="microsoft/onnxruntime#25489",
)
