"""Names for the functions of onnxruntime that fixes patch ("seams"), and for the code that they rely on."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import Any

from ortquant_fixes.patching.fix import Code, Seam

_PACKAGE = "onnxruntime.quantization"


@functools.cache
def upstream(module: str = "quantization") -> Any:
    """Import a module of onnxruntime and return it."""
    return importlib.import_module(f"onnxruntime.{module}")


def _code(*modules: str) -> Code:
    return Code(tuple(f"{_PACKAGE}.{module}" for module in modules))


_OPERATORS = pkgutil.iter_modules(importlib.import_module(f"{_PACKAGE}.operators").__path__)
SHAPES = Code(("onnxruntime.tools.symbolic_shape_infer",))
PREPROCESSING = _code("shape_inference")
CALIBRATION = _code("calibrate")
_OPERATOR_CLASSES = _code("registry", *(f"operators.{module.name}" for module in _OPERATORS))
QUANTIZER = Code(
    _code("quantize", "base_quantizer", "qdq_quantizer", "onnx_quantizer", "onnx_model", "quant_utils").modules
    + _code("tensor_quant_overrides").modules
    + _OPERATOR_CLASSES.modules
)
# Code that overrides one of these has the whole model during quantization, and may edit it after our last step.
MODEL_HOLDERS = QUANTIZER.only("QDQQuantizer", "ONNXQuantizer", "ONNXModel", "quantize_model", "save_model_to_file")
# Code that overrides one of these may write nodes that we do not know, or that only another runtime supports.
NODE_WRITERS = (MODEL_HOLDERS, _OPERATOR_CLASSES, QUANTIZER.only("CreateOpQuantizer", "CreateQDQQuantizer"))
# Code that overrides one of these decides the calibrated ranges.
RANGE_GIVERS = CALIBRATION.only("compute_data", "merge_range", "compute_collection_result")
EVERYTHING = (SHAPES, PREPROCESSING, CALIBRATION, QUANTIZER)


def seam(module: str, path: str, parameters: str = "", is_helper: bool = False) -> Seam:
    return Seam(f"{_PACKAGE}.{module}", path, parameters, is_helper)


def base(name: str, parameters: str = "") -> Seam:
    """Return the seam for a method of BaseQuantizer, from which both quantizers inherit."""
    return seam("base_quantizer", f"BaseQuantizer.{name}", parameters)


def qdq(name: str, parameters: str = "") -> Seam:
    return seam("qdq_quantizer", f"QDQQuantizer.{name}", parameters)


def operators(name: str, parameters: str = "") -> Seam:
    """Return the seam for a method of ONNXQuantizer, which does the QOperator format and dynamic quantization."""
    return seam("onnx_quantizer", f"ONNXQuantizer.{name}", parameters)


def quantizers(name: str, parameters: str = "") -> tuple[Seam, Seam]:
    return qdq(name, parameters), operators(name, parameters)


def onnx_model(name: str, parameters: str = "") -> Seam:
    return seam("onnx_model", f"ONNXModel.{name}", parameters)


ENTRY_POINTS = (
    seam("quantize", "quantize_static", "model_input model_output calibration_data_reader"),
    seam("quantize", "quantize_dynamic", "model_input model_output"),
)
CALIBRATOR_INIT = seam("calibrate", "CalibraterBase.__init__", "model_path")
CALIBRATOR_SESSION = seam("calibrate", "CalibraterBase.create_inference_session")
CREATE_CALIBRATOR = seam("calibrate", "create_calibrator", "model op_types_to_calibrate")
MINMAX_COLLECT = seam("calibrate", "MinMaxCalibrater.collect_data", "data_reader")
HISTOGRAM_COLLECT = seam("calibrate", "HistogramCalibrater.collect_data", "data_reader")
QUANTIZE_MODEL = quantizers("quantize_model")
SHOULD_QUANTIZE = base("should_quantize_node", "node")
ADJUST_RANGES = base("adjust_tensor_ranges")
LOAD = seam("quant_utils", "load_model_with_shape_infer", "model_path")
RELOAD = seam("quant_utils", "save_and_reload_model_with_shape_infer", "model")
MINMAX_AUGMENT = seam("calibrate", "MinMaxCalibrater.augment_graph")
SCALE = seam("quant_utils", "compute_scale_zp", "rmin rmax qmin qmax symmetric min_real_range")
WEIGHT_VALUES = seam("quant_utils", "tensor_proto_to_array", "initializer", is_helper=True)
GEMM_LOWERING = onnx_model("replace_gemm_with_matmul")
SAVE = onnx_model("save_model_to_file", "output_path use_external_data_format")
BIAS_CHECK = ("_adjust_weight_scale_for_int32_bias", "input_scale weight_scale weight_name bias_tp is_per_channel")
