"""Quantize a per-channel weight with whole-array numpy calls, where upstream loops over its channels in Python.

Weights with overrides, a minimum range or blocks, and types other than float32 to 8 or 16 bits, are left to upstream.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.context import swapped
from ortquant_fixes.fixes.speed import channel_math
from ortquant_fixes.graph.weights import to_array
from ortquant_fixes.patching.fix import Fix, Kind, Patch


def _can_vectorize(quantizer: Any, weight: TensorProto | None, element_type: int) -> bool:
    if weight is None or quantizer.min_real_range is not None or getattr(quantizer, "block_size", None):
        return False
    return weight.name not in quantizer.tensor_quant_overrides.overrides and channel_math.applies(weight, element_type)


def _initializer_parameters(proceed: Any, quantizer: Any) -> Any:
    """Compute the scales of the per-channel weights here, and show upstream only the remaining tensors."""
    params_class = seams.upstream("quantization.base_quantizer").QuantizationParams
    all_tensors, element_type = quantizer.tensors_to_quantize, quantizer.weight_qType
    done = {}
    for name, info in all_tensors.items():
        if info.axis is None:
            continue
        weight = quantizer.model.get_initializer(name)
        if not _can_vectorize(quantizer, weight, element_type) or not 0 <= info.axis < len(weight.dims):
            continue
        # QDQ makes every per-channel weight symmetric.
        if found := channel_math.parameters(to_array(weight), info.axis, element_type, True, quantizer.reduce_range):
            done[name] = params_class(zero_point=found[0], scale=found[1], quant_type=element_type, axis=info.axis)
    with swapped(quantizer, tensors_to_quantize={name: info for name, info in all_tensors.items() if name not in done}):
        return proceed(quantizer) | done


def _quantize_initializer(
    proceed: Any,
    weight: TensorProto,
    quant_type: int,
    zero_point: Any,
    scale: Any,
    axis: int | None = None,
    quant_weight_name: str | None = None,
    **more: Any,
) -> Any:
    """Quantize a weight whose scales are known. `more` holds the options of later releases, such as a block size."""
    is_supported = not any(more.values()) and channel_math.applies(weight, quant_type)
    if axis is None or not is_supported or scale.dtype != np.float32 or scale.shape != (weight.dims[axis],):
        return proceed(weight, quant_type, zero_point, scale, axis, quant_weight_name, **more)
    values = channel_math.quantized(to_array(weight), axis % len(weight.dims), quant_type, zero_point, scale)
    return numpy_helper.from_array(values, quant_weight_name or f"{weight.name}_quantized")


def _quantize_weight(
    proceed: Any,
    quantizer: Any,
    weight_name: str,
    weight_qType: int,
    channel_axis: int,
    reduce_range: bool = True,
    keep_float_weight: bool = False,
) -> Any:
    """Find a weight's scales, quantize it, and add the results to the model. Returns their names."""
    weight = quantizer.model.get_initializer(weight_name)
    found = None
    if _can_vectorize(quantizer, weight, weight_qType) and -len(weight.dims) <= channel_axis < len(weight.dims):
        values, axis = to_array(weight), channel_axis % len(weight.dims)
        setting = quantizer.is_weight_symmetric  # A method in some releases, and a flag in others.
        symmetric = setting(weight_qType) if callable(setting) else setting or weight_qType == TensorProto.INT8
        found = channel_math.parameters(values, axis, weight_qType, symmetric, quantizer.reduce_range and reduce_range)
    if found is None:
        return proceed(quantizer, weight_name, weight_qType, channel_axis, reduce_range, keep_float_weight)
    zero_point, scale = found
    quantized_name, zero_point_name, scale_name = (
        f"{weight_name}_{end}" for end in ("quantized", "zero_point", "scale")
    )
    tensors = [
        helper.make_tensor(scale_name, TensorProto.FLOAT, scale.shape, scale.tolist()),
        helper.make_tensor(zero_point_name, weight_qType, scale.shape, zero_point.tolist()),
    ]
    if not keep_float_weight:
        quantized = channel_math.quantized(values, axis, weight_qType, zero_point, scale)
        tensors.append(numpy_helper.from_array(quantized, quantized_name))
    quantizer.model.initializer_extend(tensors)
    return quantized_name, zero_point_name, scale_name


def _skip_check_of_small_bias(
    proceed: Any,
    quantizer: Any,
    input_scale: Any,
    weight_scale: Any,
    weight_name: str,
    bias_tp: TensorProto,
    is_per_channel: bool,
) -> Any:
    """Skip upstream's check of each channel for a bias that overflows int32, if the bias is far from that."""
    if is_per_channel and list(bias_tp.dims) == list(weight_scale.shape):
        quarter_of_limit = weight_scale.astype(np.float64) * input_scale.item() * 2**29
        if (np.abs(to_array(bias_tp)) < quarter_of_limit).all():
            return False, weight_scale
    return proceed(quantizer, input_scale, weight_scale, weight_name, bias_tp, is_per_channel)


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 64] y) { y = MatMul(x, w) }", w=(4, 64))
    return probing.calls(lambda: probing.static(source, per_channel=True), "take") >= 64


_PER_CHANNEL = (
    "quantize_weight_per_channel_impl",
    "weight_name weight_qType channel_axis reduce_range keep_float_weight",
)
_INITIALIZER = ("quantize_onnx_initializer", "weight quant_type zero_point scale axis quant_weight_name")
CHANNEL_VECTORS = Fix(
    name="channel-vectors",
    kind=Kind.SPEED,
    fault="Per-channel weights are quantized in a Python loop over the channels.",
    probe=_probe,
    cure=(
        Patch(seams.base(*_PER_CHANNEL), _quantize_weight, replaces=True),
        Patch(seams.qdq("_calc_initializer_quant_params"), _initializer_parameters, ">=1.20.1", replaces=True),
        Patch(seams.seam("quant_utils", *_INITIALIZER), _quantize_initializer, ">=1.20.1", replaces=True),
        Patch(seams.qdq(*seams.BIAS_CHECK), _skip_check_of_small_bias, ">=1.20.1", replaces=True),
        Patch(seams.operators(*seams.BIAS_CHECK), _skip_check_of_small_bias, ">=1.23", replaces=True),
    ),
    relies_on=(seams.QUANTIZER,),
)
