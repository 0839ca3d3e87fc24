"""Upstream's quantization arithmetic for all channels of a float32 weight at once, with the same bits as a result."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from ortquant_fixes.fixes import seams
from ortquant_fixes.patching.foreign import own_function

_TYPES = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)


def _utils() -> Any:
    return seams.upstream("quantization.quant_utils")


def applies(weight: TensorProto, element_type: int) -> bool:
    """Return whether this module can quantize the weight to that type. It must be float32 and not empty."""
    return weight.data_type == TensorProto.FLOAT and element_type in _TYPES and all(weight.dims)


@functools.cache
def subtracts_in_float32() -> bool:
    """Return whether the installed release computes `high - low` in float32, and not in float64.

    It is asked for the scale of a range whose width overflows float32.
    """
    limits = np.array(0, np.uint8), np.array(255, np.uint8)
    compute = inspect.unwrap(own_function(_utils(), "compute_scale_zp") or _utils().compute_scale_zp)
    with np.errstate(all="ignore"):
        _, scale = compute(np.array(-3e38, np.float32), np.array(3e38, np.float32), *limits)
    return bool(np.isinf(scale))


@functools.cache
def _clip_limits(element_type: int) -> NDArray[Any]:
    """Return the lowest and the highest quantized value. Some releases never use a signed type's lowest."""
    far = np.array([-1e9, 1e9], np.float32)
    return _utils().quantize_nparray(element_type, far, np.float32(1), np.int8(0))  # type: ignore[no-any-return]


def parameters(
    values: NDArray[Any], axis: int, element_type: int, symmetric: bool, reduce_range: bool
) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Return the zero point and the scale of each channel, or None if the weight holds NaN or infinity."""
    qmin, qmax = _utils().get_qmin_qmax_for_qType(element_type, reduce_range, symmetric=symmetric)
    other_axes = tuple(index for index in range(values.ndim) if index != axis)
    low, high = values.min(other_axes, initial=0), values.max(other_axes, initial=0)
    if symmetric:
        high = np.maximum(-low, high)
        low = -high
    with np.errstate(all="ignore"):
        span = (high - low if subtracts_in_float32() else high.astype(np.float64) - low).astype(np.float64)
        scale = span / (float(qmax) - float(qmin))
        middle = np.full_like(scale, (float(qmin) + float(qmax)) / 2)
        zero_point = np.round(middle if symmetric else float(qmin) - low / scale)
    if not np.isfinite(scale).all():
        return None
    # Like upstream, give a channel that is all zeros, or nearly, a scale of 1.
    is_flat = scale < np.finfo(np.float32).tiny
    return np.where(is_flat, 0, zero_point).astype(qmin.dtype), np.where(is_flat, 1, scale).astype(np.float32)


def quantized(
    values: NDArray[Any], axis: int, element_type: int, zero_point: NDArray[Any], scale: NDArray[Any]
) -> NDArray[Any]:
    shape = [-1 if index == axis else 1 for index in range(values.ndim)]
    limits = _clip_limits(element_type)
    result = values / scale.reshape(shape)
    np.rint(result, out=result)
    if zero_point.any():
        result += zero_point.astype(np.float32).reshape(shape)
    return np.clip(result, *limits.astype(np.float32), out=result).astype(limits.dtype)  # type: ignore[no-any-return]
