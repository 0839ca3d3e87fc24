"""What a subgraph reads from outside is computed before it. Upstream's sort sees only the inputs of nodes."""

from __future__ import annotations

from typing import Any

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.order import require_wired, sort_nodes
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.runner import log_change


def _sort(proceed: Any, wrapper: Any) -> None:
    graph = wrapper.model.graph
    try:
        proceed(wrapper)
    except AssertionError:  # Upstream blames a cycle for anything.
        require_wired(graph)
        sort_nodes(graph)
    else:
        if any(scope is not graph for scope in walk.graphs(graph)) and sort_nodes(graph):
            log_change(SUBGRAPH_ORDER, ["the order of the nodes"])


def _probe() -> bool:
    text = """g (float[2, 4] x) => (float[2, 4] y) <bool c = {1}> { h = MatMul(x, w)  y = If(c) <
        then_branch = a () => (float[2, 4] u) { u = Neg(h) }, else_branch = b () => (float[2, 4] v) { v = Abs(h) }> }"""
    source = probing.model(text, w=(4, 4))
    return probing.differs(source, probing.static(source))


SUBGRAPH_ORDER = Fix(
    name="subgraph-order",
    fault="A tensor that a subgraph reads is computed only after it is read.",
    probe=_probe,
    cure=(Patch(seams.onnx_model("topological_sort"), _sort),),
    report="microsoft/onnxruntime#18748",
)
