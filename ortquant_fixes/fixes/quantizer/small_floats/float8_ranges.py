"""A float8 Softmax gets a scale. That comes from a standard deviation, which the range set by upstream lacks."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.planner import PLANNER, root_plan
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.runner import log_change

# float8 reaches about 4.5 standard deviations, so this one covers all probabilities.
_DEVIATION = 0.25


def _add_deviations(proceed: Any, quantizer: Any) -> None:
    proceed(quantizer)
    plan = root_plan(quantizer)
    if plan and plan.request.activation_type == TensorProto.FLOAT8E4M3FN:
        for name in (node.output[0] for node in plan.graph.node if node.op_type == "Softmax"):
            if (entry := plan.ranges.get(name)) is not None and not hasattr(entry, "std"):
                log_change(FLOAT8_RANGES, [f"the range of {name!r}"])
                entry.avg, entry.std = (np.array(value, entry.lowest.dtype) for value in (0, _DEVIATION))


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = Softmax(x) }", 19, 9)
    return probing.differs(source, probing.float8(source))


FLOAT8_RANGES = Fix(
    name="float8-ranges",
    fault="float8 quantization crashes on a Softmax.",
    probe=_probe,
    cure=(
        PLANNER,
        Patch(seams.ADJUST_RANGES, _add_deviations),
    ),
)
