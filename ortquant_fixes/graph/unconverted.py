"""Upgrade the nodes that onnx's version converter fails on or gets wrong. They are hidden from it meanwhile."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import (
    NodeTest,
    copy_of,
    remove_where,
    replace_nodes,
)
from ortquant_fixes.graph.names import Names

HIDDEN_DOMAIN = "ortquant.hidden"
_LAST_WITH_EXPERIMENTS = 9  # Up to this opset, an operator without a schema may be one that later opsets lack.


def _has_schema(node: NodeProto, opset: int) -> bool:
    try:
        onnx.defs.get_schema(node.op_type, opset)
    except onnx.defs.SchemaError:
        return False
    return True


def hidden(model: ModelProto, is_chosen: NodeTest) -> ModelProto:
    """A copy with the chosen nodes in a domain that the converter skips, or the model itself if there are none."""
    if any(map(is_chosen, walk.nodes(model.graph))):
        model = copy_of(model)
        model.opset_import.append(helper.make_opsetid(HIDDEN_DOMAIN, 1))
        for node in list(filter(is_chosen, walk.nodes(model.graph))):
            node.domain = HIDDEN_DOMAIN
    return model


class Unconverted:
    """`model` is what the converter should get."""

    def __init__(self, model: ModelProto, start: int, version: int) -> None:
        self.start, self.version = start, version
        self.types: dict[str, int] = {}
        if start < 11 <= version and any(walk.is_op(node, "Clip", "Pad") for node in walk.nodes(model.graph)):
            self.types = walk.element_types(onnx.shape_inference.infer_shapes(model).graph)
        self.model = hidden(model, self._is_ours)

    def _is_ours(self, node: NodeProto) -> bool:
        if walk.is_op(node, "Clip", "Pad"):  # The converter makes their bounds and values float32.
            return self.types.get(node.output[0]) in (TensorProto.FLOAT16, TensorProto.DOUBLE)
        if walk.is_op(node, "GroupNormalization"):
            return self.start < 21 <= self.version
        # onnxruntime has operators of its own in the default domain, such as SimplifiedLayerNormalization.
        is_default = node.domain in walk.DEFAULT_DOMAINS
        return is_default and self.start > _LAST_WITH_EXPERIMENTS and not _has_schema(node, self.start)

    def restore(self, converted: ModelProto) -> None:
        """Edit the converter's result."""
        remove_where(converted.opset_import, lambda entry: entry.domain == HIDDEN_DOMAIN)
        self.names = Names.of_values(converted.graph)
        replace_nodes(converted.graph, lambda node: node.domain == HIDDEN_DOMAIN, self._upgraded)

    def _upgraded(self, node: NodeProto) -> list[NodeProto]:
        node.ClearField("domain")
        if node.op_type in ("Clip", "Pad"):
            return _with_attributes_as_inputs(node, self.types[node.output[0]], self.names)
        return _with_values_per_channel(node, self.names) if node.op_type == "GroupNormalization" else [node]


def _constant(values: object, dtype: DTypeLike, name: str) -> NodeProto:
    with np.errstate(over="ignore"):  # A bound past float16's range becomes infinite, and clips nothing either.
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(values, dtype)))


def _with_attributes_as_inputs(node: NodeProto, element_type: int, names: Names) -> list[NodeProto]:
    constants = []
    for name in ("min", "max") if node.op_type == "Clip" else ("pads", "value"):
        value = walk.attribute(node, name)
        node.input.append("" if value is None else names.fresh(f"{node.output[0]}_{name}"))
        if value is not None:
            dtype = np.int64 if name == "pads" else helper.tensor_dtype_to_np_dtype(element_type)
            constants.append(_constant(value, dtype, node.input[-1]))
    while not node.input[-1]:
        node.input.pop()
    remove_where(node.attribute, lambda attribute: attribute.name != "mode")
    return [*constants, node]


def _with_values_per_channel(node: NodeProto, names: Names) -> list[NodeProto]:
    """Before opset 21 the scale and the bias have a value per group."""
    nodes: list[NodeProto] = []

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op_type, inputs, [names.fresh(f"{node.output[0]}_{op_type}")], **attributes))
        return str(nodes[-1].output[0])

    groups = add("Constant", value_ints=[walk.attribute(node, "num_groups")])
    group_size = add("Div", add("Shape", node.input[0], start=1, end=2), groups)
    column, row = add("Constant", value_ints=[-1, 1]), add("Constant", value_ints=[-1])
    for slot in (1, 2):
        node.input[slot] = add("Reshape", add("Expand", add("Reshape", node.input[slot], column), group_size), row)
    return [*nodes, node]
