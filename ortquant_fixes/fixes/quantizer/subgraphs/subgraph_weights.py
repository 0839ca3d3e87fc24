"""A subgraph's Conv or LSTM gets its own copy of an outer weight, as upstream looks for it in that graph alone."""

from __future__ import annotations

from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Step


def _local_slots(node: NodeProto) -> tuple[int, ...]:
    if node.op_type == "LSTM":
        return 1, 2
    return (1,) if node.op_type == "Conv" and walk.operand(node, 2) else ()  # Its bias takes the rank of its weight.


def _copy_inward(plan: Plan) -> None:
    if plan.mode is not Mode.DYNAMIC or not plan.reaches_subgraphs:
        return
    wanted = {plan.key(node) for node in plan.wanted}
    for scope in walk.graphs(plan.graph):
        copies: dict[str, str] = {}
        for node in (node for node in scope.node if plan.key(node) in wanted):
            for slot in _local_slots(node):
                name = node.input[slot]
                if plan.float_initializer(name) and plan.scope_of[name] is not scope:
                    if name not in copies:
                        copies[name] = plan.add_variant(name, plan.names.fresh(name), scope=scope)
                    node.input[slot] = copies[name]


def _probe() -> bool:
    text = """g (float[1, 2, 3, 3] x) => (float[1, 2, 3, 3] y) <bool c = {1}> { y = If(c) <
        then_branch = a () => (float[1, 2, 3, 3] u) { u = Conv(x, w, bias) },
        else_branch = b () => (float[1, 2, 3, 3] v) { v = Neg(x) }> }"""
    source = probing.model(text, w=(2, 2, 1, 1), bias=(2,))
    return probing.lacks(probing.dynamic(source, extra_options={"EnableSubgraph": True}), "ConvInteger")


SUBGRAPH_WEIGHTS = Fix(
    name="subgraph-weights",
    fault="Dynamic quantization crashes on a Conv or LSTM in a subgraph whose weights are outside it.",
    probe=_probe,
    cure=(Step(PLAN, _copy_inward),),
)
