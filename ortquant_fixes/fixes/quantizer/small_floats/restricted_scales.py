"""With `ActivationRestrictedAsymmetric`, a float16 tensor gets a float16 scale."""

from __future__ import annotations

from typing import Any

import numpy as np

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.runner import log_change


def _in_the_type_of_the_range(proceed: Any, rmin: Any, rmax: Any, *args: Any, **kwargs: Any) -> Any:
    zero_point, scale = proceed(rmin, rmax, *args, **kwargs)
    if getattr(rmax, "dtype", None) == np.float16:
        log_change(RESTRICTED_SCALES, [f"the scale of the range {rmin} to {rmax}"])
        scale = np.asarray(np.maximum(scale, np.nextafter(np.float16(0), np.float16(1))), np.float16)
    return zero_point, scale


def _probe() -> bool:
    source = probing.model("g (float16[2, 4] x) => (float16[2, 4] y) { y = Add(x, x) }", 19, 9)
    options = {"ActivationRestrictedAsymmetric": True}
    return probing.differs(
        source, probing.static(source, activation_type=seams.upstream().QuantType.QUInt8, extra_options=options)
    )


RESTRICTED_SCALES = Fix(
    name="restricted-scales",
    fault="`ActivationRestrictedAsymmetric` gives a float16 tensor a float32 scale.",
    releases=">=1.27",
    probe=_probe,
    cure=(Patch(seams.seam("quant_utils", "snap_zero_point_to_uint8", "rmin rmax"), _in_the_type_of_the_range),),
)
