"""The lowest and highest value that a quantized tensor can hold, and the step between its values."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from onnx import numpy_helper

from ortquant_fixes.fixes import seams


class Levels(NamedTuple):
    lowest: float
    highest: float
    step: float


def levels_of(scale: Any, zero_point: Any, element_type: int) -> Levels | None:
    """None for float8, whose values are not evenly spaced."""
    limits = seams.upstream("quantization.quant_utils").ONNX_INT_TYPE_RANGE.get(element_type)
    if limits is None:
        return None
    step, zero = float(np.asarray(scale).item()), int(np.asarray(zero_point).item())
    return Levels((int(limits[0]) - zero) * step, (int(limits[1]) - zero) * step, step)


def levels_so_far(quantizer: Any, name: str) -> Levels | None:
    """Of a tensor that an ONNXQuantizer has quantized. None unless its graph holds one constant scale for it."""
    value = quantizer.quantized_value_map[name]
    scale, zero_point = map(quantizer.model.get_initializer, (value.scale_name, value.zp_name))
    if scale is None or math.prod(scale.dims) != 1:
        return None
    return levels_of(numpy_helper.to_array(scale), numpy_helper.to_array(zero_point), zero_point.data_type)
