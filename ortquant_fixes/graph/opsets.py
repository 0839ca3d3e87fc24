"""Raise a model's opset or IR version without changing what it computes."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from ortquant_fixes.errors import OrtQuantError, one_line
from ortquant_fixes.graph import verify, walk
from ortquant_fixes.graph.constants import constant_tensor, densify_constants, densify_initializers
from ortquant_fixes.graph.edit import (
    NodeTest,
    copy_of,
    remove_named,
    remove_where,
    replace_nodes,
    set_attribute,
    set_nodes,
)
from ortquant_fixes.graph.functions import inline_functions
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.weights import is_external

_FIRST_IR_VERSION = {"FLOAT8E4M3FN": 9, "INT4": 10, "UINT4": 10}


def fit_ir_version(model: ModelProto) -> bool:
    """Move a model from IR 3 to IR 4 if an initializer is not listed as an input. Return whether it moved."""
    scopes = list(walk.graphs(model.graph)) if model.ir_version < 4 else []
    if all({t.name for t in scope.initializer} <= {value.name for value in scope.input} for scope in scopes):
        return False
    model.ir_version = 4
    for scope in scopes:
        # From IR 4 on, being listed would make them overridable, and so no longer constant.
        remove_named(scope.input, {tensor.name for tensor in scope.initializer})
    return True


def admit_new_types(model: ModelProto) -> bool:
    """Raise the IR version for float8 and 4-bit initializers if the installed onnx needs that. Return whether it did.

    onnxruntime runs the model either way, so the model is left as it is where onnx accepts it too.
    """
    types = {TensorProto.DataType.Name(tensor.data_type) for tensor in walk.initializers(model.graph)}
    needed = max((_FIRST_IR_VERSION.get(name, 0) for name in types), default=0)
    if needed <= model.ir_version or "IR version" not in (verify.structure_fault(verify.sorted_stub(model)) or ""):
        return False
    model.ir_version = needed
    return True


def restore_references(before: ModelProto, after: ModelProto) -> None:
    """Give external initializers their location back: the converter of onnx 1.17 and older drops it."""
    external = {tensor.name: tensor for tensor in walk.initializers(before.graph) if is_external(tensor)}
    for tensor in walk.initializers(after.graph):
        if tensor.name in external:
            tensor.CopyFrom(external[tensor.name])


def upgraded(model: ModelProto, version: int) -> ModelProto:
    """Return the model at a later opset. The argument may lose its functions and sparse tensors."""
    start = walk.default_opset(model) or version
    if model.functions:
        inline_functions(model)
    densify_initializers(model.graph)
    densify_constants(model.graph)
    if start < 13 <= version:
        _shield_captured_softmaxes(model)
    try:
        ours = _ManualUpgrade(_with_nested_scans(model) if start < 9 <= version else model, start, version)
        result = onnx.version_converter.convert_version(ours.model, version)
    except Exception as error:  # It raises RuntimeError, ConvertError and InferenceError.
        raise OrtQuantError(
            f"The model cannot be converted from opset {start} to {version} ({one_line(error)}). "
            f"Export it with opset {version} or later."
        ) from error
    restore_references(model, result)
    ours.restore(result)
    if start < 11 <= version:
        _keep_resize_sampling(result, may_shrink=start == 10)
    if start < 13 <= version:
        _keep_hardmax_flattening(result)
    if start < 18 <= version:
        for node in walk.nodes(result.graph):
            if walk.is_op(node, "Split") and not walk.operand(node, 1):
                set_attribute(node, "num_outputs", len(node.output))
    fit_ir_version(result)
    return result


def _shield_captured_softmaxes(model: ModelProto) -> None:
    """Put an Identity after each Softmax that a subgraph reads. onnx's converter fails on such a model otherwise."""
    names = Names.of_values(model.graph)
    for scope in reversed(list(walk.graphs(model.graph))):
        captured, nodes = {name for node in scope.node for name in walk.captures(node)}, []
        for node in scope.node:
            nodes.append(node)
            is_replaced = walk.is_op(node, "Softmax", "LogSoftmax") and walk.attribute(node, "axis") != -1
            if is_replaced and node.output[0] in captured:
                result, node.output[0] = node.output[0], names.fresh(node.output[0])
                nodes.append(helper.make_node("Identity", node.output, [result]))
        if len(nodes) > len(scope.node):
            set_nodes(scope, nodes)


def _with_nested_scans(model: ModelProto) -> ModelProto:
    """Return the model at opset 9, with each Scan inside another Scan over the batch axis.

    Scan has a batch axis in opset 8, which onnx's converter would cut out of the model's inputs.
    """
    without_scans = hidden(model, lambda node: walk.is_op(node, "Scan"))
    if without_scans is model:
        return model
    result = onnx.version_converter.convert_version(without_scans, 9)
    restore_references(model, result)
    remove_where(result.opset_import, lambda entry: entry.domain == HIDDEN_DOMAIN)
    names = Names.of_values(result.graph)
    for node in reversed([node for node in walk.nodes(result.graph) if node.domain == HIDDEN_DOMAIN]):
        if node.input[0]:
            raise ValueError(f"the {walk.describe(node)} has sequence_lens, which later opsets lack")
        inputs, outputs = ([names.fresh(f"{name}_item") for name in side] for side in (node.input[1:], node.output))
        inner = helper.make_node("Scan", inputs, outputs)
        inner.attribute.extend(node.attribute)
        for attribute in inner.attribute:
            attribute.name = "scan_input_directions" if attribute.name == "directions" else attribute.name
        ends = [[ValueInfoProto(name=name) for name in side] for side in (inputs, outputs)]
        batch = helper.make_graph([inner], "batch", ends[0], ends[1])
        node.CopyFrom(
            helper.make_node("Scan", node.input[1:], node.output, node.name, body=batch, num_scan_inputs=len(inputs))
        )
    return result


