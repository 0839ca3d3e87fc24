"""Fixes for weights whose kernel cannot take their granularity (per channel, per block) or their integer type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.context import StateKey, swapped
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN, plan_of, root_plan
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import Form, Role, bias_meets_scales, has_bias, roles, takes_row_biases
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Patch, Step
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.patching.selection import bind
from ortquant_fixes.runtime.release import release_is

# --- channel-axes ---
# With `per_channel`, a weight is still quantized per tensor if its kernel or its bias cannot take a scale per channel.

_PER_TENSOR_INPUTS = StateKey[list[tuple[NodeProto, int]]]()
_PER_TENSOR_NAMES = StateKey[set[str]]()


def _runs_in_integers(plan: Plan, index: int, rank: int) -> bool:
    """Return whether a MatMul with such a weight runs in an integer kernel. In QDQ, the session must fuse it first."""
    if plan.mode is not Mode.QDQ:
        return True
    types = {plan.request.activation_type, plan.request.weight_type}
    if index == 0:
        return types == {TensorProto.UINT8} and release_is(">=1.20,<1.32")
    return rank > 2 and types <= {TensorProto.UINT8, TensorProto.INT8} and release_is("<1.32")


def _bias_fits(plan: Plan, node: NodeProto, channels: int) -> bool:
    """Return whether upstream can quantize the node's bias with a scale for each of that many channels."""
    dims = list(plan.initializers[node.input[2]].dims)
    if not bias_meets_scales(plan):
        return True
    takes_rows = takes_row_biases(plan) and dims[-1:] == [channels]
    return dims == [channels] or takes_rows or (channels == 1 and dims[:1] == [1])


def _why_not_per_channel(plan: Plan, node: NodeProto, index: int, found: dict[int, Role]) -> str | None:
    """Return why the node's input `index` cannot have a scale per channel, or None. `found` holds the node's roles."""
    dims, quantizer = plan.initializers[node.input[index]].dims, plan.quantizer
    if plan.mode is Mode.QDQ and plan.opset < 13 and not quantizer.qdq_op_domain:
        return "the opset is older than 13"
    if plan.request.weight_type == TensorProto.FLOAT8E4M3FN and release_is("<1.20"):
        return "this release cannot write per-channel float8"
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


def _choose_per_tensor_weights(plan: Plan) -> None:
    if not plan.quantizer.per_channel:
        return
    for node in plan.wanted:
        found = roles(plan, node)
        for index, role in found.items():
            if role.form is Form.CHANNELS and (reason := _why_not_per_channel(plan, node, index, found)):
                plan.per_tensor_slots.add((plan.key(node), index))
                plan.state.setdefault(_PER_TENSOR_INPUTS, []).append((node, index))
                plan.note(f"Quantized per tensor, not per channel, as {reason}", f"weight {node.input[index]!r}")


def _is_per_tensor(quantizer: Any, name: str) -> bool:
    plan = plan_of(quantizer)
    if plan is None or not (inputs := plan.state.get(_PER_TENSOR_INPUTS)):
        return False
    # The names are read only now, because later steps may give a node a copy of its weight.
    if plan.state.get(_PER_TENSOR_NAMES) is None:
        plan.state[_PER_TENSOR_NAMES] = {plan.plain(node.input[index]) for node, index in inputs}
    return plan.plain(name) in plan.state[_PER_TENSOR_NAMES]


def _qdq_axis(proceed: Any, quantizer: Any, tensor_name: str, *args: Any, **kwargs: Any) -> Any:
    return (False, None) if _is_per_tensor(quantizer, tensor_name) else proceed(quantizer, tensor_name, *args, **kwargs)


def _quantize_operator_weight(
    proceed: Any, quantizer: Any, weight_name: str, weight_qType: int, channel_axis: int, *args: Any, **kwargs: Any
) -> Any:
    if _is_per_tensor(quantizer, weight_name):
        return quantizer.quantize_initializer(quantizer.model.get_initializer(weight_name), weight_qType, True)
    return proceed(quantizer, weight_name, weight_qType, channel_axis, *args, **kwargs)


def _probe_channel_axes() -> bool:
    source = probing.model("g (float[3, 2, 4] x) => (float[3, 2, 5] y) { y = MatMul(x, w) }", w=(3, 4, 5))
    return probing.differs(source, probing.dynamic(source, per_channel=True))


