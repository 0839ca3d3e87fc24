"""Where upstream gives a weight int8 though uint8 was asked for, it keeps to 7 bits.

People ask for uint8 because full-range int8 weights saturate the kernels of x86 processors without VNNI.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from onnx import ModelProto, TensorProto, numpy_helper

from ortquant_fixes.fixes import seams
from ortquant_fixes.patching.fix import Patch
from ortquant_fixes.patching.selection import bind

_TARGET = seams.base(
    "quantize_weight_per_channel_impl", "weight_name weight_qType channel_axis reduce_range keep_float_weight"
)


def keeping_to_seven_bits(is_static: bool, tell: Callable[[str], None]) -> Patch:
    """The patch for static or for dynamic quantization. `tell` gets the name of each weight that it narrows."""

    def around(proceed: Any, quantizer: Any, *args: Any, **kwargs: Any) -> Any:
        call = bind(proceed, quantizer, *args, **kwargs)
        name, types = call.arguments["weight_name"], (quantizer.weight_qType, call.arguments["weight_qType"])
        is_chosen = quantizer.reduce_range or name in quantizer.tensor_quant_overrides.overrides
        if (
            types != (TensorProto.UINT8, TensorProto.INT8)
            or is_chosen
            or getattr(quantizer, "static", True) != is_static
        ):
            return proceed(quantizer, *args, **kwargs)
        tell(name)
        quantizer.reduce_range = call.arguments["reduce_range"] = True
        try:
            return proceed(*call.args, **call.kwargs)
        finally:
            quantizer.reduce_range = False

    return Patch(_TARGET, around)


def can_saturate(result: ModelProto) -> bool:
    signed = (tensor for tensor in result.graph.initializer if tensor.data_type == TensorProto.INT8)
    return any(abs(numpy_helper.to_array(tensor).astype(int)).max() > 64 for tensor in signed)
