"""Integer operators take float32 scales, so in a float16 model their nodes are computed in float32 between Casts."""

from __future__ import annotations

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan, retyped
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.fixes.hosts.roles import Form, roles
from ortquant_fixes.graph import walk, weights
from ortquant_fixes.graph.edit import remove_where, set_nodes
from ortquant_fixes.patching.fix import Fix, Step
from ortquant_fixes.runtime.release import release_is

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


def _widen_scope(plan: Plan, scope: GraphProto, chosen: set[str], twins: dict[str, str]) -> None:
    """Put Casts around the `chosen` nodes. `twins` holds the name of each tensor's float32 form, once it has one."""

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
            _widen_scope(plan, subgraph, chosen, dict(twins))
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


def _widen(plan: Plan) -> None:
    if plan.mode is Mode.QDQ or TensorProto.FLOAT16 not in plan.types.values():
        return
    chosen = [node for node in plan.wanted if _needs_float32(plan, node)]
    matmul_takes_float16 = plan.mode is Mode.OPERATORS and plan.opset >= _FLOAT16_MATMUL and release_is(">=1.21")
    if any(node.op_type != "MatMul" or not matmul_takes_float16 for node in chosen):
        _widen_scope(plan, plan.graph, set(map(plan.key, chosen)), {})
        plan.refresh()


def _probe() -> bool:
    text = "g (float16[2, 4] x) => (float16[2, 4] y) { y = MatMul(x, w) }"
    source = probing.model(text, w=np.eye(4, dtype=np.float16))
    return probing.differs(source, probing.dynamic(source))


FLOAT16_OPERATORS = Fix(
    name="float16-operators",
    fault="A float16 model gets integer operators that take only float32, and does not load.",
    probe=_probe,
    cure=(Step(PLAN, _widen),),
)
