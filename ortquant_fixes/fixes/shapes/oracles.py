"""Second opinions on one node: onnx's own inference with the known constants, and an onnxruntime session."""

from __future__ import annotations

import re

import onnx
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

from ortquant_fixes.fixes.hosts.shape_view import View
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.runtime import sessions


def lone_model(view: View, node: NodeProto) -> ModelProto:
    """A model of this node alone, with the known values of its inputs as initializers."""
    source = view.inference.out_mp_
    model = ModelProto(ir_version=max(source.ir_version, 4), opset_import=source.opset_import)
    model.functions.extend(source.functions)
    model.graph.name = "node"
    model.graph.node.append(node)
    for name in dict.fromkeys(walk.reads(node)):
        if (constant := view.numbers(name)) is not None:
            model.graph.initializer.append(numpy_helper.from_array(constant, name))
        else:
            model.graph.input.append(ValueInfoProto(name=name, type=view.type(name)))
    model.graph.output.extend(ValueInfoProto(name=name) for name in node.output if name)
    return model


def by_onnx(view: View, node: NodeProto) -> dict[str, TypeProto]:
    try:
        result = onnx.shape_inference.infer_shapes(lone_model(view, node))
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return {}
    kinds = {value.name: copy_of(value.type) for value in result.graph.output}
    for kind in kinds.values():
        view.drop_invented_sizes(node, kind)
        if node.op_type == "Einsum":  # onnx takes each size from one operand, and onnxruntime broadcasts them.
            for dim in kind.tensor_type.shape.dim:
                dim.Clear()
    return kinds


def by_session(view: View, node: NodeProto) -> dict[str, TypeProto]:
    """Knows onnxruntime's own operators and those of registered libraries."""
    try:
        outputs = sessions.Session(
            lone_model(view, node).SerializeToString(), sessions.for_loading(sessions.NONE)
        ).outputs
    except Exception:  # It does not know the operator either.
        return {}
    kinds = {}
    for output in outputs:
        if match := re.fullmatch(r"tensor\((\w+)\)", output.type):
            # A session reports a scalar and an unknown rank alike.
            element = TensorProto.DataType.Value(match[1].upper())
            kinds[output.name] = helper.make_tensor_type_proto(element, output.shape or None)
    return kinds
