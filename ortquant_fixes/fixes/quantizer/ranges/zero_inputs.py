"""An input that was zero in every sample stays float, with all that is computed from it alone.

That is usually a state, of which the samples hold only the first. Their ranges say nothing of the later ones.
"""

from __future__ import annotations

import numpy as np

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.hosts.planner import PLAN
from ortquant_fixes.fixes.hosts.roles import keep_tensors_float
from ortquant_fixes.graph import dataflow, walk
from ortquant_fixes.graph.constants import constant_names
from ortquant_fixes.patching.fix import Fix, Step


def _keep_float(plan: Plan) -> None:
    zeros = {value.name for value in plan.graph.input if plan.extremes(value.name) == (0, 0)}
    # A moved input has no range of its own, unless its operator is quantized.
    moved = dataflow.downstream(
        plan.all_nodes, walk.given_names(plan.graph) - plan.initializers.keys(), dataflow.MOVERS
    )
    zeros |= {name for name in moved if plan.is_float(name) and plan.extremes(name) == (0, 0)}
    if not zeros:
        return
    constants = constant_names(plan.graph)
    unknown = constant_names(plan.graph, zeros) - constants
    keep_tensors_float(plan, unknown, "an input was zero in every sample, so its range is unknown")


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    return probing.differs(source, probing.static(source, [{"x": np.zeros((2, 4), np.float32)}]))


ZERO_INPUTS = Fix(
    name="zero-inputs",
    fault="A state that was zero in every sample gets a range that cuts off all later ones.",
    probe=_probe,
    cure=(Step(PLAN, _keep_float),),
)
