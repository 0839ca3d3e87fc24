"""Predict how upstream's quantizers will quantize each input of a node. This is called the input's role."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

from onnx import NodeProto, TensorProto

from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.layers import channel_axis
from ortquant_fixes.patching.foreign import is_foreign
from ortquant_fixes.runtime.release import release_is


class Form(Enum):
    """Lists the ways in which an input can be quantized."""

    ACTIVATION = auto()  # One scale, in the activation type.
    WEIGHT = auto()  # One scale, in the weight type.
    CHANNELS = auto()  # A scale per slice along an axis.
    BIAS = auto()  # int32, at the product of two other scales.
    FOLLOWS = auto()  # Quantized only if another node has already quantized it.
    PRIVATE = auto()  # Rewritten for this one node.


class Role(NamedTuple):
    form: Form
    axis: int | None = None


_ACTIVATION, _WEIGHT, _BIAS, _FOLLOWS, _PRIVATE = (
    Role(Form[name]) for name in ["ACTIVATION", "WEIGHT", "BIAS", "FOLLOWS", "PRIVATE"]
)
NORMS = ("InstanceNormalization", "LayerNormalization", "BatchNormalization")
_MOVERS = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Resize", "MaxPool"}
_QDQ_MOVERS = {*_MOVERS, "AveragePool", "Slice", "TopK", "Gather", "GatherElements"}
_FIRST_INPUT_ONLY = {"Split", "AveragePool", "Softmax", "Sigmoid", "LeakyRelu"}


def _weight(plan: Plan, node: NodeProto, index: int, axis: int | None) -> Role:
    name, quantizer = node.input[index], plan.quantizer
    if name not in plan.initializers:
        return _ACTIVATION
    rank = len(plan.initializers[name].dims)
    if plan.mode is Mode.QDQ:
        if name in plan.overrides or (getattr(quantizer, "block_size", None) and rank == 2):
            return _WEIGHT  # The user decides.
        if node.op_type in ("MatMul", *NORMS):
            axis = quantizer.qdq_op_type_per_channel_support_to_axis.get(node.op_type, axis)
    if (
        axis is None
        or not quantizer.per_channel
        or not -rank <= axis < rank
        or (plan.key(node), index) in plan.per_tensor_slots
    ):
        return _WEIGHT
    return Role(Form.CHANNELS, axis % rank)


def _dense(plan: Plan, node: NodeProto) -> dict[int, Role]:
    return {0: _ACTIVATION, 1: _weight(plan, node, 1, channel_axis(node, 2)), 2: _BIAS}


def _everything(node: NodeProto) -> dict[int, Role]:
    return dict.fromkeys(range(len(node.input)), _ACTIVATION)


def _qdq_roles(plan: Plan, node: NodeProto) -> dict[int, Role]:
    op, forced = node.op_type, plan.quantizer.force_quantize_no_input_check
    if plan.operator_class(node) is None:
        return _everything(node)
    if op in ("Conv", "ConvTranspose", "Gemm", *NORMS):
        return _dense(plan, node)
    if op == "MatMul":
        return {index: _weight(plan, node, index, 1) for index in (0, 1)}
    if op in ("Relu", "Clip"):
        return {0: _FOLLOWS}
    if op in _QDQ_MOVERS:
        return {
            0: _ACTIVATION if forced or (op.startswith("Gather") and node.input[0] in plan.initializers) else _FOLLOWS
        }
    if op == "Where":
        return dict.fromkeys((1, 2), _ACTIVATION if forced else _FOLLOWS)
    return {0: _ACTIVATION} if op == "Split" else _everything(node)


def _operator_roles(plan: Plan, node: NodeProto) -> dict[int, Role]:
    op, quantizer, is_dynamic = node.op_type, plan.quantizer, plan.mode is Mode.DYNAMIC
    if plan.operator_class(node) is None:
        return {}
    if op in ("MatMul", "Gemm") and quantizer.q_matmul_const_b_only and node.input[1] not in plan.initializers:
        return {}
    if op in ("MatMul", "Attention"):
        return {0: _ACTIVATION, 1: _weight(plan, node, 1, -1)}
    if op in ("Conv", "Gemm"):
        return {0: _ACTIVATION, 1: _weight(plan, node, 1, None)} if is_dynamic else _dense(plan, node)
    if op == "LSTM":
        return dict.fromkeys((1, 2), _PRIVATE) if all(name in plan.initializers for name in node.input[1:3]) else {}
    if op == "Gather":
        return {0: _ACTIVATION} if node.input[0] in plan.initializers else {}
    if op == "EmbedLayerNormalization":
        return dict.fromkeys(range(2, 7), _ACTIVATION) if len(node.output) < 3 else {}
    if op == "Where":
        return dict.fromkeys((1, 2), _ACTIVATION) if quantizer.force_quantize_no_input_check else {}
    if op == "Pad":
        return {0: _FOLLOWS, 2: _PRIVATE}
    if op in _MOVERS and quantizer.force_quantize_no_input_check:
        return {0: _ACTIVATION} if node.input[0] in plan.initializers else {}
    if op in (*_MOVERS, "Relu", "Clip", "ArgMax", "GlobalAveragePool"):
        return {0: _FOLLOWS}
    return {0: _ACTIVATION} if op in _FIRST_INPUT_ONLY else _everything(node)


@functools.cache
def _is_unknown(operator_class: Any) -> bool:
    """Return whether a registered operator class is the user's own, and extends none of upstream's operators."""
    ancestors = (kind for kind in getattr(operator_class, "__mro__", ())[:-1] if not is_foreign(kind))
    return is_foreign(operator_class) and all(kind.__name__.endswith("OperatorBase") for kind in ancestors)


def roles(plan: Plan, node: NodeProto) -> dict[int, Role]:
    """Return the role of each input by its position. Inputs that are absent, not float or not quantized have none."""
    if (operator_class := plan.operator_class(node)) and _is_unknown(operator_class):
        return {}
    found = (_qdq_roles if plan.mode is Mode.QDQ else _operator_roles)(plan, node)
    inputs = node.input
    return {
        index: role
        for index, role in found.items()
        if index < len(inputs)
        and plan.is_float(inputs[index])
        and (role is not _BIAS or inputs[index] in plan.initializers)
    }


def has_bias(found: dict[int, Role]) -> bool:
    """Return whether a node with these roles has a bias. The third input of other nodes is an activation."""
    return found.get(2) is _BIAS


def bias_meets_scales(plan: Plan) -> bool:
    """Return whether upstream combines a bias with its weight's scales, so that their shapes must agree."""
    # From 1.21 on it checks that the bias beside a signed weight would fit int32, even one that is to stay float.
    is_signed = plan.request.weight_type in (TensorProto.INT8, TensorProto.INT16)
    return bool(getattr(plan.quantizer, "quantize_bias", True)) or (is_signed and release_is(">=1.21"))


