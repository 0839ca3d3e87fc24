"""Probabilities stay float where rounding would turn the small ones into 0, and those matter.

A Softmax gets steps of 1/255 whatever its values are. Over thousands of classes that loses nearly all of them, and a
Log makes a 0 infinite.
"""

from __future__ import annotations

import math

from onnx import NodeProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.roles import keep_tensors_float
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.patching.fix import Fix, Step

_BEFORE_A_LOG = dataflow.MOVERS | {"Add", "Clip", "Max"}  # As in log(p + 1e-9).
_LEAST_CLEARANCE = 4  # A signal less than this many times its error is of no use.


def _drowns(plan: Plan, node: NodeProto, step: float) -> bool:
    """Whether the mean probability is under a step, and a row's errors together come near the largest that was seen."""
    if (extremes := plan.extremes(node.output[0])) is None or extremes[1] <= 0:
        return False
    known = [size for size in plan.softmax_dims(node) or () if isinstance(size, int)]
    length = max(math.prod(known), 1 / extremes[1])  # Where it is open, it is at least that.
    return length * step > 1 and extremes[1] < _LEAST_CLEARANCE * step * math.sqrt(length / 12)


def _rounds_to_zero(plan: Plan, name: str, steps: int) -> bool:
    extremes = plan.extremes(name)
    return extremes is not None and 0 <= extremes[0] < extremes[1] / steps


def _keep_float(plan: Plan) -> None:
    if not (steps := plan.request.activation_steps):
        return
    long = [node.output[0] for node in plan.wanted if walk.is_op(node, "Softmax") and _drowns(plan, node, 1 / steps)]
    keep_tensors_float(
        plan, dataflow.downstream(plan.all_nodes, long, dataflow.MOVERS), "most probabilities would round to 0"
    )
    logged = [node.input[0] for node in plan.all_nodes if walk.is_op(node, "Log")]
    # Where a constant lifts the values clear of 0, as in log(1 + x), rounding does no harm.
    logged = [name for name in logged if name not in plan.ranges or _rounds_to_zero(plan, name, steps)]
    at_risk = (
        name for name in dataflow.upstream(plan.all_nodes, logged, _BEFORE_A_LOG) if _rounds_to_zero(plan, name, steps)
    )
    keep_tensors_float(plan, at_risk, "a Log would get 0")


def _probe() -> bool:
    source = probing.model("g (float[2, 4000] x) => (float[2, 4000] y) { y = Softmax(x) }")
    return probing.differs(source, probing.static(source))


SMALL_PROBABILITIES = Fix(
    name="small-probabilities",
    fault="The probabilities of a long Softmax, or of one before a Log, round to 0.",
    probe=_probe,
    cure=(Step(PLAN, _keep_float),),
)
