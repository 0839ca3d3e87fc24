"""A layer whose weight has scales along an unusual axis is kept from being fused into an integer operator.

Those operators take one scale per output channel. The optimizer fuses the layer whatever the axis is, and the result
then fails when it runs or, if the weight is square, is wrong. A Max with one input, which changes no value, prevents
that.
"""

from __future__ import annotations

import math

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.patching.fix import Fix, Kind, Step
from ortquant_fixes.runtime.release import QUANTIZER_RELEASES, release_is

_EIGHT_BITS = (TensorProto.INT8, TensorProto.UINT8)


def _is_fused(node: NodeProto, has_quantized_output: bool) -> bool:
    """Whether the optimizer fuses the node without looking at the axis."""
    if node.op_type == "Conv":
        return has_quantized_output
    return node.op_type == "Gemm" or not has_quantized_output or release_is("<1.32")


def _is_output_axis(node: NodeProto, axis: int, rank: int) -> bool:
    if node.op_type == "MatMul":
        return rank == 2 and axis % rank == 1
    return axis % rank == (0 if node.op_type == "Conv" or walk.attribute(node, "transB", 0) else 1)


def _operands_at_risk(scope: GraphProto, tensors: dict[str, TensorProto]) -> dict[str, int]:
    """By the output of each layer that a fused kernel would misread, the position of the operand that causes it."""
    quantizers = {node.output[0]: node.input[0] for node in scope.node if node.op_type == "QuantizeLinear"}
    quantized = set(quantizers.values())
    dequantizers = {
        node.output[0]: node
        for node in scope.node
        if node.op_type == "DequantizeLinear"
        and walk.operand(node, 2) in tensors
        and tensors[node.input[2]].data_type in _EIGHT_BITS
    }

    def has_scales_per_axis(source: NodeProto) -> bool:
        return math.prod(tensors[source.input[2]].dims) > 1 and not walk.attribute(source, "block_size")

    found = {}
    for node in scope.node:
        if not walk.is_op(node, "Conv", "Gemm", "MatMul") or not all(name in dequantizers for name in node.input[:2]):
            continue
        if not _is_fused(node, node.output[0] in quantized):
            continue
        left, right = (dequantizers[name] for name in node.input[:2])
        weight = tensors.get(quantizers.get(right.input[0], right.input[0]))  # Also with `AddQDQPairToWeight`.
        # The kernels take one scale for the left operand. With a signed one, the optimizer does not fuse.
        if has_scales_per_axis(left) and tensors[left.input[2]].data_type == TensorProto.UINT8:
            found[node.output[0]] = 0
        axis = walk.attribute(right, "axis", 1)
        if weight is not None and has_scales_per_axis(right) and not _is_output_axis(node, axis, len(weight.dims)):
            found[node.output[0]] = 1
    return found


def _keep_apart(plan: Plan) -> None:
    if plan.mode is not Mode.QDQ or not (plan.request.per_channel or plan.overrides):
        return
    scopes = list(walk.graphs(plan.graph))
    tensors = {tensor.name: tensor for scope in scopes for tensor in scope.initializer}
    for scope in reversed(scopes):
        at_risk = _operands_at_risk(scope, tensors)
        if not at_risk:
            continue
        names, nodes = Names.of_values(plan.graph), []
        for node in scope.node:
            if node.output[0] in at_risk:
                slot = at_risk[node.output[0]]
                nodes.append(helper.make_node("Max", [node.input[slot]], [names.fresh(node.input[slot])]))
                node.input[slot] = nodes[-1].output[0]
                plan.note("Runs in float, as no integer kernel takes scales along that axis", walk.describe(node))
            nodes.append(node)
        set_nodes(scope, nodes)


def _probe() -> bool:
    rows_of_different_sizes = np.array([[1, -1], [9, 7]], np.float32)
    source = probing.model("g (float[8, 2] x) => (float[8, 2] y) { y = Gemm(x, w) }", w=rows_of_different_sizes)
    overrides = {"w": [{"quant_type": probing.upstream().QuantType.QInt8, "axis": 0}]}
    result = probing.static(source, reduce_range=True, extra_options={"TensorQuantOverrides": overrides})
    return probing.differs(source, result, optimize=True)


FIX = Fix(
    name="unfusable-scales",
    kind=Kind.CORRECTNESS,
    fault="With scales along another axis than the output channels, a default session gives wrong results or fails.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(Step(FINISH, _keep_apart),),
)