def _keep_resize_sampling(model: ModelProto, may_shrink: bool) -> None:
    """Make converted Upsample and Resize nodes sample the same positions as before opset 11.

    onnx's converter leaves them with the new defaults. A nearest Resize of opset 10 rounds up along an axis that
    shrinks, and down along one that grows. Later ones round all axes alike, so a node that may do both becomes two.
    """
    names = Names.of_values(model.graph)
    given = Counter(name for scope in walk.graphs(model.graph) for name in walk.defined_names(scope))
    constants = {tensor.name: tensor for tensor in walk.initializers(model.graph)}
    makers = {node.output[0]: node for node in walk.nodes(model.graph) if walk.is_op(node, "Constant")}

    def sampling_as_before(node: NodeProto) -> list[NodeProto]:
        name = walk.operand(node, 2)
        known = constant_tensor(makers[name]) if name in makers else constants.get(name)
        scales = numpy_helper.to_array(known) if known is not None and given[name] == 1 else None
        is_nearest = walk.attribute(node, "mode", b"nearest") == b"nearest"
        shrinks = may_shrink and (scales is None or bool((scales < 1).any()))
        grows = scales is None or (scales > 1).any()
        set_attribute(node, "coordinate_transformation_mode", "asymmetric")
        set_attribute(node, "nearest_mode", "ceil" if shrinks else "floor")
        return _shrink_then_grow(node, names) if is_nearest and shrinks and grows else [node]

    replace_nodes(model.graph, lambda node: walk.is_op(node, "Resize"), sampling_as_before)


def _shrink_then_grow(node: NodeProto, names: Names) -> list[NodeProto]:
    one, down, up, shrunk = (names.fresh(f"{node.output[0]}_{part}") for part in ("one", "down", "up", "shrunk"))
    first, second = copy_of(node), copy_of(node)
    first.ClearField("name")
    first.input[2], first.output[0] = down, shrunk
    second.input[0], second.input[2] = shrunk, up
    set_attribute(second, "nearest_mode", "floor")
    return [
        helper.make_node("Constant", [], [one], value=helper.make_tensor("", TensorProto.FLOAT, [], [1])),
        helper.make_node("Min", [node.input[2], one], [down]),
        helper.make_node("Max", [node.input[2], one], [up]),
        first,
        second,
    ]


def _keep_hardmax_flattening(model: ModelProto) -> None:
    """Make a converted Hardmax treat all axes from `axis` on as one, as it did before opset 13."""
    names = Names.of_values(model.graph)

    def flattening(node: NodeProto) -> list[NodeProto]:
        shape, flat, picked = (names.fresh(f"{node.output[0]}_{part}") for part in ("shape", "flat", "picked"))
        return [
            helper.make_node("Shape", node.input, [shape]),
            helper.make_node("Flatten", node.input, [flat], axis=walk.attribute(node, "axis", 1)),
            helper.make_node("Hardmax", [flat], [picked], node.name, axis=-1),
            helper.make_node("Reshape", [picked, shape], node.output),
        ]

    def spans_axes(node: NodeProto) -> bool:
        return walk.is_op(node, "Hardmax") and walk.attribute(node, "axis", 1) != -1

    replace_nodes(model.graph, spans_axes, flattening)


HIDDEN_DOMAIN = "ortquant.hidden"
_LAST_WITH_EXPERIMENTS = 9  # Up to this opset, an operator without a schema may be one that later opsets lack.


def _has_schema(node: NodeProto, opset: int) -> bool:
    try:
        onnx.defs.get_schema(node.op_type, opset)
    except onnx.defs.SchemaError:
        return False
    return True


def hidden(model: ModelProto, is_chosen: NodeTest) -> ModelProto:
    """Return a copy with the chosen nodes in a domain that the converter skips, or `model` if none is chosen."""
    if any(map(is_chosen, walk.nodes(model.graph))):
        model = copy_of(model)
        model.opset_import.append(helper.make_opsetid(HIDDEN_DOMAIN, 1))
        for node in list(filter(is_chosen, walk.nodes(model.graph))):
            node.domain = HIDDEN_DOMAIN
    return model


class _ManualUpgrade:
    """Upgrades the nodes that onnx's converter fails on or gets wrong.

    Give `model` to the converter, as those nodes are hidden in it, and then call `restore` on the result.
    """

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
        """Upgrade the hidden nodes in the converter's result, and put them back into the default domain."""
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
    """Expand the scale and the bias of a GroupNormalization from a value per group to one per channel, for opset 21."""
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
