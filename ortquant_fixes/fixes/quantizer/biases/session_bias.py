"""A float bias that a default session would lose is added by a node of its own.

The file keeps a bias in float with `QuantizeBias=False`, or if a Constant node gives it. From 1.21 on, the session's
optimizer rounds it to int32 all the same, at the input's scale times the weight's, and does not check that it fits.
Some releases then also multiply it by a Gemm's `alpha`. The optimizer leaves an Add alone.
"""

from __future__ import annotations

from functools import partial

import numpy as np
from onnx import GraphProto, NodeProto, helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.quantizer.biases.int32_biases import INT32_MAX
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import remove_named, remove_where, replace_own_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.graph.qdq import Pairs
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime.release import release_is

_LAYERS = ("Conv", "ConvTranspose", "Gemm")
_MISAPPLIES_ALPHA = "<1.28"


def _spatial_rank(node: NodeProto, pairs: Pairs) -> int:
    """Of a convolution, or 0 if it is unknown."""
    weight = pairs.weight(node.input[1])
    return len(walk.attribute(node, "kernel_shape", ()) if weight is None else weight.dims[2:])


def _loses_its_bias(node: NodeProto, pairs: Pairs) -> bool:
    if not walk.is_op(node, *_LAYERS) or walk.operand(node, 2) not in pairs.constants:
        return False
    if not pairs.is_rounded_next(node) and release_is(">=1.22"):
        return False
    input_scale, weight_scale = map(pairs.scale, node.input[:2])
    bias = weights.to_array(pairs.constants[node.input[2]])
    if input_scale is None or weight_scale is None or bias.ndim != 1 or weight_scale.size not in (1, bias.size):
        return False
    if node.op_type != "Gemm" and not _spatial_rank(node, pairs):
        return False
    has_alpha = walk.attribute(node, "alpha", 1.0) != 1
    if has_alpha and release_is(_MISAPPLIES_ALPHA) and all(map(pairs.has_eight_bits, node.input[:2])):
        return True
    with np.errstate(all="ignore"):  # As the session computes it, in the model's own float type.
        steps = bias / (input_scale.ravel() * weight_scale.ravel())
    return not (np.abs(steps.astype(np.float64)) <= INT32_MAX).all()


def _with_separate_bias(graph: GraphProto, node: NodeProto, pairs: Pairs, names: Names) -> list[NodeProto]:
    """Take the bias out of the node, and return the node with the Add that follows it."""
    bias = weights.to_array(pairs.constants[node.input[2]])
    if node.op_type == "Gemm":
        bias = bias * bias.dtype.type(walk.attribute(node, "beta", 1.0))
    else:
        bias = bias.reshape(-1, *[1] * _spatial_rank(node, pairs))
    added = names.fresh(f"{node.input[2]}_added")
    graph.initializer.append(weights.from_array(bias, added))
    result = node.output[0]
    node.output[0] = names.fresh(f"{result}_without_bias")
    del node.input[2]
    return [node, helper.make_node("Add", [node.output[0], added], [result])]


def _separate_biases(plan: Plan) -> None:
    if plan.mode is not Mode.QDQ:
        return
    if plan.quantizer.quantize_bias and not any(node.op_type == "Constant" for node in plan.graph.node):
        return
    graph, pairs = plan.graph, Pairs(plan.graph)
    biases = {node.output[0]: node.input[2] for node in graph.node if _loses_its_bias(node, pairs)}
    if not biases:
        return
    separated = partial(_with_separate_bias, graph, pairs=pairs, names=Names.of_values(graph))
    replace_own_nodes(graph, lambda node: node.output[0] in biases, separated)
    unread = set(biases.values()) - walk.read_names(graph) - {value.name for value in graph.input}
    remove_named(graph.initializer, unread)
    remove_where(graph.node, lambda node: node.output[0] in unread)


def _probe() -> bool:
    text = "g (float[1, 1, 2, 2] x) => (float[1, 1, 2, 2] y) { y = Conv(x, w, b) }"
    source = probing.model(text, w=np.full((1, 1, 1, 1), 1e-9, np.float32), b=np.array([3], np.float32))
    unsigned = seams.upstream().QuantType.QUInt8  # For signed weights upstream widens the scale itself.
    result = probing.static(
        source, activation_type=unsigned, weight_type=unsigned, extra_options={"QuantizeBias": False}
    )
    return probing.differs(source, result, optimize=True)


SESSION_BIAS = Fix(
    name="session-bias",
    fault="A default session rounds a float bias to int32 itself, and loses it if it overflows.",
    releases=">=1.21",
    probe=_probe,
    cure=(Step(FINISH, _separate_biases),),
)
