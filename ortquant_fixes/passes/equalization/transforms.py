"""Rewrite X W as ((X - shift) / scale) (scale W) + shift W, folding shift and scale into earlier constants if possible.

The nodes that are added to activations are Sub and Div, never Add or Mul. The static quantizer would round the inputs
of those two, before the scale has removed the outliers.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import ModelProto

from ortquant_fixes.graph.dataflow import Array, Dataflow, Node, NodeInput, Value
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.layers import weight_at
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.graph.weights import Weights
from ortquant_fixes.passes.editing import Editor, Elementwise
from ortquant_fixes.passes.layer_groups import (
    BIAS,
    WEIGHT,
    Activation,
    LinearLayer,
    Operand,
    as_layer,
    computing_type,
    find_groups,
    largest_magnitudes,
)

# How far back to search. No exporter puts a normalization further away, and the search branches at each Mul.
_MOST_NODES = 8
_RMS_NORMS = ("RMSNormalization", "SimplifiedLayerNormalization")
_SHAPE_READERS = ("Shape", "Size")


@dataclass(frozen=True)
class Fold:
    """The constants before a tensor that can shift and scale its channels without a new node.

    To shift the tensor, subtract from `shifted`. To scale it down, divide `divided` and multiply `multiplied`.
    """

    divided: tuple[Operand, ...] = ()
    multiplied: tuple[Operand, ...] = ()
    shifted: Operand | None = None
    # The tensors that change on the way, each with the readers that want it changed.
    changed: dict[Value, list[NodeInput]] = field(default_factory=dict)
    # One of them that has other readers too, such as a residual Add, with its channel axis. Nodes must restore it.
    restored: tuple[Value, int] | None = None


def find_fold(activation: Activation, taken: Container[Value] = ()) -> Fold | None:
    """Return the fold for an activation, or None if it has none. It avoids `taken`, which other folds change."""
    first = activation.layers[0]
    uses = [NodeInput(layer.node, 0) for layer in activation.layers]
    # Around a Conv, a float node would split a chain of integer kernels.
    return _Finder(first.input_channels, taken).at(activation.value, uses, activation.axis, not first.is_conv, 0)


def _moved_axis(node: Node, axis: int) -> int | None:
    """Return which axis of a node's input holds the channels, or None unless the node only moves values."""
    if node.is_op("Identity") or (node.is_op("Cast") and node.attribute("to") in FLOAT_TYPES):
        return axis
    if node.is_op("Reshape", "Flatten", "Squeeze", "Unsqueeze") and axis == -1:
        return axis  # True if the input's last axis is as long, which the constant at the end of the fold proves.
    order = node.attribute("perm", []) if node.is_op("Transpose") else []
    return int(order[axis]) - len(order) if len(order) >= -axis else None


def _lets_scale_through(node: Node, axis: int) -> bool:
    """Return whether f(s x) = s f(x) holds for this node, with a positive s per channel."""
    if node.is_op("MaxPool", "AveragePool"):
        return axis == -1 - len(node.attribute("kernel_shape"))
    return node.is_op("Relu", "LeakyRelu", "PRelu")