CHANNEL_AXES = Fix(
    name="channel-axes",
    fault="A batched MatMul or a grouped ConvTranspose gets per-channel scales that its kernel or bias cannot take.",
    probe=_probe_channel_axes,
    cure=(
        Step(PLAN, _choose_per_tensor_weights),
        Patch(seams.qdq("is_tensor_per_channel", "tensor_name default_axis"), _qdq_axis),
        Patch(
            seams.operators("quantize_weight_per_channel", "weight_name weight_qType channel_axis"),
            _quantize_operator_weight,
        ),
    ),
    report="microsoft/onnxruntime#25489",
)


# --- block-weights ---
# Upstream supports `BlockSize` only for matrices that are quantized to integers. Any other weight gets the scales that
# it would get without that option. The bias of a layer with blockwise scales stays float, because no single scale fits
# it.

_WEIGHTS_WITH_FLOAT_BIAS = StateKey[set[str]]()


def _takes_blocks(quantizer: Any, name: str) -> bool:
    weight = quantizer.model.get_initializer(name)
    return weight is not None and len(weight.dims) == 2 and quantizer.weight_qType != TensorProto.FLOAT8E4M3FN


def _block_parameters(proceed: Any, quantizer: Any) -> Any:
    """Compute the scales of matrices with blocks, and those of all other initializers without."""
    if not quantizer.block_size:
        return proceed(quantizer)
    matrices = {name: info for name, info in quantizer.tensors_to_quantize.items() if _takes_blocks(quantizer, name)}
    others = {name: info for name, info in quantizer.tensors_to_quantize.items() if name not in matrices}
    if plan := root_plan(quantizer):
        for name, info in others.items():
            if info.tensor_type.name == "WEIGHT" and quantizer.model.get_initializer(name) is not None:
                log_change(BLOCK_WEIGHTS, [f"weight {plan.plain(name)!r}"])
                plan.note("Quantized without blocks, which only integer matrices take", f"weight {name!r}")
    with swapped(quantizer, tensors_to_quantize=matrices):
        blocked = proceed(quantizer)
    with swapped(quantizer, tensors_to_quantize=others, block_size=0):
        return blocked | proceed(quantizer)


def _find_unscalable_biases(plan: Plan) -> None:
    """Record the blockwise weights whose layer's bias must stay float."""
    size = getattr(plan.quantizer, "block_size", 0)
    found = plan.state[_WEIGHTS_WITH_FLOAT_BIAS] = set()
    for node in plan.wanted:
        if size and has_bias(roles(plan, node)) and _takes_blocks(plan.quantizer, node.input[1]):
            rows, columns = plan.initializers[node.input[1]].dims
            # One block along the rows is a scale per column, which a bias can take.
            is_per_column = rows <= size and not walk.attribute(node, "transB", 0) and not plan.request.per_channel
            if not is_per_column or plan.initializers[node.input[2]].dims != [columns]:
                found.add(node.input[1])


