"""Write out the Q/DQ pair between a node that only moves values, such as Reshape, and a subgraph that reads its result.

Otherwise onnxruntime's optimizer adds that pair itself. It takes the subgraph's read for an input of the If or Loop,
and writes past the end of that node's inputs. This can crash the process, so it is prevented before any session loads.
"""

from __future__ import annotations

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import FINISH
from ortquant_fixes.fixes.quantizer.optimizer.explicit_pairs import write_pairs
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Step


def _write_pairs(plan: Plan) -> None:
    if not any(map(walk.subgraphs, plan.graph.node)):
        return
    captured = {name for node in walk.nodes(plan.graph) for name in walk.captures(node)}
    write_pairs(plan.model, lambda name, _element_type: name in captured)


def _probe() -> bool:
    """It reads the result, as loading it would end the process."""
    text = """g (float[4, 4] x) => (float[4, 4] y) { h = MatMul(x, w)  t = Transpose(h)
        m = ReduceMax<keepdims = 0>(x)  c = Cast<to = 9>(m)  y = If(c) <
        then_branch = a () => (float[4, 4] u) { u = Neg(t) },
        else_branch = b () => (float[4, 4] v) { v = Abs(t) }> }"""
    result = probing.static(probing.model(text, w=(4, 4)), op_types_to_quantize=["MatMul"])
    return any(node.op_type == "Transpose" and node.output[0] == "t" for node in result.graph.node)


CAPTURED_PAIRS = Fix(
    name="captured-pairs",
    fault="Loading a QDQ model whose subgraph reads a reshaped tensor ends the process.",
    probe=_probe,
    cure=(Step(FINISH, _write_pairs),),
)
