"""A Softmax that is not to be quantized does not stop the job.

Upstream sets the range of every Softmax to 0 to 1, and before 1.20 it raises if calibration has left one out.
"""

from __future__ import annotations

from typing import Any

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.planner import PLANNER, root_plan
from ortquant_fixes.patching.fix import Fix, Patch


def _with_placeholder_ranges(proceed: Any, quantizer: Any) -> None:
    plan = root_plan(quantizer)
    if plan is None or quantizer.tensors_range is None:
        proceed(quantizer)
        return
    missing = {node.output[0] for node in plan.graph.node if node.op_type == "Softmax"} - plan.ranges.keys()
    plan.ranges.update(dict.fromkeys(missing))
    try:
        proceed(quantizer)
    finally:
        for name in missing:
            del plan.ranges[name]


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { h = MatMul(x, w)  y = Softmax(h) }"
    source = probing.model(text, w=(4, 4))
    return probing.differs(source, probing.static(source, op_types_to_quantize=["MatMul"]))


SKIPPED_SOFTMAX = Fix(
    name="skipped-softmax",
    fault="Static quantization crashes on a Softmax that `op_types_to_quantize` leaves out.",
    releases=">=1.18,<1.20",
    probe=_probe,
    cure=(PLANNER, Patch(seams.ADJUST_RANGES, _with_placeholder_ranges)),
)
