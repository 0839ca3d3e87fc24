"""Fixes for quantization to float8."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH, MAKE_LOADABLE, PLAN, PLANNER, root_plan
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import Form, roles
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import as_max_and_min, replace_nodes, set_nodes
from ortquant_fixes.graph.names import Names
from ortquant_fixes.patching.fix import Fix, Patch, Step
from ortquant_fixes.patching.runner import log_change

# --- contrib-operators ---
# The Q/DQ nodes of com.microsoft support neither float8 nor `BlockSize`, so the standard ones are used with those.


def _use_standard_operators(plan: Plan) -> None:
    if plan.mode is Mode.QDQ and plan.quantizer.qdq_op_domain:
        has_blocks = getattr(plan.quantizer, "block_size", 0) and any(
            role.form is Form.WEIGHT and len(plan.initializers[node.input[index]].dims) == 2
            for node in plan.wanted
            for index, role in roles(plan, node).items()
        )
        if has_blocks or plan.request.weight_type == TensorProto.FLOAT8E4M3FN:
            plan.quantizer.qdq_op_domain = None
            plan.note("Ignored, as those operators take neither float8 nor blocks", "UseQDQContribOps")


def _probe_contrib_operators() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", 19, 9, w=(4, 4))
    return probing.differs(source, probing.float8(source, extra_options={"UseQDQContribOps": True}))


CONTRIB_OPERATORS = Fix(
    name="contrib-operators",
    fault="`UseQDQContribOps` with float8 or `BlockSize` gives a model that does not load.",
    probe=_probe_contrib_operators,
    cure=(Step(PLAN, _use_standard_operators),),
)


# --- float8-ranges ---
# A float8 scale is computed from a standard deviation, which the range that upstream sets for a Softmax lacks. A fixed
# one is added.


# float8 reaches about 4.5 standard deviations, so this one covers all probabilities.
_DEVIATION = 0.25


def _add_deviations(proceed: Any, quantizer: Any) -> None:
    proceed(quantizer)
    plan = root_plan(quantizer)
    if plan and plan.request.activation_type == TensorProto.FLOAT8E4M3FN:
        for name in (node.output[0] for node in plan.graph.node if node.op_type == "Softmax"):
            if (entry := plan.ranges.get(name)) is not None and not hasattr(entry, "std"):
                log_change(FLOAT8_RANGES, [f"the range of {name!r}"])
                entry.avg, entry.std = (np.array(value, entry.lowest.dtype) for value in (0, _DEVIATION))


def _probe_float8_ranges() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = Softmax(x) }", 19, 9)
    return probing.differs(source, probing.float8(source))


FLOAT8_RANGES = Fix(
    name="float8-ranges",
    fault="float8 quantization crashes on a Softmax.",
    probe=_probe_float8_ranges,
    cure=(
        PLANNER,
        Patch(seams.ADJUST_RANGES, _add_deviations),
    ),
)


# --- float8-constants ---
# A tensor whose values are all equal has a standard deviation of 0, which would give it the float8 scale 0. It gets the
# scale 1.


def _replace_zero_scale(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    zero_point, scale = proceed(*args, **kwargs)
    log_change(FLOAT8_CONSTANTS, [] if scale > 0 else ["a scale of 0"])
    return [zero_point, scale if scale > 0 else np.ones_like(scale)]


def _probe_float8_constants() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = Add(x, c) }", 19, 9, c=np.zeros(4, np.float32))
    result = probing.float8(source)
    return not all(numpy_helper.to_array(t).all() for t in result.graph.initializer if t.name.endswith("_scale"))


FLOAT8_CONSTANTS = Fix(
    name="float8-constants",
    fault="A float8 constant with one value, such as zeros, gets the scale 0 and turns into NaN.",
    probe=_probe_float8_constants,
    cure=(Patch(seams.seam("quant_utils", "compute_scale_zp_float8", "element_type std"), _replace_zero_scale),),
)


# --- float8-clamps ---
# onnxruntime's optimizer takes a Relu or Clip before a float8 QuantizeLinear for redundant, as it would be before an
# integer one. It removes a Relu, and fails on a Clip. So these nodes are rewritten as Max and Min.


def _as_max_and_min(plan: Plan, node: NodeProto, names: Names, element_type: int) -> list[NodeProto]:
    if node.op_type != "Relu":
        return as_max_and_min(node, node.input[1:], names)
    zero, name = np.zeros((), helper.tensor_dtype_to_np_dtype(element_type)), names.fresh(f"{node.output[0]}_zero")
    plan.graph.initializer.append(numpy_helper.from_array(zero, name))
    return as_max_and_min(node, [name], names)


def _rewrite_clamps(plan: Plan) -> None:
    if plan.request.activation_type != TensorProto.FLOAT8E4M3FN:
        return
    names = Names.of_values(plan.graph)
    types = {tensor.name: tensor.data_type for tensor in walk.initializers(plan.graph)}
    for scope in reversed(list(walk.graphs(plan.graph))):
        # This maps each quantized tensor to its float type, which is the type of its scale.
        quantized = {
            node.input[0]: types[node.input[1]]
            for node in scope.node
            if node.op_type == "QuantizeLinear" and types.get(walk.operand(node, 2)) == TensorProto.FLOAT8E4M3FN
        }
        nodes = []
        for node in scope.node:
            is_clamp = walk.is_op(node, "Relu", "Clip") and node.output[0] in quantized
            nodes += _as_max_and_min(plan, node, names, quantized[node.output[0]]) if is_clamp else [node]
        set_nodes(scope, nodes)


def _probe_float8_clamps() -> bool:
    source = probing.model("g (float[8, 8] x) => (float[8, 8] y) { r = Relu(x)  y = Sub(r, x) }", 19, 9)
    return probing.differs(source, probing.float8(source, op_types_to_quantize=["Sub"]), optimize=True)


FLOAT8_CLAMPS = Fix(
    name="float8-clamps",
    fault="In a default session, a float8 model loses its Relu, and does not load with a Clip.",
    probe=_probe_float8_clamps,
    cure=(Step(FINISH, _rewrite_clamps),),
)


# --- float8-fusions ---
# The optimizer would fuse the nodes between float8 Q/DQ nodes into integer operators, and then fail.
#
# It fuses no node whose output has a second reader, so each gets one: a Size node that nothing uses. If that is not
# enough, a Max with one input goes after each DequantizeLinear. That changes no value, and unlike an Identity it is not
# optimized away. It is tried second because it also hides the quantization from execution providers that have float8
# kernels.


def _float8_constants(model: ModelProto) -> set[str]:
    return {tensor.name for tensor in walk.initializers(model.graph) if tensor.data_type == TensorProto.FLOAT8E4M3FN}


def _add_second_readers(model: ModelProto) -> bool:
    names, float8 = Names.of_values(model.graph), _float8_constants(model)
    for scope in walk.graphs(model.graph):
        computed = {name for node in scope.node for name in node.output}
        for node in list(scope.node):
            if node.op_type == "QuantizeLinear" and node.input[0] in computed and walk.operand(node, 2) in float8:
                scope.node.append(helper.make_node("Size", node.input[:1], [names.fresh(f"{node.input[0]}_size")]))
    return bool(float8)


def _add_max_after_dequantizing(model: ModelProto) -> bool:
    names, float8 = Names.of_values(model.graph), _float8_constants(model)

    def reads_float8(node: NodeProto) -> bool:
        return node.op_type == "DequantizeLinear" and not float8.isdisjoint(node.input)

    def with_a_max(node: NodeProto) -> list[NodeProto]:
        result, node.output[0] = node.output[0], names.fresh(node.output[0])
        return [node, helper.make_node("Max", node.output, [result])]

    replace_nodes(model.graph, reads_float8, with_a_max)
    return bool(float8)


def _probe_float8_fusions() -> bool:
    source = probing.model("g (float[16, 8] x) => (float[16, 8] y) { y = MatMul(x, w) }", 19, 9, w=(8, 8))
    result = probing.float8(source)
    return probing.differs(source, result, optimize=True) or probing.lacks(result, "QuantizeLinear")


FLOAT8_FUSIONS = Fix(
    name="float8-fusions",
    fault="A float8 model with a MatMul does not load in a default session.",
    releases=">=1.18,<1.32",
    probe=_probe_float8_fusions,
    cure=(Step(MAKE_LOADABLE, _add_second_readers), Step(MAKE_LOADABLE, _add_max_after_dequantizing)),
    needs=("default-session",),
)
