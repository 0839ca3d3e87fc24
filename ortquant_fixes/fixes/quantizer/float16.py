"""Fixes for the quantization of float16 models."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan, retyped
from ortquant_fixes.fixes.hosts.planner import PLAN, root_plan
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import Form, roles
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import remove_where, set_nodes
from ortquant_fixes.patching.fix import Fix, Patch, Step
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.runtime.release import release_is

# --- float16-operators ---
# Integer operators take only float32 scales. So in a float16 model, the nodes to be quantized are converted to float32,
# with Casts around them.


_FLOAT16_DEQUANTIZE, _FLOAT16_MATMUL = 19, 21


def _needs_float32(plan: Plan, node: NodeProto) -> bool:
    if plan.mode is Mode.OPERATORS and node.output[0] not in plan.ranges:
        return False  # As in a Loop's body. It will stay float.
    found = roles(plan, node)
    if any(role.form is Form.FOLLOWS for role in found.values()):
        return False
    if not any(plan.types[node.input[index]] == TensorProto.FLOAT16 for index in found):
        return False
    return node.op_type not in ("Gather", "Split") or plan.opset < _FLOAT16_DEQUANTIZE


def _add_casts(plan: Plan, scope: GraphProto, chosen: set[str], twins: dict[str, str]) -> None:
    """Put Casts around the `chosen` nodes. `twins` maps each float16 tensor to its float32 copy, once it has one."""

    def add_twin(name: str) -> str:
        twin = twins[name] = plan.names.fresh(f"{name}_float32")
        if name in plan.initializers:
            return plan.add_variant(name, twin, weights.to_array(plan.initializers[name]).astype(np.float32))
        scope.value_info.append(helper.make_tensor_value_info(twin, TensorProto.FLOAT, None))
        if name in plan.ranges:
            plan.own_ranges()[twin] = retyped(plan.ranges[name], np.float32)
        return twin

    nodes, casts_back = [], set()
    for node in scope.node:
        for subgraph in walk.subgraphs(node):
            _add_casts(plan, subgraph, chosen, dict(twins))
        after = []
        if plan.key(node) in chosen:
            for index, name in enumerate(node.input):
                if plan.types.get(name) == TensorProto.FLOAT16:
                    if name not in twins:
                        twin = add_twin(name)
                        if twin not in plan.initializers:
                            nodes.append(helper.make_node("Cast", [name], [twin], to=TensorProto.FLOAT))
                    node.input[index] = twins[name]
            for index, name in enumerate(node.output):
                if plan.types.get(name) == TensorProto.FLOAT16:
                    node.output[index] = add_twin(name)
                    after.append(helper.make_node("Cast", [twins[name]], [name], to=TensorProto.FLOAT16))
                    casts_back.add(name)
        nodes += [node, *after]
    set_nodes(scope, nodes)
    read = walk.read_names(scope)
    remove_where(scope.node, lambda node: plan.key(node) in casts_back and plan.key(node) not in read)


def _compute_in_float32(plan: Plan) -> None:
    if plan.mode is Mode.QDQ or TensorProto.FLOAT16 not in plan.types.values():
        return
    chosen = [node for node in plan.wanted if _needs_float32(plan, node)]
    matmul_takes_float16 = plan.mode is Mode.OPERATORS and plan.opset >= _FLOAT16_MATMUL and release_is(">=1.21")
    if any(node.op_type != "MatMul" or not matmul_takes_float16 for node in chosen):
        _add_casts(plan, plan.graph, set(map(plan.key, chosen)), {})
        plan.refresh()


def _probe_float16_operators() -> bool:
    text = "g (float16[2, 4] x) => (float16[2, 4] y) { y = MatMul(x, w) }"
    source = probing.model(text, w=np.eye(4, dtype=np.float16))
    return probing.differs(source, probing.dynamic(source))


FLOAT16_OPERATORS = Fix(
    name="float16-operators",
    fault="A float16 model gets integer operators that take only float32, and does not load.",
    probe=_probe_float16_operators,
    cure=(Step(PLAN, _compute_in_float32),),
)


# --- range-types ---
# A float16 tensor needs a float16 range, so that its scale has the same type. Upstream gives every Softmax a float32
# range, and the calibration cache of the histogram methods holds float32 ranges too.


def _match_range_types(plan: Plan) -> None:
    for name, entry in list(plan.ranges.items()):
        is_float16 = plan.types.get(name) == TensorProto.FLOAT16
        if is_float16 and hasattr(entry, "lowest") and entry.lowest.dtype != np.float16:
            log_change(RANGE_TYPES, [f"the range of {name!r}"])
            plan.ranges[name] = retyped(entry, np.float16)


def _match_after_adjusting(proceed: Any, quantizer: Any) -> None:
    plan = root_plan(quantizer)
    measured = dict(plan.ranges) if plan else {}
    proceed(quantizer)
    if plan:
        for name, entry in measured.items():
            is_reset = plan.types.get(name) == TensorProto.FLOAT16 and plan.ranges[name] is not entry
            if is_reset and plan.mode is Mode.QDQ and 0 < entry.range_value[1] < plan.ranges[name].range_value[1] / 16:
                plan.ranges[name] = entry  # The range 0 to 1 would leave the Softmax of a long row almost no levels.
        _match_range_types(plan)


def _scale_in_type_of_range(proceed: Any, rmin: Any, *args: Any, **kwargs: Any) -> Any:
    """Cast the scale back to the range's type, as the option MinimumRealRange turns it into float64."""
    zero_point, scale = proceed(rmin, *args, **kwargs)
    return [zero_point, scale.astype(rmin.dtype)]


