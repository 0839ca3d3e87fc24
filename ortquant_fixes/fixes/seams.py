"""Names for the places in onnxruntime.quantization at which fixes meet."""

from __future__ import annotations

from ortquant_fixes.patching.fix import Target

_PACKAGE = "onnxruntime.quantization"


def seam(module: str, path: str, parameters: str = "") -> Target:
    return Target(f"{_PACKAGE}.{module}", path, parameters)


def qdq(name: str, parameters: str = "") -> Target:
    return seam("qdq_quantizer", f"QDQQuantizer.{name}", parameters)


def operators(name: str, parameters: str = "") -> Target:
    """ONNXQuantizer, which serves the QOperator format and dynamic quantization."""
    return seam("onnx_quantizer", f"ONNXQuantizer.{name}", parameters)


def quantizers(name: str, parameters: str = "") -> tuple[Target, Target]:
    return qdq(name, parameters), operators(name, parameters)


def onnx_model(name: str, parameters: str = "") -> Target:
    return seam("onnx_model", f"ONNXModel.{name}", parameters)


CALIBRATOR_INIT = seam("calibrate", "CalibraterBase.__init__", "model_path")
CALIBRATOR_SESSION = seam("calibrate", "CalibraterBase.create_inference_session")
MINMAX_AUGMENT = seam("calibrate", "MinMaxCalibrater.augment_graph")
SCALE = seam("quant_utils", "compute_scale_zp", "rmin rmax qmin qmax symmetric min_real_range")
WEIGHT_VALUES = seam("quant_utils", "tensor_proto_to_array", "initializer")
GEMM_LOWERING = onnx_model("replace_gemm_with_matmul")
SAVE = onnx_model("save_model_to_file", "output_path use_external_data_format")
BIAS_CHECK = ("_adjust_weight_scale_for_int32_bias", "input_scale weight_scale weight_name bias_tp is_per_channel")
