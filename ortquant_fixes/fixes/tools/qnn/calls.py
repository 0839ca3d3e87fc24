"""How probes call qnn_preprocess_model."""

from __future__ import annotations

import importlib
from typing import Any

import onnx
from onnx import ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.fixes.tools import seams

ONE_LAYER = "g (float[2, 32] x) => (float[2, 32] y) { y = MatMul(x, w) }"


def preprocessed(source: ModelProto, as_file: bool = True, **options: Any) -> ModelProto:
    """The tool writes nothing when it has changed nothing."""
    with probing.saved(source) as (path, output):
        tool = importlib.import_module(seams.QNN).qnn_preprocess_model
        return onnx.load(output if tool(path if as_file else source, output, **options) else path)
