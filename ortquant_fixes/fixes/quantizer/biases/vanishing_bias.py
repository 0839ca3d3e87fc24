"""A bias is not rounded away because the input or the weight beside it is all zeros.

Such a tensor gets the scale 1, which makes the bias's step far too large. Any other scale holds zeros as well.
"""

from __future__ import annotations

import numpy as np

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.hosts.plan import Plan
from ortquant_fixes.fixes.quantizer.biases.int32_biases import Biased, Biases, repairing
from ortquant_fixes.graph import weights
from ortquant_fixes.patching.fix import Fix
from ortquant_fixes.patching.runner import log_change

_STEPS = 1024  # How many steps the largest value of the bias gets. More would narrow the input's range for nothing.


def _scale_of_zeros(plan: Plan, biases: Biases, use: Biased) -> str | None:
    for name in (use.weight_scale, use.input_scale):
        tensor = name.removesuffix("_scale")
        if (biases.read(name) == 1).all():
            if tensor in biases.floats and not weights.to_array(biases.floats[tensor]).any():
                return name
            if tensor in plan.ranges and not np.any(plan.ranges[tensor].range_value):
                return name
    return None


def _keep_biases(plan: Plan, biases: Biases) -> None:
    narrowed = set()
    for use in biases.uses:
        if (name := _scale_of_zeros(plan, biases, use)) is None:
            continue
        bias, scale = biases.bias(use), biases.scale(use).astype(np.float64)
        largest = np.abs(bias).max(initial=0)
        if np.abs(biases.read(use.bias) * scale - bias).max(initial=0) > largest / 100:
            old = biases.read(name)
            biases.write(name, np.maximum(old * largest / _STEPS / scale.max(), np.finfo(old.dtype).tiny))
            narrowed.add(name)
            plan.note("Only zeros were seen, so other values will be cut off, in", repr(name.removesuffix("_scale")))
    for use in biases.uses:
        if not narrowed.isdisjoint(use[:2]):
            biases.requantize(use)
            log_change(VANISHING_BIAS, [f"bias {plan.plain(use.bias)!r}"])


def _probe() -> bool:
    text = "g (float[2, 4] x) => (float[2, 4] y) { zeros = Sub(x, x)  y = Gemm(zeros, w, b) }"
    source = probing.model(text, w=(4, 4), b=np.array([1, -2, 3, 4], np.float32) / 1000)
    return probing.differs(source, probing.static(source))


VANISHING_BIAS = Fix(
    name="vanishing-bias",
    fault="A bias rounds to nothing where the input or the weight is all zeros.",
    probe=_probe,
    cure=repairing(_keep_biases),
)
