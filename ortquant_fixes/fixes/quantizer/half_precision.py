"""float16 models. Integer operators take float32 scales, so their nodes are computed in float32 between Casts."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.quantizer.plan import Plan
from ortquant_fixes.fixes.quantizer.planning import PLAN, root_plan
from ortquant_fixes.fixes.quantizer.preparation import Mode
from ortquant_fixes.fixes.quantizer.roles import Kind, roles
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import set_nodes
from ortquant_fixes.patching.fix import Fix, Patch, Step

_FLOAT16_DEQUANTIZE = 19


def _retyped(entry: Any, dtype: Any) -> Any:
    low, high = (np.asarray(bound, dtype) for bound in entry.range_value)
    return type(entry)(lowest=low, highest=high)


def _needs_float32(plan: Plan, node: NodeProto) -> bool:
    found = roles(plan, node)
    if not any(
        plan.types[node.input[i]] == TensorProto.FLOAT16 and r.kind is not Kind.FOLLOWS for i, r in found.items()
    ):
        return False
    return node.op_type not in ("Gather", "Split") or plan.opset < _FLOAT16_DEQUANTIZE


def _widen_scope(plan: Plan, scope: GraphProto, chosen: set[str], twins: dict[str, str]) -> None:
    def twin_of(name: str) -> str:
        twin = twins[name] = plan.names.fresh(f"{name}_float32")
        if name in plan.initializers:
            return plan.add_variant(name, twin, weights.to_array(plan.initializers[name]).astype(np.float32))
        scope.value_info.append(helper.make_tensor_value_info(twin, TensorProto.FLOAT, None))
        if name in plan.ranges:
            plan.ranges[twin] = _retyped(plan.ranges[name], np.float32)
        return twin

    nodes, back = [], {}
    for node in scope.node:
        for subgraph in walk.subgraphs(node):
            _widen_scope(plan, subgraph, chosen, dict(twins))
        after = []
        if plan.key(node) in chosen:
            for index, name in enumerate(node.input):
                if plan.types.get(name) == TensorProto.FLOAT16:
                    if name not in twins and twin_of(name) not in plan.initializers:
                        nodes.append(helper.make_node("Cast", [name], [twins[name]], to=TensorProto.FLOAT))
                    node.input[index] = twins[name]
            for index, name in enumerate(node.output):
                if plan.types.get(name) == TensorProto.FLOAT16:
                    node.output[index] = twin_of(name)
                    back[name] = helper.make_node("Cast", [twins[name]], [name], to=TensorProto.FLOAT16)
                    after.append(back[name])
        nodes += [node, *after]
    read = {name for node in nodes for name in walk.reads(node)} | {value.name for value in scope.output}
    set_nodes(scope, (node for node in nodes if plan.key(node) not in back or plan.key(node) in read))


def _widen(plan: Plan) -> None:
    if plan.mode is Mode.QDQ or TensorProto.FLOAT16 not in plan.types.values():
        return
    if chosen := {plan.key(node) for node in plan.wanted if _needs_float32(plan, node)}:
        _widen_scope(plan, plan.graph, chosen, {})
        plan.refresh()


def _keep_range_types(proceed: Any, quantizer: Any) -> None:
    """Upstream gives every Softmax a float32 range, and so a float32 scale."""
    proceed(quantizer)
    if plan := root_plan(quantizer):
        for name in (node.output[0] for node in plan.wanted if node.op_type == "Softmax"):
            if plan.types.get(name) == TensorProto.FLOAT16 and name in plan.ranges:
                plan.ranges[name] = _retyped(plan.ranges[name], np.float16)


def _float16_scale(proceed: Any, rmin: Any, rmax: Any, *args: Any, **kwargs: Any) -> Any:
    """These releases overflow on a wide float16 range, and give a narrow one the scale 1."""
    if rmax.dtype != np.float16:
        return proceed(rmin, rmax, *args, **kwargs)
    zero_point, scale = proceed(rmin.astype(np.float32), rmax.astype(np.float32), *args, **kwargs)
    limits = np.finfo(np.float16)
    if limits.tiny <= scale < limits.max / 255:
        return proceed(rmin, rmax, *args, **kwargs)
    return [zero_point, np.asarray(np.maximum(scale, limits.smallest_subnormal), np.float16)]


def _probe() -> bool:
    text = "g (float16[2, 4] x) => (float16[2, 4] y) { y = MatMul(x, w) }"
    source = probing.model(text, w=np.eye(4, dtype=np.float16))
    return probing.differs(source, probing.dynamic(source))


FIX = Fix(
    name="half-precision",
    fault="A float16 model gets operators that take only float32, or scales of the wrong type, and does not load.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    steps=(Step(PLAN, _widen),),
    patches=(
        *(Patch(target, _keep_range_types) for target in seams.quantizers("adjust_tensor_ranges")),
        Patch(seams.SCALE, _float16_scale, "<1.32"),
    ),
)
