"""Scores stay float from where a mask is applied to the Softmax that reads them.

A mask of -10000 makes each step of their range larger than all real scores. If no sample is padded, the range lacks the
mask instead, which is then cut off. So masks are found by their constants too, and not by the samples alone.
"""

from __future__ import annotations

import numpy as np

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.roles import keep_tensors_float
from ortquant_fixes.graph import dataflow, walk, weights
from ortquant_fixes.graph.types import FLOAT_TYPES
from ortquant_fixes.patching.fix import Fix, Step

_LEAST_MASK = 1000
_APPLYING = dataflow.MOVERS | {"Add", "Sub", "Mul", "Neg", "Where", "Min", "Max", "Sum", "Concat", "Trilu", "Gather"}


def _masks(plan: Plan, candidates: set[str], least: float) -> set[str]:
    """The constants and the inputs among the candidates that have a value as large as a mask's."""
    found = set()
    for name in filter(plan.is_float, candidates):
        if (values := plan.constant(name)) is not None and np.abs(values).max(initial=0) >= least:
            found.add(name)
    for node in plan.all_nodes:
        value = walk.attribute(node, "value") if walk.is_op(node, "ConstantOfShape") else None
        if value is not None and value.data_type in FLOAT_TYPES and abs(weights.to_array(value).item()) >= least:
            found.add(node.output[0])
    for value in plan.graph.input:
        if (extremes := plan.extremes(value.name)) and extremes[0] <= -least and extremes[1] < -extremes[0] / 100:
            found.add(value.name)
    return found & candidates


def _keep_float(plan: Plan) -> None:
    scores = [node.input[0] for node in plan.all_nodes if walk.is_op(node, "Softmax", "LogSoftmax")]
    if scores and (steps := plan.request.activation_steps):
        before = dataflow.upstream(plan.all_nodes, scores, _APPLYING | {"Div"})
        masks = _masks(plan, before, max(_LEAST_MASK, steps))  # With 16 bits, the steps are fine enough for -10000.
        applied = dataflow.downstream(plan.all_nodes, masks, _APPLYING)
        divided = (node.output[0] for node in plan.all_nodes if node.op_type == "Div" and node.input[0] in applied)
        masked = dataflow.downstream(plan.all_nodes, {*applied, *divided}, _APPLYING) & before
        # Without padding in the samples, what the mask is computed from may have been all zeros too.
        masked |= {name for name in before if masks and plan.extremes(name) == (0, 0)}
        keep_tensors_float(plan, masked, "a mask would leave the scores no levels")


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { t = Add(x, mask)  y = Softmax(t) }"
    source = probing.model(text, mask=np.array([0, 0, 0, -10000], np.float32))
    return probing.differs(source, probing.static(source))


MASKED_SCORES = Fix(
    name="masked-scores",
    fault="An attention mask of -10000 or -1e9 rounds all real scores to one value.",
    probe=_probe,
    cure=(Step(PLAN, _keep_float),),
)