def _keep_bias_float(
    proceed: Any,
    quantizer: Any,
    node_name: str,
    bias_name: str,
    input_name: str,
    weight_name: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    plan = root_plan(quantizer)
    if plan is None or plan.plain(weight_name) not in plan.state[_WEIGHTS_WITH_FLOAT_BIAS]:
        proceed(quantizer, node_name, bias_name, input_name, weight_name, *args, **kwargs)


def _probe_block_weights() -> bool:
    text = "g (float[2, 8] x) => (float[2, 8] y) { n = LayerNormalization(x, gain)  y = Gemm(n, w, b) }"
    source = probing.model(text, 21, 10, gain=(8,), w=(8, 8), b=(8,))
    return probing.differs(source, probing.static(source, extra_options={"BlockSize": 4}))


BLOCK_WEIGHTS = Fix(
    name="block-weights",
    fault="`BlockSize` crashes on a weight that is not a matrix, and on a bias.",
    releases=">=1.27",
    probe=_probe_block_weights,
    cure=(
        Step(PLAN, _find_unscalable_biases),
        Patch(seams.qdq("_calc_initializer_quant_params"), _block_parameters),
        Patch(seams.qdq("quantize_bias_tensor", "node_name bias_name input_name weight_name"), _keep_bias_float),
    ),
)


# --- conv-integer ---
# Before 1.24, the CPU has a ConvInteger kernel only for uint8 weights, but `quantize_dynamic` defaults to int8. So the
# weights of Conv nodes are quantized to uint8.

_UINT8_WEIGHTS = StateKey[set[str]]()


def _find_conv_weights(plan: Plan) -> None:
    found = plan.state[_UINT8_WEIGHTS] = set()
    if plan.mode is Mode.DYNAMIC and plan.quantizer.weight_qType == TensorProto.INT8:
        for name in (node.input[1] for node in plan.wanted if node.op_type == "Conv"):
            if plan.float_initializer(name) and name not in plan.overrides:
                found.add(name)
                plan.note("Quantized to uint8, as this onnxruntime has no ConvInteger for int8", f"weight {name!r}")


def _use_uint8(proceed: Any, quantizer: Any, weight: TensorProto, qType: int, *args: Any, **kwargs: Any) -> Any:
    plan = plan_of(quantizer)
    is_for_conv = plan and plan.plain(weight.name) in plan.state[_UINT8_WEIGHTS]
    return proceed(quantizer, weight, TensorProto.UINT8 if is_for_conv else qType, *args, **kwargs)


def _probe_conv_integer() -> bool:
    source = probing.model("g (float[1, 2, 3, 3] x) => (float[1, 2, 3, 3] y) { y = Conv(x, w) }", w=(2, 2, 1, 1))
    return probing.differs(source, probing.dynamic(source, weight_type=seams.upstream().QuantType.QInt8))


CONV_INTEGER = Fix(
    name="conv-integer",
    fault="Dynamic quantization with its default int8 weights writes a ConvInteger that no CPU kernel runs.",
    releases=">=1.18,<1.24",
    probe=_probe_conv_integer,
    cure=(Step(PLAN, _find_conv_weights), Patch(seams.operators("quantize_initializer", "weight qType"), _use_uint8)),
    report="microsoft/onnxruntime#15888",
)


# --- Using 7 bits where upstream turns uint8 into int8 ---
# People ask for uint8 weights because full-range int8 weights saturate the kernels of x86 processors without VNNI. In
# two cases upstream gives them int8 anyway. The next two fixes then use the 7-bit range of `reduce_range`.


_PER_CHANNEL_WEIGHT = seams.base(
    "quantize_weight_per_channel_impl", "weight_name weight_qType channel_axis reduce_range keep_float_weight"
)


def _seven_bit_patch(is_static: bool, report: Callable[[str], None]) -> Patch:
    """Return the patch for static or dynamic quantization. `report` gets the name of each weight that it narrows."""

    def around(proceed: Any, quantizer: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(proceed, quantizer, *args, **kwargs)
        name, types = call.arguments["weight_name"], (quantizer.weight_qType, call.arguments["weight_qType"])
        is_chosen = quantizer.reduce_range or name in quantizer.tensor_quant_overrides.overrides
        if (
            types != (TensorProto.UINT8, TensorProto.INT8)
            or is_chosen
            or getattr(quantizer, "static", True) != is_static
        ):
            return proceed(quantizer, *args, **kwargs)
        report(name)
        quantizer.reduce_range = call.arguments["reduce_range"] = True
        try:
            return proceed(*call.args, **call.kwargs)
        finally:
            quantizer.reduce_range = False

    return Patch(_PER_CHANNEL_WEIGHT, around)


def _can_saturate(result: ModelProto) -> bool:
    signed = (tensor for tensor in result.graph.initializer if tensor.data_type == TensorProto.INT8)
    return any(abs(numpy_helper.to_array(tensor).astype(int)).max() > 64 for tensor in signed)


# --- channel-weight-type ---
# Static quantization with `per_channel` can give a weight int8 although uint8 was requested. It then gets 7 bits.


def _probe_channel_weight_type() -> bool:
    source = probing.model("g (float[2, 4, 3] x) => (float[2, 4, 1] y) { y = Conv(x, w) }", w=(4, 4, 3))
    return _can_saturate(probing.operators(source, per_channel=True))


CHANNEL_WEIGHT_TYPE: Fix = Fix(
    name="channel-weight-type",
    fault="With `per_channel`, weights are int8 although uint8 was requested, and saturate on processors without VNNI.",
    probe=_probe_channel_weight_type,
    cure=(_seven_bit_patch(True, lambda name: log_change(CHANNEL_WEIGHT_TYPE, [f"weight {name!r}"])),),
)


# --- lstm-weight-type ---
# An LSTM's weights become int8 whatever `weight_type` says. If uint8 was requested, they get 7 bits.


def _probe_lstm_weight_type() -> bool:
    text = "g (float[2, 1, 4] x) => (float[2, 1, 1, 4] y) { y = LSTM<hidden_size = 4>(x, w, r) }"
    return _can_saturate(probing.dynamic(probing.model(text, w=(1, 16, 4), r=(1, 16, 4))))


LSTM_WEIGHT_TYPE: Fix = Fix(
    name="lstm-weight-type",
    fault="An LSTM's weights are int8 although uint8 was requested, and saturate on processors without VNNI.",
    probe=_probe_lstm_weight_type,
    cure=(_seven_bit_patch(False, lambda name: log_change(LSTM_WEIGHT_TYPE, [f"weight {name!r}"])),),
)
