"""An output that joins very unequal ranges stays float. With one scale for all of it, the small part would be lost.

That is why a quantized YOLO model detects nothing: its scores, from 0 to 1, are joined with boxes in pixels.
"""

from __future__ import annotations

import numpy as np
from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.roles import keep_tensors_float
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.constants import constant_names
from ortquant_fixes.graph.qdq import HEAVY
from ortquant_fixes.patching.fix import Fix, Step

_FEWEST_LEVELS = 4  # With fewer, the error is about as large as the part's own spread.
_HEAD = dataflow.AllBut({*HEAVY, "Shape"})


def _loses_a_part(plan: Plan, node: NodeProto, steps: int, constants: set[str]) -> bool:
    ranges = [extremes for name in node.input if name not in constants and (extremes := plan.extremes(name))]
    if (joined := plan.extremes(node.output[0])) is None or len(ranges) < 2:
        return False
    step, widths = (max(joined[1], 0) - min(joined[0], 0)) / steps, [high - low for low, high in ranges]
    # Where all parts have few levels the type is narrow, and the Concat is not to blame.
    return max(widths) > 8 * _FEWEST_LEVELS * step and any(0 < width < _FEWEST_LEVELS * step for width in widths)


def _keep_float(plan: Plan) -> None:
    concats = [node for node in plan.all_nodes if walk.is_op(node, "Concat")]
    if not concats or not (steps := plan.request.activation_steps):
        return
    head, constants = (
        dataflow.upstream(plan.all_nodes, (value.name for value in plan.graph.output), _HEAD),
        constant_names(plan.graph),
    )
    unequal = [n.output[0] for n in concats if n.output[0] in head and _loses_a_part(plan, n, steps, constants)]
    joined = dataflow.downstream(plan.all_nodes, unequal, dataflow.MOVERS | {"Concat"})
    keep_tensors_float(plan, joined & head, "a Concat joins ranges so unequal that one scale would lose a part")


def _probe() -> bool:
    text = """g (float[2, 4] x) => (float[2, 8] y) <float size = {640}> {
        scores = Sigmoid(x)  boxes = Mul(scores, size)  y = Concat<axis = 1>(boxes, scores) }"""
    source = probing.model(text)
    wanted, got = (probing.run(model, probing.samples(source)[0])[0] for model in (source, probing.static(source)))
    return bool(np.abs(wanted - got)[:, 4:].max() > 0.1)


UNEQUAL_CONCAT = Fix(
    name="unequal-concat",
    fault="A Concat of very unequal ranges, such as boxes and scores, loses the small one.",
    probe=_probe,
    cure=(Step(PLAN, _keep_float),),
    report="microsoft/onnxruntime#14233",
)
