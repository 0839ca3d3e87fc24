"""Compute a per-tensor scale with Python floats, and decode a small float32 weight directly.

Upstream makes some twenty numpy calls on single numbers for each scale. On a large graph their overhead adds up.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.speed.channel_math import subtracts_in_float32
from ortquant_fixes.graph import weights
from ortquant_fixes.patching.fix import Fix, Kind, Patch

_FLOAT32 = np.dtype(np.float32)
# Flat and non-finite ranges, on which releases differ, are left to upstream.
_LEAST_SPAN, _MOST_SPAN = 1e-30, 1e30


def _is_one_float32(value: Any) -> bool:
    return getattr(value, "dtype", None) is _FLOAT32 and value.size == 1


def _scale_and_zero_point(
    proceed: Any, rmin: Any, rmax: Any, qmin: Any, qmax: Any, symmetric: bool = False, min_real_range: Any = None
) -> Any:
    is_plain = min_real_range is None and _is_one_float32(rmin) and _is_one_float32(rmax) and rmin.ndim == rmax.ndim
    if is_plain:
        low, high = min(rmin.item(), 0), max(rmax.item(), 0)
        lowest_level, highest_level = int(qmin), int(qmax)
        if _LEAST_SPAN < high - low < _MOST_SPAN and lowest_level <= 0 < highest_level:
            span = 2 * max(-low, high) if symmetric else high - low
            if subtracts_in_float32():
                span = float(np.float32(span))
            scale = span / (highest_level - lowest_level)
            zero_point = round((lowest_level + highest_level) / 2 if symmetric else lowest_level - low / scale)
            # The ranks are those that upstream's arithmetic happens to give.
            return [
                np.array(zero_point, qmin.dtype, ndmin=0 if symmetric else rmin.ndim),
                np.array(scale, _FLOAT32, ndmin=rmin.ndim),
            ]
    return proceed(rmin, rmax, qmin, qmax, symmetric, min_real_range)


def _weight_values(proceed: Any, initializer: TensorProto) -> Any:
    is_plain = initializer.data_type == TensorProto.FLOAT and not weights.is_external(initializer)
    return weights.to_array(initializer) if is_plain else proceed(initializer)


def _probe() -> bool:
    utils, bounds = seams.upstream("quantization.quant_utils"), np.array([[-1], [2]], np.float32)
    limits = np.array(0, np.uint8), np.array(255, np.uint8)
    subtracts_in_float32()  # Its first call runs upstream's function, which must not be counted.
    return probing.calls(lambda: utils.compute_scale_zp(*bounds, *limits), "array") > 2


SINGLE_NUMBERS = Fix(
    name="single-numbers",
    kind=Kind.SPEED,
    fault="Each scale takes some twenty numpy calls on single numbers.",
    probe=_probe,
    cure=(
        Patch(seams.SCALE, _scale_and_zero_point, replaces=True),
        Patch(seams.WEIGHT_VALUES, _weight_values, replaces=True),
    ),
)
