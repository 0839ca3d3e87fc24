"""A float16 Softmax gets a float16 scale. Upstream gives every Softmax a float32 range."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.plan import retyped
from ortquant_fixes.fixes.hosts.planner import PLANNER, root_plan
from ortquant_fixes.fixes.release import QUANTIZER_RELEASES
from ortquant_fixes.patching.fix import Fix, Kind, Patch


def _keep_range_types(proceed: Any, quantizer: Any) -> None:
    proceed(quantizer)
    if plan := root_plan(quantizer):
        for name in (node.output[0] for node in plan.wanted if node.op_type == "Softmax"):
            if plan.types.get(name) == TensorProto.FLOAT16 and name in plan.ranges:
                plan.ranges[name] = retyped(plan.ranges[name], np.float16)


def _probe() -> bool:
    source = probing.model("g (float16[2, 4] x) => (float16[2, 4] y) { y = Softmax(x) }", 19, 9)
    return probing.differs(source, probing.static(source))


FIX = Fix(
    name="float16-softmax",
    kind=Kind.CORRECTNESS,
    fault="A float16 Softmax gets a float32 scale, and the model does not load.",
    releases=QUANTIZER_RELEASES,
    probe=_probe,
    cure=(
        PLANNER,
        Patch(seams.ADJUST_RANGES, _keep_range_types),
    ),
    split_from=("half-precision",),
)