def takes_row_biases(plan: Plan) -> bool:
    """Return whether upstream can quantize a bias of shape [1, channels] when the weight has a scale per channel."""
    # From 1.23 on it first checks that the bias beside an int8 weight fits, and that check needs a vector.
    return plan.mode is Mode.OPERATORS and (release_is("<1.23") or plan.request.weight_type != TensorProto.INT8)


def has_own_output_scale(plan: Plan, node: NodeProto) -> bool:
    if plan.mode is Mode.DYNAMIC or node.op_type in ("Split", "Gather", "ArgMax"):
        return False
    if plan.mode is Mode.QDQ and node.op_type in plan.quantizer.op_types_to_exclude_output_quantization:
        return False
    return node.op_type not in (_QDQ_MOVERS if plan.mode is Mode.QDQ else {*_MOVERS, "Pad", "Relu", "Clip"})


def scaled_tensors(plan: Plan, node: NodeProto) -> list[str]:
    """Return those inputs and outputs of a node that get a scale of their own."""
    found = roles(plan, node)
    names = [node.input[index] for index, role in found.items() if role.form is not Form.FOLLOWS]
    if found and has_own_output_scale(plan, node):
        names += filter(plan.is_float, node.output[:])
    return names


def keep_tensors_float(plan: Plan, names: Iterable[str], reason: str) -> None:
    """Keep in float every node that would quantize one of these tensors, unless the user overrides that tensor."""
    if chosen := set(names).difference(plan.overrides):
        for node in list(plan.wanted):
            if culprit := next(filter(chosen.__contains__, scaled_tensors(plan, node)), None):
                plan.keep_float(node, reason, culprit)


class Use(NamedTuple):
    position: int  # The node's place in the quantizer's walk.
    node: NodeProto
    slot: int
    role: Role


class Uses(NamedTuple):
    quantized: list[Use]  # In order.
    is_read_as_float: bool  # By a node that would get the quantized form, dequantized.
    is_output: bool


def shared_initializers(plan: Plan) -> dict[str, Uses]:
    """Return the uses of each float initializer that is read more than once, also by subgraphs or as an output."""
    readers = dataflow.readers(plan.all_nodes)
    outputs = {value.name for scope in walk.graphs(plan.graph) for value in scope.output}
    wanted = {id(node) for node in plan.wanted}
    result = {}
    for name, found in readers.items():
        if len(found) + (name in outputs) > 1 and plan.float_initializer(name):
            quantized: list[Use] = []
            for position, node, slot in found:
                role = roles(plan, node).get(slot) if id(node) in wanted else None
                if role and (role.form is not Form.FOLLOWS or any(use.role.form is not Form.BIAS for use in quantized)):
                    quantized.append(Use(position, node, slot, role))
            taken = {(use.position, use.slot) for use in quantized}
            as_float = [position for position, _, slot in found if (position, slot) not in taken]
            if plan.mode is not Mode.QDQ and quantized:
                # These formats go through the nodes once, and a node that came earlier keeps the float original.
                as_float = [position for position in as_float if position >= quantized[0].position]
            result[name] = Uses(quantized, bool(as_float), name in outputs)
    return result