@dataclass(frozen=True)
class _Finder:
    channels: int
    taken: Container[Value]

    def at(self, value: Value, uses: list[NodeInput], axis: int, may_restore: bool, depth: int) -> Fold | None:
        """Search backwards from `value` for a fold.

        If other nodes read the activation, added nodes may restore it for them. That is not done for earlier tensors,
        where such nodes would keep onnxruntime from fusing a Gelu or a Swish.
        """
        node = value.producer
        if node is None or value is not node.outputs[0] or value in self.taken or depth == _MOST_NODES:
            return None
        uses = uses + [use for use in value.uses if use.node.is_op(*_SHAPE_READERS)]
        is_shared = value.is_output or len(value.uses) > len(uses)
        if is_shared and not may_restore:
            return None
        moved = _moved_axis(node, axis)
        if moved is None:
            fold = self._into(node, axis, depth)
        else:
            # Restoring nodes compute in the layer's type, so they cannot stand before a Cast.
            may_restore = may_restore and not is_shared and not node.is_op("Cast")
            fold = self.at(node.inputs[0], [NodeInput(node, 0)], moved, may_restore, depth + 1)
        if fold is None:
            return None
        restored = (value, axis) if is_shared else fold.restored
        return replace(fold, changed={value: uses, **fold.changed}, restored=restored)

    def _into(self, node: Node, axis: int, depth: int) -> Fold | None:
        if layer := as_layer(node):
            if (layer.channel_axis, layer.output_channels) != (axis, self.channels) or layer.has_computed_bias:
                return None
            return Fold(layer.output_operands, shifted=layer.bias)
        if node.is_op("LayerNormalization", *_RMS_NORMS):
            return self._into_affine(node, axis, has_bias=node.is_op("LayerNormalization"))
        if node.is_op("BatchNormalization", "InstanceNormalization"):
            annotation = node.outputs[0].annotation
            rank = len(annotation.tensor_type.shape.dim) if annotation is not None else 0
            return self._into_affine(node, -1, has_bias=True) if axis == 1 - rank else None
        if node.is_op("Add"):
            return self._into_sum(node, axis, depth)
        if node.is_op("Mul", "Div"):
            return self._into_product(node, axis, depth)
        return self._through(node, 0, axis, depth) if _lets_scale_through(node, axis) else None

    def _through(self, node: Node, slot: int, axis: int, depth: int) -> Fold | None:
        """Continue the search at an input of a node that computes. The scale can pass such a node, the shift cannot."""
        fold = self.at(node.inputs[slot], [NodeInput(node, slot)], axis, False, depth + 1)
        return fold and replace(fold, shifted=None)

    def _has_channels(self, node: Node, slot: int, axis: int) -> bool:
        constant = weight_at(node, slot)
        return constant is not None and len(constant.shape) >= -axis and constant.shape[axis] == self.channels

    def _into_affine(self, node: Node, axis: int, has_bias: bool) -> Fold | None:
        if not self._has_channels(node, WEIGHT, axis):
            return None
        scale, bias = Operand(node, WEIGHT, axis), Operand(node, BIAS, axis)
        if BIAS in node.inputs:
            return Fold((scale, bias), shifted=bias) if self._has_channels(node, BIAS, axis) else None
        # A new bias is a vector, and must have the scale's shape.
        weight = weight_at(node, WEIGHT)
        return Fold((scale, bias), shifted=bias if has_bias and weight and len(weight.shape) == 1 else None)

    def _into_sum(self, node: Node, axis: int, depth: int) -> Fold | None:
        for slot in (1, 0):
            if weight_at(node, slot):
                fold, bias = self._through(node, 1 - slot, axis, depth), Operand(node, slot, axis)
                return fold and replace(fold, divided=(bias, *fold.divided), shifted=bias)
        return None

    def _into_product(self, node: Node, axis: int, depth: int) -> Fold | None:
        """Fold into a Mul or Div. A scalar operand stays one, or onnxruntime would no longer fuse a Gelu."""
        if node.is_op("Div"):
            if self._has_channels(node, 1, axis):
                return Fold(multiplied=(Operand(node, 1, axis),))
            return self._through(node, 0, axis, depth)
        for slot in (1, 0):
            if self._has_channels(node, slot, axis):
                return Fold((Operand(node, slot, axis),))
        return self._through(node, 1, axis, depth) or self._through(node, 0, axis, depth)


_USUAL_SHARE = 0.9


@dataclass(frozen=True, eq=False)
class Transform:
    """A shift and a scale with a value per channel. None means no shift, or no scale.

    A scale can make a few weights huge, which hurts a quantizer that has one range for the whole weight. With
    `levels_outputs`, the output channels that hold them are shrunk in the weight, and a node grows them again.
    """

    shift: Array | None = None
    scale: Array | None = None
    levels_outputs: bool = False


def usual_peak(peaks: Array, counts: Array) -> Array:
    """Return the 90th percentile of the output channels' largest weights. `counts` gives each peak's multiplicity."""
    order = np.argsort(peaks, kind="stable")
    return peaks[order[np.searchsorted(np.cumsum(counts[order]), _USUAL_SHARE * counts.sum())]]  # type: ignore[no-any-return]


def nodes_needed(fold: Fold | None) -> tuple[int, int]:
    """Return how many new nodes it takes to shift, and to scale, an activation with this fold."""
    if fold is None or fold.restored:
        return 1, 1
    return int(fold.shifted is None), 0


