"""A type that a kind of quantization cannot take is refused before calibration, by the name of its argument."""

from __future__ import annotations

from onnx import ModelProto, TensorProto

from ortquant_fixes.errors import OrtQuantError, warn
from ortquant_fixes.fixes import probing, seams
from ortquant_fixes.fixes.hosts.job import REWRITE
from ortquant_fixes.fixes.hosts.request import Mode, Request
from ortquant_fixes.patching.fix import Fix, Kind, Step

_EIGHT_BITS = (TensorProto.INT8, TensorProto.UINT8, TensorProto.FLOAT8E4M3FN)
_WEIGHTED = ("MatMul", "Gemm", "Conv", "Attention")


def _unsupported(model: ModelProto, request: Request) -> tuple[str, str] | None:
    """The argument whose type cannot be taken, and the reason."""
    weight, activation = request.weight_type, request.activation_type
    has_weights = any(node.op_type in _WEIGHTED for node in request.wanted_nodes(model))
    if request.mode is Mode.DYNAMIC:
        if has_weights and weight not in (TensorProto.INT8, TensorProto.UINT8):
            return "weight_type", "quantize_dynamic takes QInt8 or QUInt8. Use quantize_static for other types"
        return None
    if request.mode is Mode.OPERATORS:
        advice = "the QOperator format takes 8 bits. Use quant_format=QuantFormat.QDQ"
        if activation not in _EIGHT_BITS:
            return "activation_type", advice
        if has_weights and weight not in _EIGHT_BITS:
            return "weight_type", advice
    if (activation, weight) == (TensorProto.INT8, TensorProto.UINT8):
        return "weight_type", "with activation_type QInt8 it must be signed too"
    if (activation == TensorProto.FLOAT8E4M3FN) != (weight == TensorProto.FLOAT8E4M3FN):
        return "weight_type", "it must be float8 if activation_type is, and only then"
    if request.reduce_range and has_weights and weight == TensorProto.FLOAT8E4M3FN:
        return "weight_type", "reduce_range is for integer types"
    return None


def _complaint(model: ModelProto, request: Request) -> str | None:
    if not request.is_whole_job or (found := _unsupported(model, request)) is None:
        return None
    argument, reason = found
    return f"{argument} cannot be {TensorProto.DataType.Name(getattr(request, argument)).lower()}: {reason}."


def _refuse(model: ModelProto, request: Request) -> bool:
    if complaint := _complaint(model, request):
        raise OrtQuantError(complaint)
    return False


def _warn(model: ModelProto, request: Request) -> bool:
    """Other people's code, or a later release, may take more types."""
    if complaint := _complaint(model, request):
        warn(f"In the tested releases of onnxruntime, {complaint}")
    return False


def _probe() -> bool:
    source = probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))
    return not probing.complains(
        lambda: probing.dynamic(source, weight_type=seams.upstream().QuantType.QInt16), "weight_type"
    )


UNSUPPORTED_TYPES = Fix(
    name="unsupported-types",
    kind=Kind.DIAGNOSIS,
    fault="A type that the mode cannot take gives an invalid model, or an error after all the work.",
    probe=_probe,
    cure=(Step(REWRITE, _refuse),),
    relies_on=(seams.QUANTIZER,),
    fallback=(Step(REWRITE, _warn),),
)
