"""How every entry point takes in the user's model."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import onnx
from onnx import ModelProto

from ortquant_fixes.fixes import probing
from ortquant_fixes.graph import walk
from ortquant_fixes.graph.edit import copy_of
from ortquant_fixes.graph.loading import ModelSource, label, load
from ortquant_fixes.graph.saving import reaches_threshold
from ortquant_fixes.graph.weights import Weights, set_explicit_location
from ortquant_fixes.patching.fix import Stage
from ortquant_fixes.patching.selection import steps

# Steps are `(model, label, weights) -> model`, and do not edit the model that they get.
ON_LOAD = Stage()


def open_model(source: ModelSource, weights: Weights) -> ModelProto:
    """Return a private copy, whose external tensors refer to `weights`."""
    model = load(source, weights)
    step: Callable[[ModelProto, str, Weights], ModelProto]
    for step in steps(ON_LOAD):
        model = step(model, label(source), weights)
    return copy_of(model) if model is source else model


def source_path(source: ModelSource) -> Path | None:
    return None if isinstance(source, ModelProto) else Path(source)


def annotated(model: ModelProto) -> ModelProto:
    """What upstream's loader returns: a copy with onnx's shape inference, and a note that says so."""
    result = onnx.shape_inference.infer_shapes(model)
    probing.upstream("quantization.quant_utils").add_infer_metadata(result)
    return result


def mark_as_reloaded(model: ModelProto) -> None:
    """Upstream passes a ModelProto through external data on disk, which leaves a trace in each large initializer."""
    for tensor, is_initializer in walk.tensors(model):
        if is_initializer and reaches_threshold(tensor, 1024):
            set_explicit_location(tensor, True)