def _compensate(editor: Editor, layer: LinearLayer, transform: Transform) -> None:
    """Edit a layer's weight and bias so that its result stays the same when its input is transformed."""
    if transform.shift is not None:
        bias, result = layer.bias, layer.node.outputs[0]
        editor.edit(bias, "Add", bias.along_axis(layer.response(layer.filters(), transform.shift)))
        if bias.node is not layer.node:
            editor.rename(result, result.uses)
    if transform.scale is not None:
        editor.edit(Operand(layer.node, WEIGHT), "Mul", layer.along_inputs(transform.scale))


def _fold(editor: Editor, fold: Fold, transform: Transform, data_type: int) -> Transform:
    """Fold as much of the transform as possible into constants, and return the part that needs new nodes."""
    shift, scale, undoing = transform.shift, transform.scale, []
    if scale is not None:
        undoing.append(Elementwise("Div", 1 / scale))
    if shift is not None and fold.shifted:
        editor.edit(fold.shifted, "Sub", fold.shifted.along_axis(shift))
        undoing.append(Elementwise("Sub", -shift))
        shift = None
    if scale is not None:
        for op_type, operands in (("Div", fold.divided), ("Mul", fold.multiplied)):
            for operand in operands:
                editor.edit(operand, op_type, operand.along_axis(scale))
        shift = None if shift is None else shift / scale
    if undoing:
        # Changed tensors get new names, so that nobody compares them with the old ones.
        for value, uses in fold.changed.items():
            editor.rename(value, uses)
        if fold.restored:
            value, axis = fold.restored
            steps = [Elementwise(op_type, vector.reshape(-1, *[1] * (-1 - axis))) for op_type, vector in undoing]
            editor.restore(value, steps, data_type)
    return Transform(shift)


def _level_outputs(editor: Editor, layer: LinearLayer, scale: Array | None) -> None:
    """Shrink the output channels with outlier weights, and add a Div that restores them after the layer."""
    filters = layer.filters() if scale is None else layer.filters() * scale[:, None]
    peaks = largest_magnitudes(filters, (2, 3))
    usual = usual_peak(peaks, np.ones_like(peaks))
    if usual > 0:
        shrink, bias = usual / np.maximum(peaks, usual), layer.bias
        for operand in dict.fromkeys([*layer.output_operands, bias]):
            editor.edit(operand, "Mul", operand.along_axis(shrink))
        if bias.node is not layer.node:
            editor.rename(layer.node.outputs[0], layer.node.outputs[0].uses)
        editor.append(bias.node, Elementwise("Div", shrink), computing_type(layer.node))


def _add_nodes(editor: Editor, activation: Activation, transform: Transform) -> None:
    pairs = (("Sub", transform.shift), ("Div", transform.scale))
    for layers in activation.readers_by_graph():
        readers = [layer.node for layer in layers]
        place = Operand(readers[0], 0, activation.axis)
        if steps := [Elementwise(op_type, place.along_axis(vector)) for op_type, vector in pairs if vector is not None]:
            editor.insert(readers, steps, computing_type(readers[0]))


def rewritten(model: ModelProto, transforms: Mapping[int, Transform], weights: Weights) -> tuple[ModelProto, int]:
    """Return a transformed copy of the model, and the number of added nodes.

    `transforms` is keyed by the position of a group in the result of `find_groups`.
    """
    flow = Dataflow(copy_of(model))
    editor, groups = Editor(flow, weights, "equalized"), find_groups(flow)
    pending = {each: transforms[index] for index in sorted(transforms) for each in groups[index].activations}
    # A layer makes up for its input before a fold changes its output, as the fold must scale the new bias too.
    for activation, transform in pending.items():
        for layer in activation.layers:
            _compensate(editor, layer, transform)
    taken: set[Value] = set()
    left = dict(pending)
    for activation, transform in pending.items():
        if fold := find_fold(activation, taken):
            taken.update(fold.changed)
            left[activation] = _fold(editor, fold, transform, computing_type(activation.layers[0].node))
    for activation, transform in pending.items():
        _add_nodes(editor, activation, left[activation])
        if transform.levels_outputs:
            for layer in activation.layers:
                _level_outputs(editor, layer, transform.scale)
    editor.finish()
    return flow.model, editor.added_nodes
