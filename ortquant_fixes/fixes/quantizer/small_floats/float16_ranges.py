"""The scale of a very wide or very narrow float16 range is computed in float32.

In float16 a wide range overflows. A narrow one gives a scale below the least normal number, which upstream sets to 1.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ortquant_fixes.fixes import seams
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.runner import log_change

_LEAST_FLOAT16 = 2.0**-24


def _float16_scale(proceed: Any, rmin: Any, rmax: Any, *args: Any, **kwargs: Any) -> Any:
    if rmax.dtype != np.float16:
        return proceed(rmin, rmax, *args, **kwargs)
    zero_point, scale = proceed(rmin.astype(np.float32), rmax.astype(np.float32), *args, **kwargs)
    limits = np.finfo(np.float16)
    if limits.tiny <= scale < limits.max / 255:
        return proceed(rmin, rmax, *args, **kwargs)
    log_change(FLOAT16_RANGES, [f"the scale of the range {rmin} to {rmax}"])
    return [zero_point, np.asarray(np.maximum(scale, _LEAST_FLOAT16), np.float16)]


def _probe() -> bool:
    bounds, limits = np.array([[-0.004], [0.004]], np.float16), (np.array(0, np.uint8), np.array(255, np.uint8))
    return bool(seams.upstream("quantization.quant_utils").compute_scale_zp(*bounds, *limits)[1] == 1)


FLOAT16_RANGES = Fix(
    name="float16-ranges",
    fault="A wide float16 range overflows, and a narrow one gets the scale 1.",
    releases=">=1.18,<1.32",
    probe=_probe,
    cure=(Patch(seams.SCALE, _float16_scale),),
)
