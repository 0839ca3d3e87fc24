"""A block whose values have one sign gets a range that reaches zero.

Upstream scales it to its own extremes. The zero point then falls outside the levels, is clipped, and takes the values
with it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams
from ortquant_fixes.fixes.tools.nbits import calls
from ortquant_fixes.patching.fix import Fix, Kind, Patch
from ortquant_fixes.patching.runner import log_change
from ortquant_fixes.patching.selection import bind


def _quantize(proceed: Any, *args: Any, **kwargs: Any) -> Any:
    arguments = bind(proceed, *args, **kwargs).arguments
    levels, scales, zero_points = result = proceed(*args, **kwargs)
    if arguments.get("scheme", "asym") != "asym" or arguments.get("dtype", "uint") != "uint":
        return result
    blocks, top = np.reshape(arguments["data"], (-1, arguments["group_size"])), 2 ** arguments["num_bits"] - 1
    (rows,) = np.nonzero((blocks.min(axis=1) > 0) | (blocks.max(axis=1) < 0))
    values = blocks[rows].astype(np.float64)
    reach = np.abs(values).max(axis=1, keepdims=True) * arguments.get("ratio", 1)
    step, zero = reach / top, np.where(values[:, :1] > 0, 0, top)
    errors = (levels[rows] - zero_points[rows]) * scales[rows] - np.clip(values, -reach, reach)
    # A block that comes close to zero loses no more than rounding does, and keeps upstream's bytes.
    is_spoilt = (np.abs(errors) > step).any(axis=1)
    spoilt = rows[is_spoilt]
    levels[spoilt] = np.clip(np.round(values / step) + zero, 0, top)[is_spoilt]
    scales[spoilt], zero_points[spoilt] = step[is_spoilt], zero[is_spoilt]
    log_change(FIX, [f"{len(spoilt)} blocks"] if len(spoilt) else [])
    return result


def _probe() -> bool:
    source = probing.model(calls.ONE_LAYER, w=np.linspace(1, 1.1, 1024, dtype=np.float32).reshape(32, 32))
    return calls.has_rtn() and calls.is_far(source, calls.by_rtn(source))


FIX = Fix(
    name="rtn-one-sign",
    kind=Kind.CORRECTNESS,
    fault="RTN, k_quant and GPTQ ruin a block whose values have one sign, or are all the same.",
    releases=seams.RTN_RELEASES,
    probe=_probe,
    cure=tuple(
        Patch(seams.late(seams.RTN, name, "data num_bits group_size"), _quantize)
        for name in ("quant_tensor", "quant_tensor_k_quant_cuda")  # The second also serves the CPU.
    ),
)
