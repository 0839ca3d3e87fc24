"""What the spec fixes about a result when its sizes arrive only at run time, and onnx's inference says nothing."""

from __future__ import annotations

from onnx import NodeProto

from ortquant_fixes.fixes.hosts.shape_view import View
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.types import Dim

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
    """The input whose type and shape an output has, for operators that onnx has no inference for."""
    if node.op_type in _OPTIMIZERS:
        parameters = len(node.output) // (1 + _OPTIMIZERS[node.op_type])
        return str(node.input[2 + index % parameters])
    return None


def _changed_axes(view: View, node: NodeProto) -> list[int]:
    """The axes whose size the node changes, if it is known to leave all others as they are."""
    if node.op_type in ("Split", "TopK"):
        return [walk.attribute(node, "axis", 0 if node.op_type == "Split" else -1)]
    if node.op_type in ("Pad", "Slice") and (axes := view.numbers(walk.operand(node, 3))) is not None:
        return list(axes.flat)
    return walk.attribute(node, "axes", []) if node.op_type in ("Resize", "CenterCropPad") else []


def known_dims(view: View, node: NodeProto) -> list[Dim] | None:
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
    """The result's rank, from that of the data and the `count` of axes or sizes in the second input."""
    if node.op_type.startswith("Reduce"):
        return rank - count if count or walk.attribute(node, "noop_with_empty_axes", 0) else 0
    if node.op_type == "Unsqueeze":
        return rank + count
    if node.op_type == "Squeeze" and count:
        return rank - count
    return max(rank, count) if node.op_type == "Expand" else None
