"""A layer whose weight has scales along an unusual axis is kept from being fused into an integer operator.

Those operators take one scale per output channel. The optimizer fuses the layer whatever the axis is, and the result
then fails when it runs or, if the weight is square, is wrong.
"""

from __future__ import annotations

import math

import numpy as np
from onnx import NodeProto, TensorProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.layers import channel_axis
from ortquant_fixes.graph.qdq import Pairs, keep_unfused
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime.release import release_is


def _is_fused(node: NodeProto, has_quantized_output: bool) -> bool:
    """Whether the optimizer fuses the node without looking at the axis."""
    if node.op_type == "Conv":
        return has_quantized_output
    return node.op_type == "Gemm" or not has_quantized_output or release_is("<1.32")


def _is_output_axis(node: NodeProto, axis: int, rank: int) -> bool:
    return axis % rank == channel_axis(node, rank) and (node.op_type != "MatMul" or rank == 2)


def _misread_operand(node: NodeProto, pairs: Pairs) -> int | None:
    """The position of the operand that a fused kernel would misread."""
    if not walk.is_op(node, "Conv", "Gemm", "MatMul") or not all(map(pairs.has_eight_bits, node.input[:2])):
        return None
    if not _is_fused(node, node.output[0] in pairs.quantized):
        return None
    left, right = (pairs.dequantizers[name] for name in node.input[:2])

    def has_scales_per_axis(source: NodeProto) -> bool:
        return math.prod(pairs.constants[source.input[2]].dims) > 1 and not walk.attribute(source, "block_size")

    weight, axis = pairs.weight(node.input[1]), walk.attribute(right, "axis", 1)
    if weight is not None and has_scales_per_axis(right) and not _is_output_axis(node, axis, len(weight.dims)):
        return 1
    # The kernels take one scale for the left operand. With a signed one, the optimizer does not fuse.
    return 0 if has_scales_per_axis(left) and pairs.constants[left.input[2]].data_type == TensorProto.UINT8 else None


def _keep_apart(plan: Plan) -> None:
    if plan.mode is not Mode.QDQ or not (plan.request.per_channel or plan.overrides):
        return
    pairs, slots = Pairs(plan.graph), {}
    for node in walk.nodes(plan.graph):
        if (slot := _misread_operand(node, pairs)) is not None:
            slots[node.output[0]] = slot
            plan.note("Runs in float, as no integer kernel takes scales along that axis", walk.describe(node))
    keep_unfused(plan.graph, slots)


def _probe() -> bool:
    rows_of_different_sizes = np.array([[1, -1], [9, 7]], np.float32)
    source = probing.model("g (float[8, 2] x) => (float[8, 2] y) { y = Gemm(x, w) }", w=rows_of_different_sizes)
    overrides = {"w": [{"quant_type": seams.upstream().QuantType.QInt8, "axis": 0}]}
    result = probing.static(source, reduce_range=True, extra_options={"TensorQuantOverrides": overrides})
    return probing.differs(source, result, optimize=True)


UNFUSABLE_SCALES = Fix(
    name="unfusable-scales",
    fault="With scales along another axis than the output channels, a default session gives wrong results or fails.",
    probe=_probe,
    cure=(Step(FINISH, _keep_apart),),
)
