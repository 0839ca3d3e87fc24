"""Along which axis an output holds its classes."""

from __future__ import annotations

from typing import NamedTuple

from onnx import GraphProto, NodeProto

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.order import sweeps
from ortquant_fixes.graph.qdq import constants

_KEEPING_AXES = {
    *("Identity", "Cast", "CastLike", "Dropout", "Add", "Sub", "Mul", "Div", "Sum", "Mean", "Max", "Min", "Where"),
    *("Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Relu", "LeakyRelu", "PRelu", "Softplus", "Clip", "Exp", "Log"),
    *("Resize", "Upsample", "MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool", "BatchNormalization"),
}
_CHANGING_SIZES = ("Concat", "Slice", "Split", "Pad")
_CHANGING_AXES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")


class Channels(NamedTuple):
    """Where the last layer's channels are in a tensor, and how many they are, as far as the graph shows that."""

    axis: int | None = None
    size: int | None = None


def _after(node: NodeProto, before: Channels, weight: list[int]) -> Channels:
    if node.op_type in ("Softmax", "LogSoftmax"):
        return Channels(walk.attribute(node, "axis", -1))
    if node.op_type == "Conv":
        return Channels(1, weight[0] if weight else None)
    if node.op_type == "ConvTranspose":
        return Channels(1, weight[1] * walk.attribute(node, "group", 1) if weight else None)
    if node.op_type in ("MatMul", "Gemm") and len(weight) > 1:
        return Channels(-1, weight[0 if walk.attribute(node, "transB", 0) else -1])
    if node.op_type == "Transpose" and before.axis is not None and (order := walk.attribute(node, "perm")):
        return before._replace(axis=order.index(before.axis % len(order)))
    if node.op_type in (*_CHANGING_AXES, "Transpose"):
        return before._replace(axis=None)
    if node.op_type in _CHANGING_SIZES:
        return Channels(before.axis)
    return before if node.op_type in _KEEPING_AXES else Channels()


def output_channels(graph: GraphProto) -> dict[str, Channels]:
    known, found = constants(graph), dict[str, Channels]()
    for node in (node for sweep in sweeps(graph.node) for node in sweep):
        before = next((found[name] for name in node.input if name in found), Channels())
        weight = list(getattr(known.get(walk.operand(node, 1)), "dims", ()))
        if (after := _after(node, before, weight)) != Channels():
            found.update(dict.fromkeys(filter(None, node.output), after))
    return {value.name: found.get(value.name, Channels()) for value in graph.output}


def class_axis(shape: tuple[int, ...], channels: Channels) -> int | None:
    """None where each position has only one number."""
    if channels.axis is not None and -len(shape) <= channels.axis < len(shape):
        return channels.axis % len(shape) if shape[channels.axis] > 1 else None
    longer = [axis for axis, size in enumerate(shape) if size > 1 and (axis or len(shape) == 1)]
    if not longer or (channels.size == 1 and len(shape) != 2):  # A row of such numbers may score choices.
        return None
    if fitting := [axis for axis in longer if shape[axis] == channels.size]:
        return fitting[-1]
    if len(shape) < 4 or len(longer) < 2:
        return longer[-1]
    # An image, whose sides are most often equal or else longer than its channels.
    is_first = shape[1] != shape[2] and (shape[-1] == shape[-2] or shape[1] < shape[-1])
    axis = 1 if is_first else len(shape) - 1
    return axis if shape[axis] > 1 else None
