"""A float16 tensor gets a float16 range, and so a scale of its own type.

Upstream gives every Softmax a float32 range, and so does its calibration cache for the histogram methods.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import Plan, retyped
from ortquant_fixes.fixes.hosts.planner import PLAN, root_plan
from ortquant_fixes.fixes.hosts.request import Mode
from ortquant_fixes.patching.fix import Fix, Patch, Step
from ortquant_fixes.patching.runner import log_change


def _match_types(plan: Plan) -> None:
    for name, entry in list(plan.ranges.items()):
        is_float16 = plan.types.get(name) == TensorProto.FLOAT16
        if is_float16 and hasattr(entry, "lowest") and entry.lowest.dtype != np.float16:
            log_change(RANGE_TYPES, [f"the range of {name!r}"])
            plan.ranges[name] = retyped(entry, np.float16)


def _match_after_adjusting(proceed: Any, quantizer: Any) -> None:
    plan = root_plan(quantizer)
    measured = dict(plan.ranges) if plan else {}
    proceed(quantizer)
    if plan:
        for name, entry in measured.items():
            is_reset = plan.types.get(name) == TensorProto.FLOAT16 and plan.ranges[name] is not entry
            if is_reset and plan.mode is Mode.QDQ and 0 < entry.range_value[1] < plan.ranges[name].range_value[1] / 16:
                plan.ranges[name] = entry  # The range 0 to 1 would leave the Softmax of a long row almost no levels.
        _match_types(plan)


def _scale_in_type_of_range(proceed: Any, rmin: Any, *args: Any, **kwargs: Any) -> Any:
    """MinimumRealRange is a Python float, which turns the range into float64."""
    zero_point, scale = proceed(rmin, *args, **kwargs)
    return [zero_point, scale.astype(rmin.dtype)]


def _probe() -> bool:
    source = probing.model("g (float16[2, 4] x) => (float16[2, 4] y) { y = Softmax(x) }", 19, 9)
    return probing.differs(source, probing.static(source))


RANGE_TYPES = Fix(
    name="range-types",
    fault="A float16 tensor gets a float32 scale, after a Softmax or from the calibration cache.",
    probe=_probe,
    cure=(
        Step(PLAN, _match_types),
        Patch(seams.ADJUST_RANGES, _match_after_adjusting),
        Patch(seams.SCALE, _scale_in_type_of_range, "<1.20"),
    ),
)
