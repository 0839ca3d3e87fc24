"""The input of a Relu or Clip keeps its own range if the caller or a subgraph reads it too.

Upstream gives that input the range of the node's output, which is right only if nothing else reads the input.
"""

from __future__ import annotations

from typing import Any

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.planner import PLANNER, root_plan
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.graph import walk
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.runner import log_change


def _keep_ranges(proceed: Any, quantizer: Any) -> None:
    plan = root_plan(quantizer)
    if plan is None:
        proceed(quantizer)
        return
    # In QDQ a subgraph reads the tensor before it is quantized.
    observed = {value.name for value in plan.graph.output} if plan.mode is Mode.QDQ else walk.observed_names(plan.graph)
    clamped = {node.input[0] for node in plan.wanted if node.op_type in ("Relu", "Clip")}
    kept = {name: plan.ranges[name] for name in observed & clamped if name in plan.ranges}
    proceed(quantizer)
    log_change(CLAMPED_OUTPUTS, (f"the range of {name!r}" for name in kept if plan.ranges[name] is not kept[name]))
    plan.ranges.update(kept)


def _probe() -> bool:
    source = probing.model(
        "g (float[2, 4] x) => (float[2, 4] h, float[2, 4] y) { h = MatMul(x, w)  y = Relu(h) }", w=(4, 4)
    )
    return probing.differs(source, probing.static(source))


CLAMPED_OUTPUTS = Fix(
    name="clamped-outputs",
    fault="An output that a Relu or Clip also reads gets the range of the clamped tensor.",
    probe=_probe,
    cure=(
        PLANNER,
        Patch(seams.ADJUST_RANGES, _keep_ranges),
    ),
)
