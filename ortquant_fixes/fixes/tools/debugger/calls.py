"""How probes call qdq_loss_debug."""

from __future__ import annotations

import importlib
from typing import Any

from onnx import ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams


def tool() -> Any:
    return importlib.import_module(seams.DEBUGGER)


def one_layer() -> ModelProto:
    return probing.model("g (float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(4, 4))


def weight_errors(source: ModelProto, result: ModelProto) -> Any:
    with probing.saved(source) as (float_path, _), probing.saved(result) as (path, _):
        return tool().compute_weight_error(tool().create_weight_matching(float_path, path))


def activations(model: ModelProto, reader: Any, **options: Any) -> Any:
    with probing.saved(model) as (path, augmented):
        tool().modify_model_output_intermediate_tensors(path, augmented, **options)
        return tool().collect_activations(augmented, reader)
