"""Find the MatMul, Gemm and Conv nodes with constant weights, and group those that must be rewritten together."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from ortquant_fixes.graph.dataflow import Array, Dataflow, Node, Scope, Value
from ortquant_fixes.graph.layers import Weight, channel_axis, weight_at

WEIGHT, BIAS = 1, 2
APPENDED = -1  # The slot of a bias that an Add after the node would hold.


def computing_type(node: Node) -> int:
    """Return the float type that a node with a stored weight computes in."""
    weight = weight_at(node, WEIGHT)
    return weight.data_type if weight else TensorProto.FLOAT


class Operand(NamedTuple):
    """A constant input of a node, or a bias that it does not have yet. `axis` is the channel axis, from the end."""

    node: Node
    slot: int
    axis: int = -1

    def along_axis(self, vector: Array) -> Array:
        return vector.reshape(-1, *[1] * (-1 - self.axis))


@dataclass(frozen=True)
class LinearLayer:
    """A MatMul, Gemm or Conv with a stored weight.

    `output_axis` is the weight's axis of output channels. `groups` is the attribute of a Conv, and otherwise 1.
    """

    node: Node
    weight: Weight
    output_axis: int
    groups: int = 1

    @property
    def is_conv(self) -> bool:
        return self.node.is_op("Conv")

    @property
    def channel_axis(self) -> int:
        """The axis that holds the channels in the node's input and output, counted from the end."""
        return 1 - len(self.weight.shape)

    @property
    def input_channels(self) -> int:
        return self.weight.shape[1 - self.output_axis] * self.groups

    @property
    def output_channels(self) -> int:
        return self.weight.shape[self.output_axis]

    def filters(self) -> Array:
        """Return the weight in float32, with the axes group, output channel, input channel and kernel position."""
        weight = self.weight.read().astype(np.float32, copy=False).swapaxes(0, self.output_axis)
        return weight.reshape(self.groups, self.output_channels // self.groups, weight.shape[1], -1)

    def response(self, filters: Array, vector: Array) -> Array:
        """Return the node's result with `filters` for its weight and no bias, if every input position held `vector`."""
        summed = filters.sum(axis=3) if self.is_conv else filters[..., 0]
        product: Array = summed @ vector.reshape(self.groups, -1, 1)
        return product.ravel() * np.float32(self.node.attribute("alpha", 1))

    def along_inputs(self, vector: Array) -> Array:
        """Reshape a vector with a value per input channel so that it broadcasts against the weight."""
        if not self.is_conv:
            return np.expand_dims(vector, self.output_axis)
        rows = vector.reshape(self.groups, -1)
        if self.groups > 1:
            rows = rows.repeat(self.output_channels // self.groups, axis=0)
        return rows.reshape(*rows.shape, *[1] * (len(self.weight.shape) - 2))

    @property
    def output_operands(self) -> tuple[Operand, Operand, Operand]:
        """The operands to multiply when the output channels are scaled: the weight, and both places for a bias."""
        weight = Operand(self.node, WEIGHT, self.output_axis - len(self.weight.shape))
        return weight, Operand(self.node, BIAS), Operand(self.node, APPENDED, self.channel_axis)

    @property
    def has_computed_bias(self) -> bool:
        return BIAS in self.node.inputs and not weight_at(self.node, BIAS)

    @property
    def bias(self) -> Operand:
        """The operand to which a value per output channel can be added. An existing one is preferred to a new node."""
        node, result = self.node, self.node.outputs[0]
        if not node.is_op("MatMul") and not self.has_computed_bias and node.attribute("beta", 1) == 1:
            return Operand(node, BIAS)
        if len(result.uses) == 1 and not result.is_output:
            reader, slot = result.uses[0]
            if reader.is_op("Add") and weight_at(reader, 1 - slot):
                return Operand(reader, 1 - slot, self.channel_axis)
        return Operand(node, APPENDED, self.channel_axis)


def largest_magnitudes(filters: Array, axes: tuple[int, int]) -> Array:
    """Return the largest magnitude per output channel for the axes (2, 3), or per input channel for (1, 3)."""
    # np.abs would copy the weight.
    return np.maximum(filters.max(axis=axes), -filters.min(axis=axes)).ravel()  # type: ignore[no-any-return]


def as_layer(node: Node) -> LinearLayer | None:
    weight = weight_at(node, WEIGHT) if node.is_op("MatMul", "Gemm", "Conv") else None
    if weight is None or 0 in weight.shape:
        return None
    if not node.is_op("Conv") and (len(weight.shape) != 2 or node.attribute("transA")):
        return None
    return LinearLayer(node, weight, channel_axis(node.proto, len(weight.shape)), node.attribute("group", 1))


@dataclass(eq=False)
class Activation:
    """A tensor, with the layers that read it along one axis."""

    value: Value
    axis: int
    layers: list[LinearLayer] = field(default_factory=list)

    def readers_by_graph(self) -> list[list[LinearLayer]]:
        scopes = dict.fromkeys(layer.node.scope for layer in self.layers)
        return [[layer for layer in self.layers if layer.node.scope is scope] for scope in scopes]


@dataclass(eq=False)
class Group:
    """Activations that are multiplied by the same weights, as in the two branches of a merged decoder.

    They are treated alike, so that their weights stay shared.
    """

    activations: list[Activation]

    @property
    def layers(self) -> list[LinearLayer]:
        return [layer for activation in self.activations for layer in activation.layers]

    @property
    def places(self) -> list[list[LinearLayer]]:
        """The layers, split by the tensor that they read and by their graph. Each part is measured apart."""
        return [layers for activation in self.activations for layers in activation.readers_by_graph()]

    @property
    def distinct_layers(self) -> list[LinearLayer]:
        return list({_weight_key(layer): layer for layer in self.layers}.values())


def _weight_key(layer: LinearLayer) -> Hashable:
    return layer.weight.stored, layer.weight.axes[layer.output_axis], layer.groups


def _layers(scope: Scope) -> Iterator[LinearLayer]:
    """Yield the layers of a graph and its If branches. The inputs of those in a Loop or Scan cannot be fetched."""
    for node in scope.nodes:
        layer = as_layer(node)
        if layer and not weight_at(node, 0):
            yield layer
        if node.is_op("If"):
            for branch in node.branches:
                yield from _layers(branch)


def find_groups(flow: Dataflow) -> list[Group]:
    """Return the groups in the order of the model's nodes, so that a copy of the model gives the same positions."""
    activations: dict[tuple[Value, int], Activation] = {}
    readers: dict[Hashable, list[Activation]] = {}
    for layer in _layers(flow.main):
        key = layer.node.inputs[0], layer.channel_axis
        activation = activations.setdefault(key, Activation(*key))
        activation.layers.append(layer)
        readers.setdefault(_weight_key(layer), []).append(activation)

    groups, seen = [], set()
    for first in activations.values():
        if first in seen:
            continue
        members = [first]
        seen.add(first)
        for member in members:  # Grows while it is walked.
            for layer in member.layers:
                for other in readers.pop(_weight_key(layer), []):
                    if other not in seen:
                        seen.add(other)
                        members.append(other)
        groups.append(Group(members))
    return groups
