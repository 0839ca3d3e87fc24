"""A float8 tensor whose values are all the same gets the scale 1, where its standard deviation would give 0."""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import numpy_helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.patching.fix import Fix, Patch
from ortquant_fixes.patching.runner import log_change


def _never_zero(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    zero_point, scale = proceed(*args, **kwargs)
    log_change(FLOAT8_CONSTANTS, [] if scale > 0 else ["a scale of 0"])
    return [zero_point, scale if scale > 0 else np.ones_like(scale)]


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = Add(x, c) }", 19, 9, c=np.zeros(4, np.float32))
    result = probing.float8(source)
    return not all(numpy_helper.to_array(t).all() for t in result.graph.initializer if t.name.endswith("_scale"))


FLOAT8_CONSTANTS = Fix(
    name="float8-constants",
    fault="A float8 constant with one value, such as zeros, gets the scale 0 and turns into NaN.",
    probe=_probe,
    cure=(Patch(seams.seam("quant_utils", "compute_scale_zp_float8", "element_type std"), _never_zero),),
)
