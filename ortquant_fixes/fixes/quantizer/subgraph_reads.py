"""What a subgraph reads from outside counts as a use and as an edge."""

from __future__ import annotations

from typing import Any

from onnx import helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.quantizer.plan import Plan
from ortquant_fixes.fixes.quantizer.planning import FINISH, PLAN
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import set_nodes
from ortquant_fixes.graph.order import breadth_first, require_wired, sort_nodes
from ortquant_fixes.patching.fix import Fix, Patch, Step

_CONTRIB = "com.microsoft"


def _sort(_proceed: Any, wrapper: Any) -> None:
    """Upstream's order, which stands wherever it is a valid one. It sees only the inputs of nodes."""
    graph = wrapper.model.graph
    order = breadth_first(graph)
    if len(order) == len(graph.node):
        set_nodes(graph, order)
    else:  # Upstream blames a cycle for anything.
        require_wired(graph)
    if len(order) < len(graph.node) or any(map(walk.subgraphs, order)):
        sort_nodes(graph)


def _dequantize_what_is_read(proceed: Any, quantizer: Any) -> None:
    """Upstream keeps only the quantized form of a tensor, unless it sees a float reader. It misses some."""
    proceed(quantizer)
    given = walk.given_names(quantizer.model.graph()) | {
        name for node in quantizer.new_nodes for name in node.output[:]
    }
    for name in dict.fromkeys(name for node in quantizer.new_nodes for name in walk.reads(node)):
        if name not in given and (dequantize := quantizer._dequantize_value(name)) is not None:
            quantizer.new_nodes.append(dequantize)


def _remember_domains(plan: Plan) -> None:
    plan.state[FIX.name] = {
        node.op_type: node.domain for node in plan.all_nodes if node.domain and walk.subgraphs(node)
    }


def _restore_domains(plan: Plan) -> None:
    """Upstream rebuilds a node that has subgraphs without its domain, and imports none for nodes inside."""
    for node in walk.nodes(plan.graph):
        if node.op_type in plan.state[FIX.name] and walk.subgraphs(node):
            node.domain = plan.state[FIX.name][node.op_type]
        if node.domain == _CONTRIB and all(entry.domain != _CONTRIB for entry in plan.model.opset_import):
            plan.model.opset_import.append(helper.make_opsetid(_CONTRIB, 1))


def _probe() -> bool:
    text = """g (float[2, 4] x) => (float[2, 4] y) <bool c = {1}> { h = MatMul(x, w)  y = If(c) <
        then_branch = a () => (float[2, 4] u) { u = Neg(h) }, else_branch = b () => (float[2, 4] v) { v = Abs(h) }> }"""
    source = probing.model(text, w=(4, 4))
    return probing.differs(source, probing.static(source))


FIX = Fix(
    name="subgraph-reads",
    fault="A tensor that a subgraph or a Where reads is dropped, or is computed only after it is read.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    steps=(Step(PLAN, _remember_domains), Step(FINISH, _restore_domains)),
    patches=(
        Patch(seams.onnx_model("topological_sort"), _sort),
        Patch(seams.operators("_dequantize_outputs"), _dequantize_what_is_read),
    ),
)
