"""Nodes with subgraphs keep their domain, and the domains of the nodes inside are imported."""

from __future__ import annotations

import numpy as np
from onnx import helper, numpy_helper

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH, PLAN
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Step

_CONTRIB = "com.microsoft"


def _remember_domains(plan: Plan) -> None:
    plan.state[SUBGRAPH_DOMAINS.name] = {
        node.op_type: node.domain for node in plan.all_nodes if node.domain and walk.subgraphs(node)
    }


def _restore_domains(plan: Plan) -> None:
    """Upstream rebuilds a node that has subgraphs without its domain, and imports none for nodes inside."""
    for node in walk.nodes(plan.graph):
        if node.op_type in plan.state[SUBGRAPH_DOMAINS.name] and walk.subgraphs(node):
            node.domain = plan.state[SUBGRAPH_DOMAINS.name][node.op_type]
        if node.domain == _CONTRIB and all(entry.domain != _CONTRIB for entry in plan.model.opset_import):
            plan.model.opset_import.append(helper.make_opsetid(_CONTRIB, 1))


def _probe() -> bool:
    text = """g (float[2, 1, 4] x) => (float[2, 1, 1, 4] y) {
        m = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(m)  y = If(c) <
        then_branch = a () => (float[2, 1, 1, 4] u) { u = LSTM<hidden_size = 4>(x, w, r) },
        else_branch = b () => (float[2, 1, 1, 4] v) { v = Unsqueeze(x, one) }> }"""
    source = probing.model(text, one=np.array([1], np.int64))
    source.graph.node[-1].attribute[0].g.initializer.extend(
        numpy_helper.from_array(np.full((1, 16, 4), 0.1, np.float32), name) for name in "wr"
    )
    result = probing.dynamic(source, extra_options={"EnableSubgraph": True})
    return all(entry.domain != _CONTRIB for entry in result.opset_import)


SUBGRAPH_DOMAINS = Fix(
    name="subgraph-domains",
    fault="A node with subgraphs loses its domain, and that of a quantized node inside one is not imported.",
    probe=_probe,
    cure=(
        Step(PLAN, _remember_domains),
        Step(FINISH, _restore_domains),
    ),
)
