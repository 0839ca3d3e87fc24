"""The scale of a very wide or very narrow float16 range is computed in float32."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.patching.fix import Fix, Kind, Patch

_LEAST_FLOAT16 = 2.0**-24


def _float16_scale(proceed: Any, rmin: Any, rmax: Any, *args: Any, **kwargs: Any) -> Any:
    if rmax.dtype != np.float16:
        return proceed(rmin, rmax, *args, **kwargs)
    zero_point, scale = proceed(rmin.astype(np.float32), rmax.astype(np.float32), *args, **kwargs)
    limits = np.finfo(np.float16)
    if limits.tiny <= scale < limits.max / 255:
        return proceed(rmin, rmax, *args, **kwargs)
    return [zero_point, np.asarray(np.maximum(scale, _LEAST_FLOAT16), np.float16)]


def _probe() -> bool:
    source = probing.model(
        "g (float16[2, 4] x) => (float16[2, 4] y) { y = MatMul(x, w) }", 19, 9, w=np.eye(4, dtype=np.float16) / 500
    )
    return probing.differs(source, probing.static(source))


FIX = Fix(
    name="float16-ranges",
    kind=Kind.CORRECTNESS,
    fault="A wide float16 range overflows, and a narrow one gets the scale 1.",
    releases=">=1.18,<1.32",
    probe=_probe,
    cure=(Patch(seams.SCALE, _float16_scale),),
    split_from=("half-precision",),
)
