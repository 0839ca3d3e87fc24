"""Find the constants before a tensor that can shift and scale its channels at no cost."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass, field, replace

from ortquant_fixes.graph.dataflow import Node, Use, Value
from ortquant_fixes.graph.layers import weight_at
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.passes.layers import BIAS, WEIGHT, Activation, Operand, as_layer

# Further than this no exporter puts a normalization or a weight, and the search may branch at each Mul.
_MOST_NODES = 8
_RMS_NORMS = ("RMSNormalization", "SimplifiedLayerNormalization")
_SHAPE_READERS = ("Shape", "Size")


@dataclass(frozen=True)
class Fold:
    """To shift a tensor, subtract from `shifted`. To scale it down, divide `divided` and multiply `multiplied`."""

    divided: tuple[Operand, ...] = ()
    multiplied: tuple[Operand, ...] = ()
    shifted: Operand | None = None
    # The tensors that change on the way, each with the readers that want it changed.
    changed: dict[Value, list[Use]] = field(default_factory=dict)
    # One of them that has other readers too, such as a residual Add, with its channel axis. Nodes must restore it.
    restored: tuple[Value, int] | None = None


def find_fold(activation: Activation, taken: Container[Value] = ()) -> Fold | None:
    """`taken` are the tensors that other folds change."""
    first = activation.layers[0]
    uses = [Use(layer.node, 0) for layer in activation.layers]
    # Around a Conv, a float node would split a chain of integer kernels.
    return _Finder(first.input_channels, taken).at(activation.value, uses, activation.axis, not first.is_conv, 0)


def _moved_axis(node: Node, axis: int) -> int | None:
    """For a node that only moves values, the axis of its input that holds the channels."""
    if node.is_op("Identity") or (node.is_op("Cast") and node.attribute("to") in FLOAT_TYPES):
        return axis
    if node.is_op("Reshape", "Flatten", "Squeeze", "Unsqueeze") and axis == -1:
        return axis  # True if the input's last axis is as long, which the constant at the end of the fold proves.
    order = node.attribute("perm", []) if node.is_op("Transpose") else []
    return int(order[axis]) - len(order) if len(order) >= -axis else None


def _lets_scale_through(node: Node, axis: int) -> bool:
    """Whether f(s x) = s f(x) for a positive s per channel."""
    if node.is_op("MaxPool", "AveragePool"):
        return axis == -1 - len(node.attribute("kernel_shape"))
    return node.is_op("Relu", "LeakyRelu", "PRelu")


@dataclass(frozen=True)
class _Finder:
    channels: int
    taken: Container[Value]

    def at(self, value: Value, uses: list[Use], axis: int, may_restore: bool, depth: int) -> Fold | None:
        """Only the tensor itself is restored, in any layout: further up, it would break up a fused Gelu or Swish."""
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
            may_restore = (
                may_restore and not is_shared and not node.is_op("Cast")
            )  # It is restored in the layer's type.
            fold = self.at(node.inputs[0], [Use(node, 0)], moved, may_restore, depth + 1)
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
        """Only the scale passes through a node that computes."""
        fold = self.at(node.inputs[slot], [Use(node, slot)], axis, False, depth + 1)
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
        """A single number is not widened to a vector: onnxruntime would no longer know a Gelu by it."""
        if node.is_op("Div"):
            if self._has_channels(node, 1, axis):
                return Fold(multiplied=(Operand(node, 1, axis),))
            return self._through(node, 0, axis, depth)
        for slot in (1, 0):
            if self._has_channels(node, slot, axis):
                return Fold((Operand(node, slot, axis),))
        return self._through(node, 1, axis, depth) or self._through(node, 0, axis, depth)
