"""Sources of a node's output types other than upstream's rule: onnx's inference, a session, and the operator's spec."""

from __future__ import annotations

import re

import onnx
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

from ortquant_fixes.fixes.hosts.shape_view import View
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.types import Dim
from ortquant_fixes.runtime import sessions

# --- Asking onnx and onnxruntime ---
# The node is put into a model of its own, which then goes to onnx's shape inference or into a session.


def lone_model(view: View, node: NodeProto) -> ModelProto:
    """Return a model of this node alone, with the known values of its inputs as initializers."""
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
    """Return the output types that onnx's shape inference finds for the node, given its known constants."""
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
    """Return the output types that a session reports. It knows onnxruntime's operators and registered libraries."""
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


# --- What the operator's specification fixes ---
# If an output's sizes depend on values at run time, onnx's inference often gives no shape at all. The specification
# still fixes its rank, and sometimes some of its sizes.


_FIXED_RANK = {
    **dict.fromkeys(("BlackmanWindow", "HammingWindow", "HannWindow", "Range", "Shape"), 1),
    **dict.fromkeys(("MelWeightMatrix", "NonZero", "Flatten", "Gemm", "NonMaxSuppression"), 2),
    "STFT": 4,
}
_SAME_RANK = {
    *("CenterCropPad", "MaxUnpool", "Pad", "Resize", "Upsample", "Slice", "Split", "Tile", "TopK", "DFT", "Concat"),
    *("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool", "GridSample", "DepthToSpace", "SpaceToDepth"),
}
_SAME_SHAPE = {"Not", "Binarizer", "LabelEncoder", "CategoryMapper", "Scaler", "Imputer", "Normalizer"}
_OPTIMIZERS = {"Adagrad": 1, "Momentum": 1, "Adam": 2}  # The number of states per parameter.


def _unknown(rank: int | None) -> list[Dim] | None:
    return None if rank is None or rank < 0 else [None] * rank


def like_input(node: NodeProto, index: int) -> str | None:
    """Return the input whose type and shape an output has, for operators that onnx has no inference for."""
    if node.op_type in _OPTIMIZERS:
        parameters = len(node.output) // (1 + _OPTIMIZERS[node.op_type])
        return str(node.input[2 + index % parameters])
    return None


def _changed_axes(view: View, node: NodeProto) -> list[int]:
    """Return the axes whose size the node changes, if it is known to leave all others as they are."""
    if node.op_type in ("Split", "TopK"):
        return [walk.attribute(node, "axis", 0 if node.op_type == "Split" else -1)]
    if node.op_type in ("Pad", "Slice") and (axes := view.numbers(walk.operand(node, 3))) is not None:
        return list(axes.flat)
    return walk.attribute(node, "axes", []) if node.op_type in ("Resize", "CenterCropPad") else []


def known_dims(view: View, node: NodeProto) -> list[Dim] | None:
    """Return the output's shape with None for each unknown size, or None if even its rank is unknown."""
    op, data = node.op_type, view.dims(walk.operand(node, 0))
    count = view.length(walk.operand(node, 1))
    if op in _FIXED_RANK:
        return _unknown(_FIXED_RANK[op])
    if op in ("Reshape", "AffineGrid"):
        return _unknown(count)
    if op == "ConstantOfShape":
        return _unknown(view.length(node.input[0]))
    if op == "Col2Im":
        return _unknown(None if count is None else count + 2)
    if data is None:
        return None
    if op in _SAME_SHAPE:
        return data
    if axes := _changed_axes(view, node):
        return [None if axis in axes or axis - len(data) in axes else size for axis, size in enumerate(data)]
    if op == "ArrayFeatureExtractor":
        return [*(data[:-1] or [1]), count]
    if op in _SAME_RANK or (op.startswith("Reduce") and walk.attribute(node, "keepdims", 1)):
        return _unknown(len(data))
    if op == "OneHot":
        return _unknown(len(data) + 1)
    return None if count is None else _unknown(_rank_by_axes(node, len(data), count))


def _rank_by_axes(node: NodeProto, rank: int, count: int) -> int | None:
    """Return the output's rank, given the data's rank and the `count` of axes or sizes in the second input."""
    if node.op_type.startswith("Reduce"):
        return rank - count if count or walk.attribute(node, "noop_with_empty_axes", 0) else 0
    if node.op_type == "Unsqueeze":
        return rank + count
    if node.op_type == "Squeeze" and count:
        return rank - count
    return max(rank, count) if node.op_type == "Expand" else None
