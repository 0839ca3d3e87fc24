"""Weight-only quantization: store weights in int8 with a scale per channel, for nodes that still compute in float.

A layer reads its weight through a Cast and a Mul. A session computes those once, when it loads, and is then as fast as
on the float model; it would run a DequantizeLinear every time. A Gather restores only the rows that it looks up, so
its table stays small in memory too.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from ortquant_fixes.graph import layers
from ortquant_fixes.graph.dataflow import Dataflow, Node, Scope, Value
from ortquant_fixes.graph.edit import NodeTest, copy_of, remove_named, set_nodes
from ortquant_fixes.graph.int8_weights import balance_kernels, restoring_nodes, round_table, round_weight
from ortquant_fixes.graph.layers import Weight
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.opsets import fit_ir_version
from ortquant_fixes.graph.weights import from_array, to_array


@dataclass
class Stored:
    """What was changed. A node is known by the name of its first output."""

    layers: set[str] = field(default_factory=set)  # The chosen nodes whose weights are now int8.
    added: set[str] = field(default_factory=set)  # The new nodes. A quantizer that runs later must leave them alone.
    count: int = 0  # Of the new int8 tensors.


def store_in_int8(model: ModelProto, is_chosen: NodeTest, per_channel: bool = True) -> Stored:
    """Store the float weights of the chosen Conv, ConvTranspose, Gemm, MatMul and Gather nodes in int8, in place.

    Nodes that are not chosen go on reading the float weight. Vectors, and weights that are not finite, stay float.
    Without `per_channel`, a layer's weight gets one scale. A table always gets one for each row.
    Graphs get new node objects, so look nodes up again afterwards.
    """
    flow = Dataflow(model, overridable=False)
    found = (layers.weight_of(node) for scope in flow.scopes for node in scope.nodes if is_chosen(node.proto))
    stored = store_weights(
        flow, [(each, _scale_axis(each, per_channel)) for each in found if each and len(each.axes) > 1]
    )
    if stored.count:
        fit_ir_version(model)
    return stored


def _scale_axis(weight: Weight, per_channel: bool) -> int | None:
    if not per_channel and not weight.node.is_op("Gather"):
        return None
    # The groups of a ConvTranspose lie along its input channels. A depthwise one would otherwise get a single scale.
    if weight.node.is_op("ConvTranspose") and weight.node.attribute("group", 1) > weight.tensor.dims[weight.axes[1]]:
        return weight.axes[0]
    return weight.channel_axis


def store_weights(flow: Dataflow, chosen: Iterable[tuple[Weight, int | None]]) -> Stored:
    """Store each weight in int8, with scales along the given axis of the stored tensor. This outdates `flow`."""
    groups: dict[tuple[Value, int | None], list[Weight]] = {}
    for weight, axis in chosen:
        groups.setdefault((weight.stored, axis), []).append(weight)
    rewrite = _WeightStorer(flow)
    places = {(scope, t.name): place for scope in flow.scopes for place, t in enumerate(scope.graph.initializer)}
    for value, axis in sorted(groups, key=lambda key: places.get((key[0].scope, key[0].name), -1)):
        rewrite.store(groups[value, axis], axis)
    rewrite.finish()
    return rewrite.result


def _is_lookup(weight: Weight, axis: int | None) -> bool:
    return weight.node.is_op("Gather") and not weight.views and axis == weight.channel_axis


class _WeightStorer:
    """Collects the new nodes, and puts them into the graphs at the end, as that copies the nodes of `flow`."""

    def __init__(self, flow: Dataflow) -> None:
        self.flow, self.names, self.result = flow, Names.of_values(flow.model.graph), Stored()
        self.first_nodes: dict[Scope, list[NodeProto]] = {}
        self.replacements: dict[Node, list[NodeProto]] = {}
        self.released: set[str] = set()

    def store(self, readers: list[Weight], axis: int | None) -> None:
        """Round one tensor, and connect its chosen readers to the result."""
        value, values = readers[0].stored, to_array(readers[0].tensor)
        if not values.size or not np.isfinite([values.min(), values.max()]).all():
            return
        lookups = [each for each in readers if _is_lookup(each, axis)]
        arrays = round_table(values, axis) if lookups else round_weight(values, axis)
        if readers[0].node.is_op("Conv") and not readers[0].views and math.prod(values.shape[2:]) > 1:
            arrays = balance_kernels(values, *arrays), arrays[1]
        integers, scales = (
            from_array(array, self.names.fresh(f"{value.name}_{part}"))
            for array, part in zip(arrays, ("int8", "scales"), strict=True)
        )
        value.scope.graph.initializer.extend([integers, scales])
        self.result.count += 1
        self.result.layers.update(each.node.proto.output[0] for each in readers)
        self.released.update(each.node.proto.input[each.slot] for each in readers)
        for each in lookups:
            self.replacements[each.node] = self._lookup(each.node.proto, integers, scales, axis)
        if others := [each for each in readers if not _is_lookup(each, axis)]:
            nodes = restoring_nodes(value.name, integers, scales, readers[0].tensor.data_type, self.names)
            is_replaced = len(readers) == len(value.uses) and not any(each.views for each in readers)
            if is_replaced and not value.is_output:
                self._take_name(value, nodes[-1])
            else:
                nodes += self._connect(others, nodes[-1].output[0])
            self.first_nodes.setdefault(value.scope, []).extend(nodes)

    def _take_name(self, value: Value, last: NodeProto) -> None:
        last.output[0] = value.name
        if value.producer:
            self.replacements[value.producer] = []
        remove_named(value.scope.graph.initializer, {value.name})
        remove_named(value.scope.graph.input, {value.name})

    def _connect(self, readers: list[Weight], restored: str) -> list[NodeProto]:
        """Make the readers read `restored`. Return copies of the Transpose and Cast nodes that they need for it."""
        copies: dict[Node, NodeProto] = {}
        for each in readers:
            name = restored
            for view in each.views:
                if view not in copies:
                    copies[view] = copy = copy_of(view.proto)
                    copy.name, copy.input[0], copy.output[0] = "", name, self.names.fresh(copy.output[0])
                name = copies[view].output[0]
            each.node.proto.input[each.slot] = name
        return list(copies.values())

    def _lookup(self, node: NodeProto, integers: TensorProto, scales: TensorProto, axis: int | None) -> list[NodeProto]:
        rows, floats, factors = (self.names.fresh(f"{node.output[0]}_{role}") for role in ("int8", "steps", "scales"))
        return [
            helper.make_node("Gather", [integers.name, node.input[1]], [rows], node.name, axis=axis or None),
            helper.make_node("Cast", [rows], [floats], to=scales.data_type),
            helper.make_node("Gather", [scales.name, node.input[1]], [factors], axis=axis or None),
            helper.make_node("Mul", [floats, factors], node.output),
        ]

    def finish(self) -> None:
        for nodes in (*self.first_nodes.values(), *self.replacements.values()):
            self.result.added.update(node.output[0] for node in nodes)
        changed = {*self.first_nodes, *(node.scope for node in self.replacements)}
        for scope in reversed(self.flow.scopes):  # Inner graphs first, as setting nodes copies their subgraphs.
            if scope in changed:
                own = (new for node in scope.nodes for new in self.replacements.get(node, [node.proto]))
                set_nodes(scope.graph, [*self.first_nodes.get(scope, ()), *own])
        layers.drop_unread(self.flow.model.graph, self.released)