def _probe_range_types() -> bool:
    source = probing.model("g (float16[2, 4] x) => (float16[2, 4] y) { y = Softmax(x) }", 19, 9)
    return probing.differs(source, probing.static(source))


RANGE_TYPES = Fix(
    name="range-types",
    fault="A float16 tensor gets a float32 scale, after a Softmax or from the calibration cache.",
    probe=_probe_range_types,
    cure=(
        Step(PLAN, _match_range_types),
        Patch(seams.ADJUST_RANGES, _match_after_adjusting),
        Patch(seams.SCALE, _scale_in_type_of_range, "<1.20"),
    ),
)


# --- float16-ranges ---
# The scale of a very wide or very narrow float16 range is computed in float32. In float16 a wide range overflows, and a
# narrow one gives a subnormal scale, which upstream replaces with 1.


_LEAST_FLOAT16 = 2.0**-24


def _float16_scale(proceed: Any, rmin: Any, rmax: Any, *args: Any, **kwargs: Any) -> Any:
    if rmax.dtype != np.float16:
        return proceed(rmin, rmax, *args, **kwargs)
    zero_point, scale = proceed(rmin.astype(np.float32), rmax.astype(np.float32), *args, **kwargs)
    limits = np.finfo(np.float16)
    if limits.tiny <= scale < limits.max / 255:
        return proceed(rmin, rmax, *args, **kwargs)
    log_change(FLOAT16_RANGES, [f"the scale of the range {rmin} to {rmax}"])
    return [zero_point, np.asarray(np.maximum(scale, _LEAST_FLOAT16), np.float16)]


def _probe_float16_ranges() -> bool:
    bounds, limits = np.array([[-0.004], [0.004]], np.float16), (np.array(0, np.uint8), np.array(255, np.uint8))
    return bool(seams.upstream("quantization.quant_utils").compute_scale_zp(*bounds, *limits)[1] == 1)


FLOAT16_RANGES = Fix(
    name="float16-ranges",
    fault="A wide float16 range overflows, and a narrow one gets the scale 1.",
    releases=">=1.18,<1.32",
    probe=_probe_float16_ranges,
    cure=(Patch(seams.SCALE, _float16_scale),),
)


# --- restricted-scales ---
# With `ActivationRestrictedAsymmetric`, upstream returns a float32 scale for a float16 tensor. It is cast to float16.


def _restricted_scale_in_float16(proceed: Any, rmin: Any, rmax: Any, *args: Any, **kwargs: Any) -> Any:
    zero_point, scale = proceed(rmin, rmax, *args, **kwargs)
    if getattr(rmax, "dtype", None) == np.float16:
        log_change(RESTRICTED_SCALES, [f"the scale of the range {rmin} to {rmax}"])
        scale = np.asarray(np.maximum(scale, np.nextafter(np.float16(0), np.float16(1))), np.float16)
    return zero_point, scale


def _probe_restricted_scales() -> bool:
    source = probing.model("g (float16[2, 4] x) => (float16[2, 4] y) { y = Add(x, x) }", 19, 9)
    options = {"ActivationRestrictedAsymmetric": True}
    return probing.differs(
        source, probing.static(source, activation_type=seams.upstream().QuantType.QUInt8, extra_options=options)
    )


RESTRICTED_SCALES = Fix(
    name="restricted-scales",
    fault="`ActivationRestrictedAsymmetric` gives a float16 tensor a float32 scale.",
    releases=">=1.27",
    probe=_probe_restricted_scales,
    cure=(Patch(seams.seam("quant_utils", "snap_zero_point_to_uint8", "rmin rmax"), _restricted_scale_in_float16),),
)
